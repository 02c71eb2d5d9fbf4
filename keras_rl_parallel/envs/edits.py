"""What the user has done to a run's envs through `agent.envs`, which later copies get too."""

import ast
import contextlib
import dataclasses
import inspect
import itertools
import pickle
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.envs.changes import name_of
from keras_rl_parallel.envs.identity import digest_of
from keras_rl_parallel.envs.object_graph import Route, find, methods_reached, names_in

_MISSING = object()


class Edit(NamedTuple):
    """An attribute and its value, or a method and its positional and named arguments."""

    number: int  # Later edits have higher ones.
    name: str
    pickled: bytes
    is_call: bool = False
    effects: tuple[tuple[str, bytes], ...] = ()  # The attributes that a call has changed.


@dataclasses.dataclass
class EditLog:
    """The last value of each attribute, and every call that changed the env, in their order."""

    edits: list[Edit] = dataclasses.field(default_factory=list)
    latest: int = 0  # The highest number that has been given out.
    on_users_instance: int = 0  # It, and any copy of it, has had the edits up to this one.
    unstorable: set[str] = dataclasses.field(default_factory=set)
    # Attributes that a resumed run had but could not store, with the edit that gave each its value.
    lost: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @property
    def digest(self) -> str:
        """Empty with no edits."""
        values = {e.name: pickle.loads(e.pickled) for e in self.edits if not e.is_call}
        calls = [(e.name, e.pickled) for e in self.edits if e.is_call]
        return digest_of([sorted(values.items()), calls]) if self.edits else ""

    def new(self, name: str, value: Any, *, is_call: bool = False) -> Edit:
        self.latest += 1
        return Edit(self.latest, name, pickling.dumps(value), is_call)

    def add(self, edit: Edit) -> None:
        def is_replaced(old: Edit) -> bool:
            return old == edit or (old.name == edit.name and not (old.is_call or edit.is_call))

        self.edits = [*(old for old in self.edits if not is_replaced(old)), edit]

    def check_none_is_lost(self) -> None:
        """Raise a RunError if a resumed run would train on another env than it did."""
        for name, held in self._still_lost().items():
            method = "call" if held["is_call"] else "set_attr"
            raise RunError(
                f"This run had changed the env's `{name}`, which a checkpoint cannot hold. Repeat "
                f"`agent.envs.{method}({held['edit']!r}, ...)` before `fit` or in a callback's "
                "`on_train_begin`."
            )

    def _still_lost(self) -> dict[str, dict[str, Any]]:
        made = {edit.name for edit in self.edits}
        return {name: x for name, x in self.lost.items() if made.isdisjoint((name, x["edit"]))}

    def is_on_users_instance(self, edit: Edit) -> bool:
        """Whether taking it again would repeat a call there, or undo one."""
        had = (e for e in self.edits if edit.number <= e.number <= self.on_users_instance)
        return any(each.is_call for each in had)

    def get_state(self, arrays: dict[str, Array]) -> dict[str, Any]:
        """Each attribute as a literal, or as the name of an array that is added to `arrays`.

        Of a call it keeps the effects, as nothing that a file names may be run. Of a value that
        takes pickle it keeps only which edit gave it.
        """
        stored = self._still_lost()
        latest = {n: (x, e) for e in self.edits for n, x in e.effects or [(e.name, e.pickled)]}
        for name, (pickled, edit) in latest.items():
            value = pickle.loads(pickled)
            if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                arrays[key := f"env_attribute_{len(stored)}"] = value
                stored[name] = {"array": key}
            elif literal := _literal(value):
                stored[name] = {"literal": literal}
            else:
                stored[name] = {"edit": edit.name, "is_call": edit.is_call}
                self._warn_once_of(name)
        return stored

    def _warn_once_of(self, name: str) -> None:
        if name not in self.unstorable:
            self.unstorable.add(name)
            warnings.warn(
                f"Checkpoints leave out the env's `{name}`, as it takes pickle to store, so set it "
                "again before you resume. They keep numbers, text, lists and arrays.",
                stacklevel=1,
            )

    def set_state(self, stored: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        """An attribute that the user has set since stays as it is."""
        for name, held in stored.items():
            if "edit" in held:
                self.lost[name] = held
            elif all(edit.name != name for edit in self.edits):
                value = (
                    arrays[held["array"]] if "array" in held else ast.literal_eval(held["literal"])
                )
                self.add(self.new(name, value))


def _literal(value: Any) -> str:
    """Empty if there is none."""
    text = repr(value.item() if isinstance(value, np.generic) else value)
    with contextlib.suppress(ValueError, SyntaxError, RecursionError):
        ast.literal_eval(text)
        return text
    return ""


def member_names(layers: Sequence[Any]) -> frozenset[str]:
    """What a new env has, and what its episodes may set or read. Empty if that cannot be seen."""
    if isinstance(layers[-1], AsyncVectorEnv):
        return frozenset()
    codes = [code for layer in layers for code in methods_reached(type(layer), ["reset", "step"])]
    texts = [each for code in codes for each in code.co_consts if isinstance(each, str)]
    return frozenset(texts).union(*map(dir, layers), *map(names_in, codes))


def effect_at(env: Any, route: Route) -> tuple[str, bytes]:
    """The attribute of the env or of a wrapper that a changed value is in, and its pickle."""
    wrappers = len([*itertools.takewhile(lambda step: step == ("attribute", "env"), route)])
    kind, name = route[min(wrappers, len(route) - 1)]
    with contextlib.suppress(Exception):
        value = find(env, route[: wrappers + 1])
        if kind == "attribute" and (isinstance(value, np.ndarray) or _literal(value)):
            return name, pickle.dumps(value)
    return name_of(route), pickle.dumps(NotImplemented)  # Which no checkpoint holds.


def apply(layers: Sequence[Any], edit: Edit) -> list[Any]:
    """To the outermost layer that has the name, or else the env. Returns a call's results."""
    has_name = (x for x in layers if inspect.getattr_static(x, edit.name, _MISSING) is not _MISSING)
    owner, value = next(has_name, None), pickle.loads(edit.pickled)
    if owner is None and isinstance(vector := layers[-1], SyncVectorEnv | AsyncVectorEnv):
        if edit.is_call:
            return list(vector.call(edit.name, *value[0], **value[1]))
        vector.set_attr(edit.name, [pickle.loads(edit.pickled) for _ in range(vector.num_envs)])
        return []
    owner = layers[-1] if owner is None else owner
    if not edit.is_call:
        setattr(owner, edit.name, value)
        return []
    member = getattr(owner, edit.name)
    return [member(*value[0], **value[1]) if callable(member) or any(value) else member]
