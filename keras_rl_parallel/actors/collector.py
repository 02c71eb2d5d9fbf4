"""Steps an actor's envs with one batched forward pass, and packs the steps into chunks."""

import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_rl_parallel.actors.exploration import EpsilonGreedy
from keras_rl_parallel.actors.info import pack_info
from keras_rl_parallel.actors.messages import Episode
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.randomness import draw_seed
from keras_rl_parallel.envs.checked import CheckedEnv
from keras_rl_parallel.envs.spaces import ObservationSpec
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


class Collector:
    def __init__(
        self, spec: ObservationSpec, rng: np.random.Generator, *, seed_every_episode: bool
    ) -> None:
        self.slots: list[Slot] = []
        self._spec = spec
        self._rng = rng
        self._seed_every_episode = seed_every_episode

    def collect(
        self,
        steps: int,
        forward: Callable[[Array], Array],
        exploration: EpsilonGreedy,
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
        actions: list[int] = []
        rewards: list[float] = []
        ends: list[_SegmentEnd] = []
        episodes: list[Episode] = []
        step_seconds = 0.0
        error = None
        try:
            for turn in range(steps // width):
                current, following = observations[turn], observations[turn + 1]
                for column in idle:
                    current[column] = self._reset(slots[column])
                idle = []
                chosen = exploration.choose(forward(current), self._rng)
                actions += chosen
                started = time.perf_counter()
                for column, env in enumerate(envs):
                    following[column], reward, terminated, truncated, info = env.step(
                        chosen[column]
                    )
                    rewards.append(reward)
                    if terminated or truncated:
                        idle.append(column)
                        ending = TERMINATED if terminated else CUT
                        ends.append(_SegmentEnd(column, turn, ending, following[column].copy()))
                        episodes.append(
                            Episode(
                                env.episode_return,
                                env.episode_length,
                                len(rewards),
                                pack_info(info),
                            )
                        )
                step_seconds += time.perf_counter() - started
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
                ends.append(_SegmentEnd(column, turns - 1, OPEN, slot.observation))
        chunk = _pack(observations[:turns], actions, rewards, ends, slots, continues)
        return Collected(chunk, tuple(episodes), step_seconds, error)

    def _reset(self, slot: Slot) -> Array:
        needs_seed = self._seed_every_episode or not slot.seeded
        slot.seeded = True
        return slot.env.reset(draw_seed(self._rng) if needs_seed else None)


def _pack(
    observations: Array,
    actions: list[int],
    rewards: list[float],
    ends: list[_SegmentEnd],
    slots: list[Slot],
    continues: list[bool],
) -> Chunk:
    """Reorder steps from turn by turn to env by env."""
    turns, width, *shape = observations.shape
    ends.sort(key=lambda end: (end.column, end.turn))
    columns = np.array([end.column for end in ends])
    stops = columns * turns + [end.turn + 1 for end in ends]
    lengths = np.diff(stops, prepend=0)
    return Chunk(
        observations=observations.swapaxes(0, 1).reshape(turns * width, *shape),
        actions=np.array(actions, np.int32).reshape(turns, width).T.ravel(),
        rewards=np.array(rewards, np.float32).reshape(turns, width).T.ravel(),
        lengths=lengths,
        endings=np.array([end.ending for end in ends]),
        final_observations=np.array([end.observation for end in ends]),
        streams=np.array([slot.index for slot in slots])[columns],
        continues=np.array(continues)[columns] & ((stops - lengths) % turns == 0),
    )
