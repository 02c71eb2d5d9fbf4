"""From a user's observation, single or batched, to actions that their env takes, and back."""

import math
from typing import Any

import numpy as np

from keras_rl_parallel.actors.policies import Policy
from keras_rl_parallel.actors.programs import Forward
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.envs.actions import ActionSpec, DiscreteActions
from keras_rl_parallel.envs.observations import ObservationSpec
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.training.run import Run


def choose_actions(
    forward: Forward,
    spaces: Spaces,
    observation: Any,
    action_mask: Any,
    policy: Policy,
    rng: np.random.Generator,
) -> Any:
    batch, is_single = as_batch(observation, spaces.observation)
    actions = spaces.action
    masked = None if action_mask is None else _masked(action_mask, actions, len(batch))
    state = policy.initial_state(actions, len(batch))
    chosen = [*map(actions.to_env, policy.act(forward, batch, masked, state, rng))]
    return chosen[0] if is_single else np.array(chosen, actions.dtype).reshape(-1, *actions.shape)


def q_values(run: Run, observations: Array, actions: Array | None) -> Array:
    """The Q-network's or the critic's values for a batch, with actions as the replay holds them."""
    live, latest = run.models.live, run.state.latest
    if "critic" not in run.algorithm.roles:
        run.show_latest()
        values = live.forward(observations)
        return values if actions is None else values[np.arange(len(values)), actions]
    if latest and len(latest.weights) <= live.size:
        raise RunError(
            "This agent was loaded without its critic. Pass `critic=` or `custom_objects` to "
            "`krp.load`, or train on."
        )
    critic, greedy = run.models.network("critic"), run.policy(greedy=True)
    if actions is None:
        state = greedy.initial_state(run.algorithm.spaces.action, len(observations))
        actions = greedy.act(live.forward, observations, None, state, np.random.default_rng(0))
    with tf.device(run.models.device):
        inputs = [*live.network_inputs(observations), tf.constant(actions, tf.float32)]
        return np.reshape(critic(inputs, training=False), -1)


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


def _masked(action_mask: Any, actions: ActionSpec, count: int) -> Array:
    """One mask for all observations, or else one for each."""
    if not isinstance(actions, DiscreteActions):
        raise ValueError(f"`action_mask` is for discrete actions, but these are {actions}.")
    try:
        masked = np.tile(actions.masked_by(action_mask), (count, 1))
    except ValueError as error:
        try:
            masked = np.array([*map(actions.masked_by, action_mask)]).reshape(count, actions.size)
        except (TypeError, ValueError):
            raise ValueError(f"`action_mask` {error}.") from None
    if masked.all(axis=1).any():
        raise ValueError("`action_mask` allows no action.")
    return masked
