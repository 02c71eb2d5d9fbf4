"""From a user's observation, single or batched, to actions that their env takes, and back."""

import math
from typing import Any

import numpy as np

from keras_rl_parallel.actors.exploration import Exploration, new_memory
from keras_rl_parallel.actors.policy import Forward
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.actions import ActionSpec, DiscreteActions
from keras_rl_parallel.envs.observations import ObservationSpec
from keras_rl_parallel.envs.spaces import Spaces


def choose_actions(
    forward: Forward,
    spaces: Spaces,
    observation: Any,
    action_mask: Any,
    exploration: Exploration,
    rng: np.random.Generator,
) -> Any:
    batch, is_single = as_batch(observation, spaces.observation)
    actions = spaces.action
    blocked = None if action_mask is None else _blocked(action_mask, actions, len(batch))
    memory = new_memory(actions, len(batch))
    chosen = [*map(actions.to_env, exploration.choose(forward(batch), rng, blocked, memory))]
    return chosen[0] if is_single else np.array(chosen, actions.dtype).reshape(-1, *actions.shape)


def stored_actions(given: Any, actions: ActionSpec, count: int) -> Array:
    """One action for all observations, or else one for each, as the replay would hold them."""
    try:
        array = np.asarray(given, np.float64)
        rows = array.reshape(1 if array.size == math.prod(actions.shape) else count, -1)
        return np.broadcast_to(actions.from_env(rows), (count, *actions.stored_shape))
    except (TypeError, ValueError):
        raise ValueError(
            f"Expected `action` to be in {actions}, or to be one such for each observation. "
            f"Received: {given!r:.200}"
        ) from None


def as_batch(observation: Any, spec: ObservationSpec) -> tuple[Array, bool]:
    # The model casts anyway, so an env's integers may come as any numbers.
    reading, rows = spec.as_float(), spec.unbatch(observation)
    try:
        converted = [reading.convert(row) for row in ([observation] if rows is None else rows)]
    except ValueError as error:
        is_pair = isinstance(observation, tuple) and [*map(type, observation[1:])] == [dict]
        hint = " `reset` returns (observation, info); pass the first." if is_pair else ""
        raise ValueError(
            f"Expected an observation of {spec}, or a batch of them. The one given {error}.{hint}"
        ) from None
    return np.array(converted, reading.dtype).reshape(len(converted), *spec.shape), rows is None


def _blocked(action_mask: Any, actions: ActionSpec, count: int) -> Array:
    """One mask for all observations, or else one for each."""
    if not isinstance(actions, DiscreteActions):
        raise ValueError(f"`action_mask` is for discrete actions, but these are {actions}.")
    try:
        blocked = np.tile(actions.blocked_by(action_mask), (count, 1))
    except ValueError as error:
        try:
            blocked = np.array([*map(actions.blocked_by, action_mask)]).reshape(count, actions.size)
        except (TypeError, ValueError):
            raise ValueError(f"`action_mask` {error}.") from None
    if blocked.all(axis=1).any():
        raise ValueError("`action_mask` allows no action.")
    return blocked
