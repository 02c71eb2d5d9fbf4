"""Gymnasium spaces as plain array descriptions, which files and actors can hold."""

import dataclasses
import math
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array


@dataclasses.dataclass(frozen=True)
class ObservationSpec:
    """One observation as it is stored. `categories` and `start` are those of a Discrete space."""

    shape: tuple[int, ...]
    dtype: str
    categories: int | None = None
    start: int = 0
    is_image: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        if self.categories is not None:
            return _discrete_text(self.categories, self.start)
        return f"shape {self.shape}"

    def fits(self, other: "ObservationSpec") -> bool:
        """Whether one model can read both. It casts, so the dtype does not matter."""
        return dataclasses.replace(other, dtype=self.dtype, is_image=self.is_image) == self

    def convert(self, observation: Any) -> Array:
        """Return it in this shape and dtype. A ValueError says what is wrong with it."""
        try:
            given = np.asarray(observation)
        except ValueError:
            given = np.asarray(None)
        if given.dtype.kind not in "biuf":
            raise ValueError(f"is not an array of numbers: {observation!r:.200}")
        if _without_ones(given.shape) != _without_ones(self.shape):
            raise ValueError(f"has shape {given.shape}, but its space has shape {self.shape}")
        given = given.reshape(self.shape)
        with np.errstate(all="ignore"):
            stored = given.astype(self.dtype, copy=False)
        if stored.dtype.kind == "f":
            _require(np.isfinite(stored), given, "not a finite float32")
        elif stored is not given:
            _require(stored == given, given, f"not a value of its space's dtype, {self.dtype}")
        if self.categories is not None and not 0 <= int(stored) - self.start < self.categories:
            raise ValueError(f"is {stored}, which is outside {self}")
        return stored


@dataclasses.dataclass(frozen=True)
class ActionSpec:
    """A Discrete space. Models and the replay count actions from 0; the env, from `start`."""

    count: int
    start: int = 0

    def __str__(self) -> str:
        return _discrete_text(self.count, self.start)


@dataclasses.dataclass(frozen=True)
class Spaces:
    observation: ObservationSpec
    action: ActionSpec

    def __str__(self) -> str:
        return f"observations of {self.observation} and actions {self.action}"

    def fits(self, other: "Spaces") -> bool:
        return self.observation.fits(other.observation) and self.action == other.action

    @classmethod
    def of(cls, env: Any) -> "Spaces":
        for name in ("observation_space", "action_space"):
            if getattr(env, name, None) is None:
                raise ValueError(
                    f"The env ({type(env).__name__}) has no `{name}`. "
                    "Set it in `__init__` to a space from `gymnasium.spaces`."
                )
        return cls(_observation_spec(env.observation_space), _action_spec(env.action_space))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Spaces":
        observation = {**stored["observation"], "shape": tuple(stored["observation"]["shape"])}
        return cls(ObservationSpec(**observation), ActionSpec(**stored["action"]))


def _is(space: Any, *kinds: str) -> bool:
    # By name, so that the old `gym` package's spaces count too.
    return any(base.__name__ in kinds for base in type(space).__mro__)


def _observation_spec(space: Any) -> ObservationSpec:
    if _is(space, "Discrete"):
        return ObservationSpec((), "int64", int(space.n), int(getattr(space, "start", 0)))
    if _is(space, "Box", "MultiBinary"):
        dtype = np.dtype(space.dtype)
        shape = tuple(map(int, space.shape))
        is_image = dtype == np.uint8 and len(shape) > 1 and bool(np.all(space.high == 255))
        # Networks compute in float32, so wider floats would only cost memory.
        stored = "float32" if dtype.kind == "f" else dtype.name
        return ObservationSpec(shape, stored, is_image=is_image)
    fix = (
        "Wrap the env in `gymnasium.wrappers.FlattenObservation`."
        if _is(space, "Dict", "Tuple", "MultiDiscrete")
        else "Encode each observation as a fixed-size array, and declare a Box."
    )
    raise ValueError(
        "Expected a Box, Discrete or MultiBinary observation space. "
        f"Received: {space!r:.200}. {fix}"
    )


def _action_spec(space: Any) -> ActionSpec:
    if _is(space, "Discrete"):
        return ActionSpec(int(space.n), int(getattr(space, "start", 0)))
    raise ValueError(
        f"Expected a Discrete action space. Received: {space!r:.200}. Offer a list of choices "
        "instead, for example with `gymnasium.wrappers.DiscretizeAction` or `TransformAction`."
    )


def _discrete_text(count: int, start: int) -> str:
    return f"Discrete({count}, start={start})" if start else f"Discrete({count})"


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _require(good: Array, values: Array, fault: str) -> None:
    if not good.all():
        place = np.unravel_index(int(np.argmin(good)), values.shape)
        where = f" at element {list(map(int, place))}" if place else ""
        raise ValueError(f"holds {values[place]}{where}, which is {fault}")
