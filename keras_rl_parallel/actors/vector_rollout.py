"""Steps a vector env by a policy, and packs its steps into chunks."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.actors.messages import Episode, pack_info
from keras_rl_parallel.actors.policies import Policy
from keras_rl_parallel.actors.programs import Forward
from keras_rl_parallel.actors.rollout import Collected, Collector, Rollout, Turn
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.randomness import draw_seed
from keras_rl_parallel.envs.checked import CheckedEnv
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.envs.vector import CheckedVectorEnv, VectorStep
from keras_rl_parallel.replay.chunk import CUT, OPEN, TERMINATED, Chunk


class VectorTurn(NamedTuple):
    """One step of a vector env, with what came before and after it."""

    step: VectorStep
    observations: Array
    masks: Array | None
    actions: Array
    recorded: dict[str, Array]
    next_observations: Array
    next_masks: Array | None
    seconds: float


class VectorRollout(Rollout):
    """One vector env. `reset`, `step` and `is_playing` follow the first of its envs."""

    def __init__(self, env: CheckedVectorEnv, rng: np.random.Generator) -> None:
        super().__init__(env.spaces, rng, [env])
        self.env = env
        self._state = self._policy.initial_state(env.spaces.action, env.size)

    def reset(self, column: int, seed: int | None = None) -> Array:
        self._state[...] = 0
        self.observations[0], self.is_playing[0] = self.env.reset(seed), True
        return self.observations[0]

    def reset_each(self, seeds: Sequence[int]) -> None:
        self.env.reset_each(seeds)
        self._state[...] = 0

    def step(self, forward: Forward, policy: Policy, width: int | None = None) -> Turn:
        turn = self.step_all(forward, policy)
        ended = [(0, end.terminated) for end in turn.step.ends if end.column == 0]
        self.observations[0], self.is_playing[0] = turn.next_observations[0], not ended
        return Turn(
            turn.actions, [turn.step.rewards[0].item()], ended, turn.seconds / self.env.size
        )

    def step_all(self, forward: Forward, policy: Policy) -> VectorTurn:
        if policy is not self._policy:
            self._use(policy)
        env, state = self.env, self._state
        before = env.observations, env.masks
        chosen = policy.act(forward, *before, state, self._rng)
        actions = np.asarray(chosen, env.spaces.action.stored_dtype)
        recorded = {name: state[name].astype(np.float32) for name in policy.recorded}
        started = time.perf_counter()
        step = env.step_all(actions)
        seconds, state["reward"] = time.perf_counter() - started, step.rewards
        if step.ends or np.count_nonzero(step.is_step) < env.size:
            state[~step.is_step] = state[[end.column for end in step.ends]] = 0
        return VectorTurn(step, *before, actions, recorded, env.observations, env.masks, seconds)


def rollout_of(env: CheckedEnv, rng: np.random.Generator) -> Rollout:
    """For playing one episode at a time."""
    if isinstance(env, CheckedVectorEnv):
        return VectorRollout(env, rng)
    return Rollout(env.spaces, rng, [env])


class VectorCollector(Collector):
    """An actor's one vector env. `is_playing` is False when the first env's episode has just ended.

    A chunk has no more steps than were asked for, so the rest of a turn waits for the next.
    """

    def __init__(self, spaces: Spaces, rng: np.random.Generator) -> None:
        super().__init__(spaces, rng, seed_every_episode=False)
        self._rollout: VectorRollout | None = None
        self._unsent: list[VectorTurn] = []

    def drop_episodes(self) -> None:
        super().drop_episodes()
        self._rollout, self._unsent = None, []

    def collect(
        self, steps: int, forward: Forward, policy: Policy, should_send: Callable[[bool], bool]
    ) -> Collected:
        (env,), turns, error = self.envs, self._unsent, None
        assert isinstance(env, CheckedVectorEnv)
        if self._rollout is None:
            self._rollout = VectorRollout(env, self._rng)
            self._rollout.reset(0, draw_seed(self._rng))
        count = sum(np.count_nonzero(turn.step.is_step) for turn in turns)
        try:
            while count < steps:
                turns.append(turn := self._rollout.step_all(forward, policy))
                count += np.count_nonzero(turn.step.is_step)
                self.is_playing[0] = not (turn.step.ends and turn.step.ends[0].column == 0)
                if count and should_send(not self.is_playing[0]):
                    break
        except EnvError as raised:
            if not count:
                raise
            error = raised
        is_step = np.array([turn.step.is_step for turn in turns])
        numbers = is_step.cumsum().reshape(is_step.shape)
        is_sent, last = is_step & (numbers <= steps), turns[-1]
        rest = last._replace(step=last.step._replace(is_step=is_step[-1] & ~is_sent[-1]))
        self._unsent = [rest] if count > steps else []
        episodes = tuple(
            Episode(
                end.episode_return, end.length, int(numbers[n, end.column]), pack_info(end.info)
            )
            for n, turn in enumerate(turns)
            for end in turn.step.ends
            if is_sent[n, end.column]
        )
        chunk = _chunk(turns, is_sent, self.indices[0] * env.size)
        seconds = np.mean([turn.seconds for turn in turns]).item() * len(chunk) / env.size
        return Collected(chunk, episodes, seconds, error)


def _chunk(turns: list[VectorTurn], is_sent: Array, first_stream: int) -> Chunk:
    """is_sent: [turns, envs]."""
    columns, times = is_sent.T.nonzero()  # Env by env.

    def sent(rows: list[Array]) -> Array:
        return np.array(rows)[times, columns]

    is_first = sent([turn.step.is_first for turn in turns])
    starts = np.flatnonzero(is_first | (np.diff(columns, prepend=-1) > 0))
    lasts = np.append(starts[1:], len(times)) - 1
    places = list(zip(times[lasts].tolist(), columns[lasts].tolist(), strict=True))
    ends = {(n, end.column): end for n, turn in enumerate(turns) for end in turn.step.ends}
    endings, finals, final_masks = np.full(len(places), OPEN), [], []
    for segment, (time_, column) in enumerate(places):
        if end := ends.get((time_, column)):
            endings[segment] = TERMINATED if end.terminated else CUT
        turn = turns[time_]
        following = None if turn.next_masks is None else turn.next_masks[column]
        finals.append(end.observation if end else turn.next_observations[column])
        final_masks.append(end.masked if end else following)
    names = {name: rows for turn in turns for name, rows in turn.recorded.items()}
    chunk = Chunk(
        observations=sent([turn.observations for turn in turns]),
        actions=sent([turn.actions for turn in turns]),
        rewards=sent([turn.step.rewards for turn in turns]).astype(np.float32),
        lengths=lasts - starts + 1,
        endings=endings,
        final_observations=np.array(finals),
        streams=first_stream + columns[starts],
        continues=~is_first[starts],
        extras={name: sent(_filled([t.recorded.get(name) for t in turns])) for name in names},
    )
    masks = [turn.masks for turn in turns]
    if (like := next((m for m in [*masks, *final_masks] if m is not None), None)) is None:
        return chunk
    free = np.zeros((is_sent.shape[1], like.shape[-1]), bool)
    masked, final_masked = sent(_filled(masks, free)), np.array(_filled(final_masks, free[0]))
    return dataclasses.replace(chunk, masked=masked, final_masked=final_masked)


def _filled(rows: list[Any], blank: Array | None = None) -> list[Array]:
    """With zeros, or `blank`, in place of each None."""
    if blank is None:
        blank = np.zeros_like(next(row for row in rows if row is not None))
    return [blank if row is None else row for row in rows]
