"""From a user's observation, single or batched, to actions that their env takes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_rl_parallel.actors.exploration import EpsilonGreedy
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.spaces import ObservationSpec, Spaces


def choose_actions(
    forward: Callable[[Array], Array],
    spaces: Spaces,
    observation: Any,
    action_mask: Any,
    exploration: EpsilonGreedy,
    rng: np.random.Generator,
) -> int | Array:
    batch, is_single = _as_batch(observation, spaces.observation)
    q_values = forward(batch)
    if action_mask is None:
        chosen = exploration.choose(q_values, rng)
    else:
        allowed = map(np.flatnonzero, _as_mask(action_mask, q_values.shape))
        chosen = [
            int(actions[exploration.choose(q[None, actions], rng)[0]])
            for q, actions in zip(q_values, allowed, strict=True)
        ]
    start = spaces.action.start
    return chosen[0] + start if is_single else np.array(chosen, np.int64) + start


def _as_batch(observation: Any, spec: ObservationSpec) -> tuple[Array, bool]:
    expected = f"Expected an observation of shape {spec.shape}, or a batch of them."
    try:
        array = np.asarray(observation, np.float32)
    except (TypeError, ValueError):
        is_pair = isinstance(observation, tuple) and isinstance(observation[-1], dict)
        hint = " `reset` returns (observation, info); pass the first." if is_pair else ""
        raise ValueError(f"{expected} Received: {observation!r:.200}.{hint}") from None
    is_batch = array.ndim > 0 and array.shape[1:] == spec.shape
    # The model casts anyway, so an env's integers may come as any numbers.
    reading = spec if spec.categories else dataclasses.replace(spec, dtype="float32")
    try:
        rows = [reading.convert(row) for row in (array if is_batch else [array])]
    except ValueError as error:
        raise ValueError(f"{expected} The one given {error}.") from None
    return np.array(rows, np.float32).reshape(len(rows), *spec.shape), not is_batch


def _as_mask(action_mask: Any, shape: tuple[int, ...]) -> Array:
    mask = np.asarray(action_mask, bool)
    if mask.shape not in (shape, shape[1:]):
        raise ValueError(
            f"Expected `action_mask` to have an entry for each of the {shape[1]} actions. "
            f"Received: shape {mask.shape}"
        )
    if not mask.any(axis=-1).all():
        raise ValueError("`action_mask` allows no action.")
    return np.broadcast_to(mask, shape)
