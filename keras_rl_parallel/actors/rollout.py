"""Steps single envs by a policy, and packs their steps into chunks."""

import collections
import dataclasses
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.actors.messages import Episode, pack_info
from keras_rl_parallel.actors.policies import EpsilonGreedy, Policy
from keras_rl_parallel.actors.programs import Forward
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.randomness import draw_seed
from keras_rl_parallel.envs.checked import CheckedEnv, masked_actions
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.replay.chunk import CUT, OPEN, TERMINATED, Chunk


class Turn(NamedTuple):
    """One step of each env. An env that is between episodes has an action, but does not take it."""

    actions: Any
    rewards: list[float]
    ended: list[tuple[int, bool]]  # An env's column, and whether it terminated.
    seconds: float  # In the envs' `step`.


class Rollout:
    """A batch of envs, with the observation and the policy's state of each.

    Training, evaluation, `play`, `krp doctor` and the checks of an env all step it through this.
    """

    def __init__(
        self, spaces: Spaces, rng: np.random.Generator, envs: Iterable[CheckedEnv] = ()
    ) -> None:
        self.envs: list[CheckedEnv] = []
        self.is_playing: list[bool] = []
        self.observations = np.zeros((0, *spaces.observation.shape), spaces.observation.dtype)
        self.masked: Array | None = None  # What masks ruled out in the latest turn.
        self._spaces = spaces
        self._rng = rng
        self._policy: Policy = EpsilonGreedy()
        self._state = self._policy.initial_state(spaces.action, 0)
        for env in envs:
            self.add(env)

    def add(self, env: CheckedEnv) -> None:
        self.envs.append(env)
        self.is_playing.append(False)
        if len(self.envs) > len(self._state):
            self.observations, self._state = (
                np.concatenate([rows, np.zeros((1, *rows.shape[1:]), rows.dtype)])
                for rows in (self.observations, self._state)
            )

    def reset(self, column: int, seed: int | None = None) -> Array:
        """Begin an episode of one env, and return its first observation."""
        self.observations[column], self._state[column] = self.envs[column].reset(seed), 0
        self.is_playing[column] = True
        return self.observations[column]

    def step(self, forward: Forward, policy: Policy, width: int | None = None) -> Turn:
        """Choose actions for the first `width` envs with one forward pass, and take them."""
        if policy is not self._policy:
            self._use(policy)
        envs, is_playing = self.envs[:width], self.is_playing
        observations, state = self.observations[: len(envs)], self._state[: len(envs)]
        self.masked = masked_actions(envs)
        actions = policy.act(forward, observations, self.masked, state, self._rng)
        rewards, ended, started = [0.0] * len(envs), [], time.perf_counter()
        for column, env in enumerate(envs):
            if is_playing[column]:
                observations[column], rewards[column], terminated, truncated, _ = env.step(
                    actions[column]
                )
                if terminated or truncated:
                    is_playing[column] = False
                    ended.append((column, terminated))
        state["reward"] = rewards
        return Turn(actions, rewards, ended, time.perf_counter() - started)

    def state_field(self, name: str) -> Array:
        return self._state[name]

    def _use(self, policy: Policy) -> None:
        """Episodes go on under a new policy, so the state gains its fields and keeps the others."""
        earlier, self._policy = self._state, policy
        names = list(earlier.dtype.names or ())
        if new := [f for f in policy.state_fields(self._spaces.action) if f[0] not in names]:
            fields = [*((name, earlier.dtype[name]) for name in names), *new]
            self._state = np.zeros(len(earlier), np.dtype(fields, align=True))
            self._state[names] = earlier


class Collected(NamedTuple):
    chunk: Chunk
    episodes: tuple[Episode, ...]
    step_seconds: float
    error: EnvError | None  # What ended the chunk early.


class _SegmentEnd(NamedTuple):
    column: int
    turn: int
    ending: int
    observation: Array
    masked: Array | None


class Collector(Rollout):
    """An actor's training envs. Each is reset only when its next step is wanted."""

    def __init__(
        self, spaces: Spaces, rng: np.random.Generator, *, seed_every_episode: bool
    ) -> None:
        super().__init__(spaces, rng)
        self.indices: list[int] = []  # Each env's number in the run.
        self._seeded: set[int] = set()
        self._seed_every_episode = seed_every_episode

    def drop_episodes(self) -> None:
        """Call after other code has played the envs. Unless seeded anew, they would repeat that."""
        self.is_playing, self._seeded = [False] * len(self.envs), set()

    def drop_envs(self) -> None:
        self.envs, self.indices = [], []
        self.drop_episodes()

    def collect(
        self, steps: int, forward: Forward, policy: Policy, should_send: Callable[[bool], bool]
    ) -> Collected:
        """Take between 1 and `steps` steps, in turns of one step for each env.

        After each turn, `should_send` is told whether an episode has ended, and may end the chunk.
        """
        envs, continues = self.envs[:steps], self.is_playing[:steps]
        width, latest = len(envs), self.observations[: len(envs)]
        observations = np.empty((steps // width + 1, *latest.shape), latest.dtype)
        observations[0] = latest
        idle = [column for column in range(width) if not continues[column]]
        turns: list[Turn] = []
        masks: dict[int, Array] = {}
        fields: dict[str, list[Any]] = collections.defaultdict(list)
        ends: list[_SegmentEnd] = []
        episodes: list[Episode] = []
        error, recorded = None, policy.recorded
        try:
            for number in range(steps // width):
                for column in idle:
                    observations[number, column] = self._reset(column)
                try:
                    turn = self.step(forward, policy, width)
                finally:  # After a fault, an env may be a step past the turn's masks.
                    if self.masked is not None:
                        masks[number] = self.masked
                turns.append(turn)
                observations[number + 1], idle = latest, []
                for column, terminated in turn.ended:
                    env, ending = envs[column], TERMINATED if terminated else CUT
                    idle.append(column)
                    ends.append(
                        _SegmentEnd(column, number, ending, latest[column].copy(), env.masked)
                    )
                    end = number * width + column + 1
                    episodes.append(
                        Episode(env.episode_return, env.episode_length, end, pack_info(env.info))
                    )
                for name in recorded:
                    fields[name].append(self.state_field(name)[:width].copy())
                if envs[0].gives_discounts:
                    fields[""].append([env.raw.discount for env in envs])
                if should_send(bool(idle)):
                    break
        except EnvError as raised:
            if not turns:
                raise
            error = raised  # The whole turns before it are sound, and are kept.
        count = len(turns)
        for column in (column for column in range(width) if column not in idle):
            masked = masks[count][column] if count in masks else envs[column].masked
            ends.append(_SegmentEnd(column, count - 1, OPEN, observations[count, column], masked))
        chunk = self._pack(observations[:count], turns, ends, continues, fields)
        if masks or any(end.masked is not None for end in ends):
            chunk = _with_masks(chunk, masks, ends, (count, width, self._spaces.action.mask_size))
        return Collected(chunk, tuple(episodes), sum(turn.seconds for turn in turns), error)

    def _reset(self, column: int) -> Array:
        needs_seed = self._seed_every_episode or column not in self._seeded
        self._seeded.add(column)
        return self.reset(column, draw_seed(self._rng) if needs_seed else None)

    def _pack(
        self,
        observations: Array,
        turns: list[Turn],
        ends: list[_SegmentEnd],
        continues: list[bool],
        fields: dict[str, list[Any]],
    ) -> Chunk:
        """Reorder steps from turn by turn to env by env. The field with no name is the discount."""
        ends.sort(key=lambda end: (end.column, end.turn))
        columns = np.array([end.column for end in ends])
        stops = columns * len(turns) + [end.turn + 1 for end in ends]
        lengths = np.diff(stops, prepend=0)
        actions = np.array([turn.actions for turn in turns], self._spaces.action.stored_dtype)
        extras = {name: _env_by_env(np.array(rows, np.float32)) for name, rows in fields.items()}
        discounts = extras.pop("", np.ones(1))
        return Chunk(
            observations=_env_by_env(observations),
            actions=_env_by_env(actions),
            rewards=_env_by_env(np.array([turn.rewards for turn in turns], np.float32)),
            lengths=lengths,
            endings=np.array([end.ending for end in ends]),
            final_observations=np.array([end.observation for end in ends]),
            streams=np.array(self.indices)[columns],
            continues=np.array(continues)[columns] & ((stops - lengths) % len(turns) == 0),
            discounts=discounts if discounts.min() < 1 else None,
            extras=extras,
        )


def _with_masks(
    chunk: Chunk, masks: dict[int, Array], ends: list[_SegmentEnd], shape: tuple[int, int, int]
) -> Chunk:
    free = np.zeros(shape[1:], bool)
    masked = np.array([masks.get(turn, free) for turn in range(shape[0])])
    final = np.array([free[0] if end.masked is None else end.masked for end in ends])
    return dataclasses.replace(chunk, masked=_env_by_env(masked), final_masked=final)


def _env_by_env(by_turn: Array) -> Array:
    return by_turn.swapaxes(0, 1).reshape(len(by_turn) * by_turn.shape[1], *by_turn.shape[2:])
