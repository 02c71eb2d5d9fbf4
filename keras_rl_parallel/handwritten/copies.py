"""Copies a user's agent and loop into actors, without models, TensorFlow or the live env."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import importlib
import io
import itertools
import sys
from collections.abc import Callable, Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.user_code import is_users_module
from keras_rl_parallel.envs.object_graph import module_of, package_of
from keras_rl_parallel.handwritten.link import ActorLink, Unpickler
from keras_rl_parallel.handwritten.parts import (
    LISTS,
    TENSORFLOW_PACKAGES,
    Place,
    attributes,
    is_kind,
    is_of_tensorflow,
    keras_parts,
    name_of,
    part_at,
)
from keras_rl_parallel.handwritten.sharing import LARGEST_ARRAY_BYTES, is_plain
from keras_rl_parallel.handwritten.stand_ins import (
    Absent,
    ActingModel,
    Deferred,
    Remote,
    SharedList,
)

Reduction = tuple[Any, ...]
LINK = object()  # In a reduction's arguments, it stands for the actor's link.
_MOST_ITEMS_COPIED = 100


@dataclasses.dataclass(frozen=True)
class Copy:
    """A pickled function of a link, which an actor calls."""

    payload: bytes
    shared: list[Any]  # What an actor in this process takes as it is.

    def __call__(self, link: ActorLink) -> None:
        unpickler = Unpickler(self.payload, [link, *self.shared])
        start, known = unpickler.load(), unpickler.load()
        link.known = {id(each): place for place, each in enumerate(known)}
        start(link)


class Copier:
    """Pickles for one run.

    Attributes:
        known: The objects that an actor's calls may name by their places in this list.
        reductions: By `id`, what actors get in place of certain objects.
        envs: Those of them that are envs, whose attributes are no part of the agent.
        uncopied: The attributes that pickle refuses, with the reasons.
    """

    def __init__(self, agent: Any, *, is_local: bool) -> None:
        self.known: list[Any] = []
        self.reductions: dict[int, Reduction] = {}
        self.uncopied: dict[Place, str] = {}
        self.is_local = is_local
        self.envs: list[Any] = []
        self._agent = agent
        parts = [*attributes(agent), *keras_parts(agent).items()]
        self._names = {id(it): name_of(p) for p, it in parts if is_of_tensorflow(type(it))}

    def share_with_learner(self, names: Collection[str]) -> dict[Place, Reduction]:
        """Stand-ins for the lists and large arrays that the learner methods use by these names."""
        found: dict[Place, Reduction] = {}
        for place, value in attributes(self._agent, self.envs):
            is_list = isinstance(value, LISTS)
            if place[-1] not in names:
                continue
            if isinstance(value, np.ndarray) and not is_plain(value):
                size = f"`{name_of(place)}` (over {LARGEST_ARRAY_BYTES >> 10} KB, or of objects)"
                found[place] = Absent, (size,)
            elif is_list and not (value and is_plain(value)) and not keras_parts(value):
                items = [*value] if len(value) <= _MOST_ITEMS_COPIED else []
                maxlen = getattr(value, "maxlen", None)
                found[place] = SharedList, (LINK, place, len(value), items, maxlen)
        return found

    def copy(self, start: Callable[[ActorLink], None], stand_ins: dict[Place, Reduction]) -> Copy:
        """The modules that would import TensorFlow are copied too, if they can be."""
        try:
            with _heavy_modules_by_value():
                return self._copy(start, dict(stand_ins))
        except ValueError:
            return self._copy(start, dict(stand_ins))

    def reduce(self, value: Any) -> Reduction | None:
        """What an actor gets in place of an object, unless that is a copy."""
        if id(value) in self.reductions:
            return self.reductions[id(value)]
        if is_tensorflow_definition(value):
            return self._deferred(value)
        if not is_of_tensorflow(type(value)) or is_kind(value, "Tensor", "DType", "TensorShape"):
            return None
        if hasattr(type(value), "python_function"):  # A `tf.function`, which then runs eagerly.
            return same, (value.python_function,)
        if is_kind(value, "Variable"):
            return _variable, (value.numpy(),)
        name = self._names.get(id(value))
        what = f"`{name}`" if name else f"a {type(value).__name__}"
        if is_kind(value, "Layer") and name:
            members, methods = _own_members(value)
            inner = keras_parts(members).items()
            self._names |= {id(layer): f"{name}.{name_of(place)}" for place, layer in inner}
            return ActingModel, (LINK, what), (members, methods)
        if is_kind(value, "Layer"):
            return Absent, (what, "Keep the model in an attribute of the agent.")
        return Remote, (LINK, what)

    def _deferred(self, value: Any) -> Reduction:
        try:
            is_module = isinstance(value, ModuleType)
            return Deferred, (LINK, pickling.dumps(_Module(value.__name__) if is_module else value))
        except Exception:
            return Absent, (f"`{value.__name__}`",)

    def _copy(self, start: Callable[[ActorLink], None], stand_ins: dict[Place, Reduction]) -> Copy:
        self.uncopied = {}
        try:
            return self._dumps(start, stand_ins)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
        for place, value in reversed([*attributes(self._agent, self.envs)]):  # Inner ones first.
            try:
                if place not in stand_ins:
                    self._dumps(value, stand_ins, is_trial=True)
            except Exception as error:
                self.uncopied[place] = f"{type(error).__name__}: {error}"
                stand_ins[place] = Absent, (f"`{name_of(place)}` (which cannot be copied)",)
        try:
            return self._dumps(start, stand_ins)
        except Exception:
            raise ValueError(
                f"The agent and its loop cannot be sent to actors ({cause}). Their code refers to "
                "something that cannot be copied, such as a connection or an open file. Make that "
                "inside the loop, or use it only in `learner_methods`."
            ) from None

    def _replace(self, place: Place, value: Any, states: dict[int, dict[str, Any]]) -> None:
        """`states` are the changed members of each owner. A dict is replaced by a changed copy."""
        owner = part_at(self._agent, place[:-1])
        states[id(owner)][place[-1]] = value
        if isinstance(owner, dict):
            self._replace(place[:-1], owner | states[id(owner)], states)

    def _dumps(self, value: Any, stand_ins: dict[Place, Reduction], is_trial: bool = False) -> Copy:
        states: dict[int, dict[str, Any]] = collections.defaultdict(dict)
        for place, reduction in stand_ins.items():
            self._replace(place, _Reduced(reduction), states)
        pickler = _Pickler(
            file := io.BytesIO(), self, states, skipped=self._agent if is_trial else None
        )
        pickler.dump(value)
        self.known = [self._agent, *pickler.known]
        pickler.dump([*self.known])
        return Copy(file.getvalue(), pickler.shared)


class _Pickler(pickling.Pickler):
    def __init__(
        self, file: io.BytesIO, copier: Copier, states: dict[int, dict[str, Any]], skipped: Any
    ) -> None:
        super().__init__(file)
        self.known: list[Any] = []
        self.shared: list[Any] = []
        self._copier, self._states, self._skipped = copier, states, skipped

    def persistent_id(self, value: Any) -> int | None:
        if value is LINK or (value is self._skipped and value is not None):
            return 0
        # In this process, unpickling a class would overwrite the user's own.
        if self._copier.is_local and isinstance(value, type | FunctionType | ModuleType):
            self.shared.append(value)
            return len(self.shared)
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _Reduced):
            return value.reduction
        if reduction := self._copier.reduce(value):
            self.known.append(value)
            return reduction
        if id(value) in self._states:
            state = vars(value) | self._states[id(value)]
            return object.__new__, (type(value),), state, None, None, _fill
        if isinstance(value, type | FunctionType) and is_users_module(module_of(value)):
            self.known.append(value)
        return super().reducer_override(value)


@dataclasses.dataclass
class _Reduced:
    reduction: Reduction


@dataclasses.dataclass
class _Module:
    """By name, as TensorFlow's modules are of classes of its own."""

    name: str

    def __reduce__(self) -> Reduction:
        return importlib.import_module, (self.name,)


def is_tensorflow_definition(value: Any) -> bool:
    """Whether it is a module, a class or a function that cannot be had without TensorFlow."""
    if isinstance(value, type):
        return is_of_tensorflow(value)
    if not isinstance(value, ModuleType | FunctionType):
        return False
    return _home_of(value).partition(".")[0] in TENSORFLOW_PACKAGES


def _home_of(definition: Any) -> str:
    """The name of a module, or of that which defines a class or a function."""
    return definition.__name__ if isinstance(definition, ModuleType) else module_of(definition)


@contextlib.contextmanager
def _heavy_modules_by_value() -> Iterator[None]:
    def is_heavy(value: Any) -> bool:
        is_definition = isinstance(value, type | FunctionType | ModuleType)
        return is_tensorflow_definition(value) or (is_definition and _home_of(value) in heavy)

    modules = {n: m for n, m in [*sys.modules.items()] if n != "__main__" and is_users_module(n)}
    heavy: set[str] = set()
    members = {name: [*vars(module).values()] for name, module in modules.items()}
    while found := {name for name in members.keys() - heavy if any(map(is_heavy, members[name]))}:
        heavy |= found
    with contextlib.ExitStack() as undo:
        for name in heavy - cloudpickle.list_registry_pickle_by_value():
            if modules[name].__name__ == name:
                cloudpickle.register_pickle_by_value(modules[name])
                undo.callback(cloudpickle.unregister_pickle_by_value, modules[name])
        yield


def _own_members(layer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The plain attributes, the layers and the methods that the user's subclass has added."""
    bases = type(layer).__mro__
    classes = [
        *itertools.takewhile(lambda each: package_of(each) not in TENSORFLOW_PACKAGES, bases)
    ]
    stock = dir(bases[len(classes)])
    members = {name: it for each in reversed(classes) for name, it in vars(each).items()}
    added = {n: getattr(it, "python_function", it) for n, it in members.items() if n not in stock}
    methods = {name: it for name, it in added.items() if isinstance(it, FunctionType)}
    shapes = {name: getattr(layer, name, None) for name in ("input_shape", "output_shape")}
    own = {name: it for name, it in vars(layer).items() if name[0] != "_" and classes}
    kept = {name: it for name, it in own.items() if is_plain(it) or is_kind(it, "Layer")}
    return kept | {name: shape for name, shape in shapes.items() if shape}, methods


def same(value: Any) -> Any:
    return value


def _fill(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)


def _variable(value: Any) -> Any:
    return importlib.import_module("tensorflow").Variable(value)
