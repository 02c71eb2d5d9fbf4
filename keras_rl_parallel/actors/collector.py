"""Steps an actor's envs with one batched forward pass, and packs the steps into chunks."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.actors.exploration import Exploration, new_memory
from keras_rl_parallel.actors.info import pack_info
from keras_rl_parallel.actors.messages import Episode
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.randomness import draw_seed
from keras_rl_parallel.envs.checked import CheckedEnv, blocked_of
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.replay.chunk import CUT, OPEN, TERMINATED, Chunk


@dataclasses.dataclass
class Slot:
    """One env copy. It is reset only when its next step is wanted."""

    index: int
    env: CheckedEnv
    observation: Array | None = None  # None between episodes.
    seeded: bool = False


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
    blocked: Array | None


class Collector:
    def __init__(
        self, spaces: Spaces, rng: np.random.Generator, *, seed_every_episode: bool
    ) -> None:
        self.slots: list[Slot] = []
        self._spec = spaces.observation
        self._actions = spaces.action
        self._memory = new_memory(spaces.action, 0)
        self._rng = rng
        self._seed_every_episode = seed_every_episode

    def collect(
        self,
        steps: int,
        forward: Callable[[Array], Array],
        exploration: Exploration,
        should_send: Callable[[bool], bool],
    ) -> Collected:
        """Take between 1 and `steps` steps, in turns of one step for each env.

        After each turn, `should_send` is told whether an episode has ended, and may end the chunk.
        """
        slots = self.slots[:steps]
        width = len(slots)
        observations = np.empty((steps // width + 1, width, *self._spec.shape), self._spec.dtype)
        continues = [slot.observation is not None for slot in slots]
        idle = [column for column in range(width) if not continues[column]]
        for column, slot in enumerate(slots):
            if slot.observation is not None:
                observations[0, column] = slot.observation

        envs = [slot.env for slot in slots]
        memory, masks = self._memory_of(width), {}
        last_rewards = memory["reward"]
        actions: list[Any] = []
        rewards: list[float] = []
        discounts: list[float] = []
        ends: list[_SegmentEnd] = []
        episodes: list[Episode] = []
        step_seconds = 0.0
        error = None
        try:
            for turn in range(steps // width):
                current, following = observations[turn], observations[turn + 1]
                for column in idle:
                    current[column], memory[column] = self._reset(slots[column]), 0
                idle = []
                if (blocked := blocked_of(envs)) is not None:
                    masks[turn] = blocked
                chosen = exploration.choose(forward(current), self._rng, blocked, memory)
                actions.extend(chosen)
                started = time.perf_counter()
                for column, env in enumerate(envs):
                    following[column], reward, terminated, truncated, info = env.step(
                        chosen[column]
                    )
                    rewards.append(reward)
                    if terminated or truncated:
                        idle.append(column)
                        ending = TERMINATED if terminated else CUT
                        last = following[column].copy()
                        ends.append(_SegmentEnd(column, turn, ending, last, env.blocked))
                        episodes.append(
                            Episode(
                                env.episode_return,
                                env.episode_length,
                                len(rewards),
                                pack_info(info),
                            )
                        )
                step_seconds += time.perf_counter() - started
                last_rewards[:] = rewards[-width:]
                if envs[0].gives_discounts:
                    discounts += [env.raw.discount for env in envs]
                if should_send(bool(idle)):
                    break
        except EnvError as raised:
            # The whole turns before it are sound, and are kept.
            error, whole = raised, len(rewards) // width * width
            if not whole:
                raise
            del actions[whole:], rewards[whole:]
            ends = [end for end in ends if end.turn < whole // width]
            episodes = [episode for episode in episodes if episode.end <= whole]
            idle = [end.column for end in ends if end.turn == whole // width - 1]

        turns = len(actions) // width
        for column, slot in enumerate(slots):
            slot.observation = None if column in idle else observations[turns, column].copy()
            if slot.observation is not None:
                # After a fault, an env may be a step past its observation.
                blocked = masks[turns][column] if turns in masks else slot.env.blocked
                ends.append(_SegmentEnd(column, turns - 1, OPEN, slot.observation, blocked))
        taken = np.array(actions, self._actions.stored_dtype)
        chunk = _pack(observations[:turns], taken, rewards, ends, slots, continues)
        if min(discounts, default=1) < 1:
            by_turn = np.array(discounts, np.float32).reshape(turns, width)
            chunk = dataclasses.replace(chunk, discounts=_env_by_env(by_turn))
        if masks or any(end.blocked is not None for end in ends):
            chunk = _with_masks(chunk, masks, ends, (turns, width, self._actions.mask_size))
        return Collected(chunk, tuple(episodes), step_seconds, error)

    def _memory_of(self, width: int) -> Array:
        if len(self._memory) < width:
            more = new_memory(self._actions, width - len(self._memory))
            self._memory = np.concatenate([self._memory, more])
        return self._memory[:width]

    def _reset(self, slot: Slot) -> Array:
        needs_seed = self._seed_every_episode or not slot.seeded
        slot.seeded = True
        return slot.env.reset(draw_seed(self._rng) if needs_seed else None)


def _pack(
    observations: Array,
    actions: Array,
    rewards: list[float],
    ends: list[_SegmentEnd],
    slots: list[Slot],
    continues: list[bool],
) -> Chunk:
    """Reorder steps from turn by turn to env by env."""
    turns, width = observations.shape[:2]
    ends.sort(key=lambda end: (end.column, end.turn))
    columns = np.array([end.column for end in ends])
    stops = columns * turns + [end.turn + 1 for end in ends]
    lengths = np.diff(stops, prepend=0)
    return Chunk(
        observations=_env_by_env(observations),
        actions=_env_by_env(actions.reshape(turns, width, *actions.shape[1:])),
        rewards=np.array(rewards, np.float32).reshape(turns, width).T.ravel(),
        lengths=lengths,
        endings=np.array([end.ending for end in ends]),
        final_observations=np.array([end.observation for end in ends]),
        streams=np.array([slot.index for slot in slots])[columns],
        continues=np.array(continues)[columns] & ((stops - lengths) % turns == 0),
    )


def _with_masks(
    chunk: Chunk, masks: dict[int, Array], ends: list[_SegmentEnd], shape: tuple[int, int, int]
) -> Chunk:
    free = np.zeros(shape[1:], bool)
    blocked = np.array([masks.get(turn, free) for turn in range(shape[0])])
    final = np.array([free[0] if end.blocked is None else end.blocked for end in ends])
    return dataclasses.replace(chunk, blocked=_env_by_env(blocked), final_blocked=final)


def _env_by_env(by_turn: Array) -> Array:
    return by_turn.swapaxes(0, 1).reshape(len(by_turn) * by_turn.shape[1], *by_turn.shape[2:])
