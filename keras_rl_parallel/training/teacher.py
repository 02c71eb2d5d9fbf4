"""Records the episodes that a controller plays in a run's actors."""

import statistics

from keras_rl_parallel.actors.controller import (
    FAILURE_START,
    Controller,
    ControllerProgram,
    controller_parts,
)
from keras_rl_parallel.actors.messages import Fault, Request, Result
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.settings import given_or
from keras_rl_parallel.common.text import counted, number
from keras_rl_parallel.envs import lookup
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.replay.chunk import Chunk
from keras_rl_parallel.replay.demonstrations import Demonstrations
from keras_rl_parallel.replay.recordings import Recording, episodes_in
from keras_rl_parallel.replay.storage import Storage
from keras_rl_parallel.training.options import FitOptions

_AUTO_EPISODES = 30
_AUTO_SHARE_OF_BUDGET, _MOST_AUTO_STEPS = 0.5, 30_000
_MOST_STEPS_IN_A_REQUEST = 8  # So that few are taken after the last episode.
_TOLERATED_FAULTS, _FAULTS_FOR_AN_EPISODE = 8, 4
_LONGEST_MEAN_EPISODE = 10_000


class Teacher:
    """A controller, and what it has played so far. An interrupted recording is completed later."""

    def __init__(self, controller: str | Controller, spaces: Spaces, options: FitOptions) -> None:
        self._model, self._policy = controller_parts(controller, spaces)
        self.code = [lookup.find(controller) if isinstance(controller, str) else controller]
        self._spaces, self._source = spaces, self._policy.digest
        self._episodes_left = given_or(options.demonstration_episodes, _AUTO_EPISODES)
        self._steps_left: float = _LONGEST_MEAN_EPISODE * self._episodes_left
        if options.demonstration_episodes == "auto":
            share = _AUTO_SHARE_OF_BUDGET * (options.steps or _MOST_AUTO_STEPS)
            self._steps_left = min(share, _MOST_AUTO_STEPS)
        self._chunks: list[Chunk] = []
        self._given: Recording | None = None
        self._returns: list[float] = []
        self.steps = self._faults = 0

    @property
    def program(self) -> ControllerProgram:
        assert isinstance(self._model.program, ControllerProgram)
        return self._model.program

    @property
    def wants_steps(self) -> bool:
        return self._episodes_left > 0 and self._steps_left > 0

    @property
    def summary(self) -> str:
        played = f"{counted(len(self._returns), 'episode')} in {counted(self.steps, 'step')}"
        mean = f", with a mean return of {number(statistics.fmean(self._returns or [0]))}"
        return f"the controller has played {played}{mean * bool(self._returns)}"

    def skip_what_is_in(self, demonstrations: Demonstrations) -> None:
        for rows in (
            each.rows for each in demonstrations.recordings if each.source == self._source
        ):
            self._episodes_left -= max(0, int(episodes_in(rows).is_first.sum()) - 1)
            self._steps_left -= int(rows["has_step"].sum())
        if demonstrations.has(self._source):
            self._episodes_left = 0

    def request(self, steps: int) -> Request:
        return Request(min(steps, _MOST_STEPS_IN_A_REQUEST), self._model, self._policy)

    def add(self, result: Result) -> None:
        if result.chunk:
            self._chunks.append(result.chunk)
            self._returns += [episode.episode_return for episode in result.episodes]
            self._episodes_left -= len(result.episodes)
            self.steps += len(result.chunk)
            self._steps_left -= len(result.chunk)

    def add_fault(self, fault: Fault) -> None:
        """A controller that fails in its first episode is wrong, and not just unlucky."""
        self._faults += 1
        if FAILURE_START in fault.message and not self._returns:
            raise EnvError(fault.message)
        if self._faults > _TOLERATED_FAULTS + _FAULTS_FOR_AN_EPISODE * len(self._returns):
            raise EnvError(f"The controller's episodes keep breaking off. {fault.message}")

    def hand_over(self, demonstrations: Demonstrations) -> None:
        """Give it all that has been played, in place of what it was given earlier."""
        if not (chunks := self._chunks):
            return
        rows = sum(len(chunk) + len(chunk.lengths) for chunk in chunks)
        storage = Storage(self._spaces, rows, n_step=1, gamma=1)
        for chunk in chunks:
            storage.add(chunk)
        others = [each for each in demonstrations.recordings if each is not self._given]
        self._given = Recording.of(storage, self._source)
        self._given.is_partial = self.wants_steps
        demonstrations.recordings = [*others, self._given]
