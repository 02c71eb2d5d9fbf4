"""What a user's loop sees of its run, from inside an actor."""

import contextlib
import io
import math
import pickle
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from keras_rl_parallel.actors.messages import ActorSetup, Call, Episode, pack_info
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.handwritten.delivery import has_both_states
from keras_rl_parallel.replay.chunk import CUT, FINAL, Chunk

_MOST_CALLS_BEFORE_A_STEP = 1000
_MOST_STEPS_HELD = 10_000  # An episode may never end.
NEVER_STEPS = (
    "The loop never stepped the env that it was given. Have it call `env.step` on that one, or on "
    "the agent's `env`, and not on one that it makes itself."
)


class Step(NamedTuple):
    """A transition that a user's loop remembers. It need not follow on from the one before."""

    observation: Array
    action: Any
    reward: float
    next_observation: Array
    is_terminal: bool


def separate_steps(steps: Sequence[Step]) -> Chunk:
    """Each is a segment of its own, and takes exactly two rows of the replay."""
    observations, actions, rewards, following, terminal = map(np.array, zip(*steps, strict=True))
    ones = np.ones(len(steps), np.int64)
    endings = np.where(terminal, FINAL, CUT)
    return Chunk(observations, actions, rewards, ones, endings, following, -ones, ones == 0)


class Cancelled(BaseException):
    """Unwinds the loop. Not an Exception, which the user's own handlers might swallow."""


class NotInActors(AttributeError):
    """The loop needs what only the calling process has. No restart would mend that."""


class Update(NamedTuple):
    """What the calling process has for all actors. Each one is whole, so any may be missed."""

    attributes: dict[Any, Any]  # By place, those that have changed there.
    results: dict[Any, Any]  # By place, what each learner method last returned.
    holds_episodes: bool | None  # None: unless the calls turn out to have whole transitions.


class ActorLink:
    """The loop's thread and the worker's take turns, so it needs no lock.

    Attributes:
        index: A number that no other live actor has.
        seed: Differs for each actor and restart.
        episodes: What is left of this actor's share, if the budget is in episodes.
        step: The run's count of steps, over all actors.
        forward: What the request's model compiles to.
        known: Objects that the calling process has too, and that calls name by their places here.
        envs: The layers of the loop's env, whose attributes are no part of the agent.
        observers: Are called around each pause, and after each episode's first step.
    """

    def __init__(self, setup: ActorSetup, seed: int, announce: Callable[[str], None]) -> None:
        self.setup, self.seed, self.episodes = setup, seed, setup.episodes
        self.index = self.step = self.own_steps = self.heartbeat_count = self.episodes_ended = 0
        self.forward: Any = None
        self.update = Update({}, {}, holds_episodes=True)
        self.known: dict[int, int] = {}
        self.envs: list[Any] = []
        self.env_changes = setup.changes.env  # A callback's, which await the next episode.
        self.observers: list[Callable[[], None]] = []
        self.is_cancelled = self.is_waiting = False
        self.is_starting = True
        self._announce = announce
        self._steps: list[Step] = []
        self._episodes: list[Episode] = []
        self._calls: list[Call] = []
        self._held: list[Call] = []
        self._has_both_states = self._has_sent_a_part = False
        self._return, self._length, self._is_over = 0.0, 0, False
        self._calls_before_a_step: float = 0
        self._info: Any = None
        self._quota, self._deadline = 0, math.inf
        self._go: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._paused: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def is_in_last_episode(self) -> bool:
        """Of its share, or past that."""
        has_ended = self._length == 0 and self.episodes_ended == self.episodes
        return has_ended or (self._length > 0 and self.episodes_ended + 1 == self.episodes)

    @property
    def has_begun_again(self) -> bool:
        """Whether it has taken a step in a second episode."""
        return self.episodes_ended + bool(self._length) > 1

    def begin_step(self) -> None:
        """Pausing here, not after a step, sends it along with the calls that follow it."""
        if self._is_over:
            self.end_episode()
        self.pause_if_due()

    def store(self, step: Step, *, is_last: bool, info: Any = None) -> None:
        self.pause_if_due()
        self._steps.append(step)
        self.step += 1
        self.own_steps += 1
        self._return += step.reward
        self._length += 1
        self._is_over, self._info = self._is_over or is_last, info
        self._calls_before_a_step = -math.inf
        if self._length == 1:
            self._tell_observers()
        elif self._length % _MOST_STEPS_HELD == 0:
            self._release_calls()

    def end_episode(self) -> None:
        self.heartbeat_count += 1
        if self._held and self._length and self.update.holds_episodes is None:
            self.call("delivery", True)
        self._release_calls()
        if self._length:
            info = pack_info(self._info)
            self._episodes.append(Episode(self._return, self._length, len(self._steps), info))
            self.episodes_ended += 1
        self._return, self._length, self._is_over = 0.0, 0, False

    def call(self, name: str, *arguments: Any, may_hold: bool = False) -> None:
        """Have the calling process do something, in order with the steps."""
        self.heartbeat_count += 1
        _Pickler(file := io.BytesIO(), self.known).dump(arguments)
        is_held = may_hold and self._holds_episodes
        (self._held if is_held else self._calls).append(Call(name, file.getvalue()))
        self._calls_before_a_step += may_hold
        if may_hold and self._calls_before_a_step > _MOST_CALLS_BEFORE_A_STEP:
            raise NotInActors(NEVER_STEPS)

    def call_method(self, place: Any, arguments: Any, keywords: Any, own_values: Any) -> None:
        is_undecided = self.update.holds_episodes is None and not self._has_both_states
        if is_undecided and has_both_states((arguments, keywords)):
            self._has_both_states = True
            self._release_calls()
            self.call("delivery", False)
        self.call("method", place, arguments, keywords, own_values, may_hold=True)

    def wait_until(self, is_there: Callable[[], bool], *, releases_calls: bool = False) -> None:
        """For the calling process to answer a call."""
        if releases_calls and self._held:
            self._calls += [Call("begin", b""), *self._held]
            self._held, self._has_sent_a_part = [], True
        self.is_waiting = True
        while not is_there():
            self._pause()
        self.is_waiting = False

    def pause_if_due(self) -> None:
        self.heartbeat_count += 1
        if self.is_starting:
            self.is_starting = False
            self._announce("busy")
        is_due = len(self._steps) >= self._quota or time.perf_counter() > self._deadline
        # An episode ends its chunk, so that a run which stops there has taken in nothing later.
        if (self._steps and is_due) or self._episodes or self.is_cancelled:
            self._pause()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """For an import that takes seconds, which must not pass for a hung step."""
        self._announce("starting")
        yield
        self._announce("starting" if self.is_starting else "busy")

    def run_turn(self, steps: int, seconds: float) -> dict[str, Any]:
        """For the worker: let the loop go on, and return the fields of a result."""
        started = time.perf_counter()
        self._quota, self._deadline = steps, started + seconds
        self._go.put(None)
        self._paused.get()
        taken, episodes, calls = self._steps, self._episodes, self._calls
        self._steps, self._episodes, self._calls = [], [], []
        return {
            "chunk": separate_steps(taken) if taken else None,
            "episodes": tuple(episodes),
            "calls": tuple(calls),
            **dict.fromkeys(("step_seconds", "collecting_seconds"), time.perf_counter() - started),
        }

    def serve(self, loop: Callable[[], None]) -> None:
        """The loop's thread."""
        self._go.get()
        if not self.is_cancelled:
            loop()
        if self._is_over:
            self.end_episode()
        self._tell_observers()
        self._paused.put(None)

    def dismiss(self) -> None:
        self.is_cancelled = True
        self._go.put(None)

    @property
    def _holds_episodes(self) -> bool:
        holds = self.update.holds_episodes
        return not self._has_both_states if holds is None else holds

    def _pause(self) -> None:
        if not self.is_cancelled:
            self._tell_observers()
            self._paused.put(None)
            self._go.get()
        if self.is_cancelled:
            raise Cancelled
        self._tell_observers()

    def _tell_observers(self) -> None:
        for observer in self.observers:
            observer()

    def _release_calls(self) -> None:
        self._calls += [*self._held, *[Call("end", b"")] * self._has_sent_a_part]
        self._held, self._has_sent_a_part = [], False


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A class that came by value must not go back so, as that would overwrite the user's own."""

    def __init__(self, file: io.BytesIO, known: dict[int, int]) -> None:
        super().__init__(file)
        self._known = known

    def persistent_id(self, value: Any) -> int | None:
        return self._known.get(id(value))


class Unpickler(pickle.Unpickler):
    """Reads a pickle that names some objects by their places in `known`."""

    def __init__(self, pickled: bytes, known: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._known = known

    def persistent_load(self, place: Any) -> Any:
        return self._known[place]
