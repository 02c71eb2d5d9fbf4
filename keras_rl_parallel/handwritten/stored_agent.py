"""What a checkpoint holds of a user's agent: its variables, and the attributes that change."""

from __future__ import annotations

import collections
import contextlib
import json
import queue
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.envs.object_graph import is_env, is_generator
from keras_rl_parallel.handwritten.parts import (
    Opaque,
    Place,
    is_kind,
    is_open,
    keras_parts,
    name_of,
    set_attribute,
)
from keras_rl_parallel.handwritten.sharing import RealAttributes
from keras_rl_parallel.handwritten.stored_values import Unstorable, ValueCodec


def trained_parts(agent: Any) -> dict[str, Any]:
    """By name, its layers and loose variables, and then all optimizers."""
    parts = {name_of(place): part for place, part in keras_parts(agent).items()}
    compiled = {f"{name}.optimizer": getattr(it, "optimizer", None) for name, it in parts.items()}
    ordered = sorted((parts | compiled).items(), key=lambda pair: is_optimizer(pair[1]))
    distinct = {id(part): (name, part) for name, part in reversed(ordered) if part is not None}
    return dict(reversed(distinct.values()))


def is_optimizer(part: Any) -> bool:
    return is_kind(part, "BaseOptimizer")


def variables_of(part: Any) -> list[Any]:
    return [part] if is_kind(part, "Variable") else list(part.variables)


def build_config(part: Any) -> Any:
    """JSON by which a subclassed model is built again, if it has any."""
    with contextlib.suppress(TypeError, AttributeError):
        return json.loads(json.dumps(part.get_build_config()))
    return None


def get_variables(parts: dict[str, Any], arrays: dict[str, Array]) -> dict[str, Any]:
    """Add them to `arrays`, and return what it takes to build each part again."""
    described: dict[str, Any] = {}
    owned = {name: variables_of(it) for name, it in parts.items() if not is_optimizer(it)}
    names = {id(v): (name, n) for name, own in owned.items() for n, v in enumerate(own)}
    for name, part in parts.items():
        if not getattr(part, "built", True):
            continue
        values = [np.asarray(variable.numpy()) for variable in variables_of(part)]
        arrays |= {f"variable_{len(described)}_{n}": value for n, value in enumerate(values)}
        described[name] = {"count": len(values)}
        if is_optimizer(part):
            described[name]["trains"] = [names.get(id(v)) for v in internals.variables_of(part)]
        elif is_kind(part, "Layer"):
            described[name]["build"] = build_config(part)
    return described


def set_variables(
    parts: dict[str, Any], described: dict[str, Any], arrays: dict[str, Array]
) -> None:
    """Raises RunError, before any is assigned, if the agent is not built as it was."""
    pairs: list[tuple[Any, Array]] = []
    for number, (name, stored) in enumerate(described.items()):
        if (part := parts.get(name)) is None or None in stored.get("trains", ()):
            warnings.warn(f"The run goes on without the stored state of `{name}`.", stacklevel=1)
            continue
        if "trains" in stored and not part.built:
            part.build([variables_of(parts[owner])[n] for owner, n in stored["trains"]])
        elif stored.get("build") and not part.built:
            part.build_from_config(stored["build"])
        values = [arrays[f"variable_{number}_{n}"] for n in range(stored["count"])]
        ours, theirs = ([tuple(x.shape) for x in each] for each in (variables_of(part), values))
        if ours != theirs:
            raise _mismatch(name, theirs, ours)
        pairs += zip(variables_of(part), values, strict=True)
    for variable, value in pairs:
        variable.assign(value)


class StoredAttributes:
    """Those that have changed, and the containers and arrays that the learner methods use.

    Attributes:
        always: The places of further ones.
    """

    def __init__(
        self, agent: Any, real: RealAttributes, names: Collection[str], classes: Iterable[type]
    ) -> None:
        self._agent, self._real, self._names, self._classes = agent, real, names, [*classes]
        self.always: set[Place] = set()
        self._unstorable: set[Place] = set()
        self._first_shapes = {
            name_of(place): list(value.shape)
            for place, value in real.attributes()
            if isinstance(value, np.ndarray) and place[-1] in names
        }

    def get(self, arrays: dict[str, Array]) -> dict[str, Any]:
        self._real.look()
        codec, stored = ValueCodec(arrays, self._classes), []
        for place, value in self._real.attributes():
            is_wanted = place in self._real.changes or (
                place[-1] in self._names and _is_data(value)
            )
            is_wanted |= place in self.always or place in self._real.adopted
            if not is_wanted or place in self._unstorable or keras_parts([value]):
                continue
            try:
                stored.append([place, codec.pack([_without_subclass(value)])])
            except (Unstorable, RecursionError) as error:
                self._unstorable.add(place)
                cause = error if isinstance(error, Unstorable) else "objects that hold each other"
                warnings.warn(
                    f"Checkpoints leave out `{name_of(place)}`, as it takes pickle to store "
                    f"{cause}. A resumed run has it as your code makes it.",
                    stacklevel=1,
                )
        return {"values": stored, "first_shapes": self._first_shapes}

    def set(self, stored: dict[str, Any], arrays: dict[str, Array]) -> None:
        for name in stored["first_shapes"].keys() & self._first_shapes.keys():
            if stored["first_shapes"][name] != self._first_shapes[name]:
                raise _mismatch(name, stored["first_shapes"][name], self._first_shapes[name])
        codec = ValueCodec(arrays, self._classes)
        for place, packed in stored["values"]:
            self.always.add(tuple(place))
            try:
                self._put(tuple(place), *codec.unpack(packed))
            except (LookupError, AttributeError):
                warnings.warn(
                    f"The run goes on without the stored `{name_of(place)}`, as the code has "
                    "changed.",
                    stacklevel=1,
                )
        self._real.look()

    def _put(self, place: Place, value: Any) -> None:
        """A list is filled in place, so that it keeps its `maxlen` and its other names."""
        present = dict(self._real.attributes()).get(place)
        if type(value) in (list, collections.deque) and isinstance(present, type(value)):
            present.clear()
            present.extend(value)
        else:
            set_attribute(self._agent, place, value)


def _without_subclass(value: Any) -> Any:
    """A list is filled in place on resuming, so its own class need not be stored."""
    if isinstance(value, collections.deque):
        return collections.deque(value, value.maxlen)
    return list(value) if isinstance(value, list) else value


def _is_data(value: Any) -> bool:
    """Whether a method may change it in place, in a way that a resumed run would miss."""
    is_constant = isinstance(value, bool | int | float | str | tuple | np.generic | None)
    is_tool = callable(value) or is_env(value) or is_generator(value) or isinstance(value, Opaque)
    has_content = hasattr(type(value), "__len__") or isinstance(value, queue.Queue)
    return has_content and not (is_constant or is_tool or is_open(value))


def _mismatch(name: str, theirs: object, ours: object) -> RunError:
    return RunError(
        f"Cannot resume with other shapes in `{name}`. The run has: {theirs}. This agent has: "
        f"{ours}. Make the agent as before, or choose another `run_dir`."
    )
