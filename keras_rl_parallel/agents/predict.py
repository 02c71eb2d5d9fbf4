"""From a user's observation, single or batched, to actions that their env takes, and back."""

import contextlib
import math
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.envs.actions import ActionSpec, DiscreteActions
from keras_rl_parallel.envs.masks import mask_key_in_observation
from keras_rl_parallel.envs.observations import ObservationSpec
from keras_rl_parallel.training.run import Run


class AgentPolicy:
    """What `agent.policy()` returns. Call it with an observation, and perhaps `action_mask=`.

    It acts with the agent's latest weights. Given batches, it keeps a state for each row.
    """

    def __init__(self, run: Run, deterministic: bool, rng: np.random.Generator) -> None:
        self._run, self._is_greedy, self._rng = run, deterministic, rng
        self._state: Array | None = None

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        run, spaces = self._run, self._run.algorithm.spaces
        actions, action_mask = spaces.action, _mask_for(run, observation, action_mask)
        batch, is_single = as_batch(observation, spaces.observation)
        masked = None if action_mask is None else _masked(action_mask, actions, len(batch))
        policy = run.policy(greedy=self._is_greedy)
        state = self._continued(policy.initial_state(actions, len(batch)))
        stored = policy.act(run.models.live.forward, batch, masked, state, self._rng)
        chosen = [*map(actions.to_env, stored)]
        if is_single:
            return chosen[0]
        return np.array(chosen, actions.dtype).reshape(-1, *actions.shape)

    def reset(self, rows: Any = None) -> None:
        """Forget the episode so far. Call it whenever the env is reset.

        Args:
            rows: For batches, a mask or the numbers of the rows to reset, if not all.
        """
        if rows is None:
            self._state = None
        elif self._state is not None:
            self._state[rows] = 0

    def _continued(self, state: Array) -> Array:
        earlier = self._state
        if earlier is not None and len(earlier) == len(state):
            for name in {*(earlier.dtype.names or ())} & {*(state.dtype.names or ())}:
                state[name] = earlier[name]
        elif earlier is not None and self._run.algorithm.state_size:
            raise ValueError(
                f"This policy remembers {len(earlier)} episodes, but got {len(state)} "
                "observations. Call `reset()` first, or make a second policy."
            )
        self._state = state
        return state


def refuse_memory(run: Run, method: str, instead: str) -> None:
    if run.algorithm.state_size:
        raise ValueError(
            f"This agent has a memory, which `{method}` cannot carry from step to step. {instead}"
        )


def _mask_for(run: Run, observation: Any, action_mask: Any) -> Any:
    spaces = run.algorithm.spaces
    if action_mask is None and (key := mask_key_in_observation(spaces)):
        rows = spaces.observation.unbatch(observation)
        with contextlib.suppress(LookupError, TypeError):  # A clearer error follows.
            return observation[key] if rows is None else [row[key] for row in rows]
    elif action_mask is None and run.state.uses_masks:
        raise ValueError(
            "This agent was trained with action masks, and has learned nothing about the "
            "actions that they rule out. Pass the mask, as in `predict(observation, "
            'action_mask=info["action_mask"])` or `action_mask=env.action_masks()`.'
        )
    return action_mask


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
    takes_action = run.algorithm.critic_takes_action
    if actions is not None and not takes_action:
        raise ValueError(
            f"{run.algorithm.name}'s critic values observations, not actions. Leave out `action`."
        )
    if actions is None and takes_action:
        state = greedy.initial_state(run.algorithm.spaces.action, len(observations))
        actions = greedy.act(live.forward, observations, None, state, np.random.default_rng(0))
    with tf.device(run.models.device):
        inputs = live.network_inputs(observations)
        inputs += [tf.constant(actions, tf.float32)] if takes_action else []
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
