"""Reads an env's Gymnasium spaces into plain descriptions."""

import dataclasses
import math
from typing import Any

import numpy as np

from keras_rl_parallel.common import limits
from keras_rl_parallel.envs.actions import (
    ActionSpec,
    BoxActions,
    DiscreteActions,
    actions_from_dict,
)
from keras_rl_parallel.envs.observations import (
    ArraySpec,
    NestedSpec,
    ObservationSpec,
    image_layout,
    observation_from_dict,
)

# A bound beyond this stands for infinity, as `np.finfo(np.float32).max` often does.
_LARGEST_BOUND = 1e30
_MOST_WIDE_FLOATS = 1024


@dataclasses.dataclass(frozen=True)
class Spaces:
    """An env's observation and action spaces, in a form that files and actors can hold."""

    observation: ObservationSpec
    action: ActionSpec

    def __str__(self) -> str:
        return f"observations of {self.observation} and actions {self.action}"

    def within_limits(self) -> "Spaces":
        """Returns itself, or raises ValueError."""
        leaves = self.observation.leaves
        for size, most, what, advice in (
            (
                sum(math.prod(leaf.shape) for leaf in leaves),
                limits.LARGEST_OBSERVATION,
                "numbers in `observation_space`",
                "Scale images down.",
            ),
            (
                sum(sum(leaf.counts) for leaf in leaves),
                limits.MOST_ONE_HOT_INPUTS,
                "Discrete choices in `observation_space`",
                "Give a Box of features instead.",
            ),
            (self.action.size, limits.MOST_ACTIONS, "actions in `action_space`", "Offer fewer."),
        ):
            if size > most:
                raise ValueError(f"There are {size:,} {what}, and the limit is {most:,}. {advice}")
        return self

    def fits(self, other: "Spaces") -> bool:
        same_actions = dataclasses.replace(other.action, dtype=self.action.dtype) == self.action
        return self.observation.fits(other.observation) and same_actions

    def shares_storage_with(self, other: "Spaces") -> bool:
        """Whether a replay of one can be read as the other's. Floats convert without harm."""
        ours, theirs = (
            [("float" if leaf.is_float else leaf.dtype, leaf.is_pixels) for leaf in spec.leaves]
            for spec in (self.observation, other.observation)
        )
        return self.fits(other) and self.action == other.action and ours == theirs

    @classmethod
    def of(cls, env: Any, *, stacks_frames: bool = False) -> "Spaces":
        """Those of one env, if it is a vector env."""
        prefix = "single_" if is_a(env, "VectorEnv") else ""
        names = f"{prefix}observation_space", f"{prefix}action_space"
        for name in names:
            if getattr(env, name, None) is None:
                raise ValueError(
                    f"The env ({type(env).__name__}) has no `{name}`. "
                    "Set it in `__init__` to a space from `gymnasium.spaces`."
                )
        observation = _observation_spec(getattr(env, names[0]), stacks_frames)
        return cls(observation, _action_spec(getattr(env, names[1]))).within_limits()

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Spaces":
        return cls(
            observation_from_dict(stored["observation"]), actions_from_dict(stored["action"])
        ).within_limits()


def is_a(value: Any, *kinds: str) -> bool:
    """By name, so that the classes of the old `gym` and of TF-Agents count without an import."""
    return any(base.__name__ in kinds for base in type(value).__mro__)


def _choices(space: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The counts and the starts of a space's elements."""
    if is_a(space, "MultiBinary"):
        counts = np.full(space.shape, 2)
    else:
        counts = space.nvec if is_a(space, "MultiDiscrete") else space.n
    starts = np.broadcast_to(getattr(space, "start", 0), np.shape(counts))
    return tuple(np.ravel(counts).tolist()), tuple(starts.ravel().tolist())


def _observation_spec(space: Any, stacks_frames: bool, depth: int = 0) -> ObservationSpec:
    if depth > limits.DEEPEST_NESTING:
        raise ValueError(
            f"`observation_space` is nested more than {limits.DEEPEST_NESTING} deep. Flatten it, "
            "as with `gymnasium.wrappers.FlattenObservation`."
        )
    if is_a(space, "Discrete", "MultiDiscrete"):
        return ArraySpec(tuple(map(int, space.shape)), "int64", *_choices(space))
    if is_a(space, "Box", "MultiBinary"):
        dtype, shape = np.dtype(space.dtype), tuple(map(int, space.shape))
        is_pixels = dtype == np.uint8 and bool(np.all(space.high == 255))
        spec = ArraySpec(shape, dtype.name, is_pixels=is_pixels, is_stack=stacks_frames)
        # Networks compute in float32. A reading may need more until its offset is subtracted, but
        # in an image or any large array, wider floats would only cost memory.
        is_small = math.prod(shape) <= _MOST_WIDE_FLOATS and not image_layout(spec)[0]
        is_kept = not spec.is_float or (dtype == np.float64 and is_small)
        return spec if is_kept else dataclasses.replace(spec, dtype="float32")
    for kind in ("Dict", "Tuple", "OneOf"):
        if is_a(space, kind) and len(space.spaces):
            spaces = dict(space.spaces if kind == "Dict" else enumerate(space.spaces))
            parts = {
                key: _observation_spec(part, stacks_frames, depth + 1)
                for key, part in spaces.items()
            }
            if kind == "OneOf":
                parts = {"index": ArraySpec((), "int64", (len(parts),), (0,)), **parts}
            return NestedSpec(kind, tuple(parts), tuple(parts.values()))
    raise ValueError(
        "Expected observations of a fixed size: Box, Discrete, MultiDiscrete, MultiBinary, or a "
        f"Dict, Tuple or OneOf of those. Received: {space!r:.200}. Encode text, sequences and "
        "graphs as a padded array, for example in a `gymnasium.wrappers.TransformObservation`."
    )


def _action_spec(space: Any) -> ActionSpec:
    if not is_a(space, "Discrete", "MultiDiscrete", "MultiBinary", "Box"):
        raise ValueError(
            "Expected a Discrete, MultiDiscrete, MultiBinary or Box action space. Received: "
            f"{space!r:.200}. Offer one of those, with `gymnasium.wrappers.TransformAction`."
        )
    shape, dtype = tuple(map(int, space.shape)), np.dtype(space.dtype).name
    if is_a(space, "Box"):
        low, high = (np.ravel(bound).astype(float) for bound in (space.low, space.high))
        if not np.abs([low, high]).max() < _LARGEST_BOUND:
            raise ValueError(
                f"Expected an action space with finite bounds. Received: {space!r:.200}. Give it "
                "the range that is worth trying."
            )
        return BoxActions(tuple(low.tolist()), tuple(high.tolist()), shape, dtype)
    actions = DiscreteActions(*_choices(space), shape, dtype)
    if shape and actions.size > limits.MOST_COMBINATIONS:
        raise ValueError(
            f"{actions!s:.200} has {_count_text(actions.size)} combinations, and each needs an "
            f"output; the limit is {limits.MOST_COMBINATIONS:,}. Offer fewer choices, or a Box "
            "that the env rounds, with SAC or PPO."
        )
    return actions


def _count_text(count: int) -> str:
    return f"{count:,}" if count < 10**18 else "countless"
