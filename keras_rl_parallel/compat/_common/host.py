"""Runs a drop-in class's own loop in actors, through the same `fit` as any agent."""

from __future__ import annotations

import abc
import collections
import pickle
import time
import warnings
from collections.abc import Callable
from typing import Any

from keras_rl_parallel.actors.messages import Report
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.settings import refuse_unknown
from keras_rl_parallel.compat._common.engines import Hosted
from keras_rl_parallel.compat._common.trainer import Trainer
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.replay.buffers import UniformReplay
from keras_rl_parallel.replay.limiter import RequestLimiter
from keras_rl_parallel.training.options import FitOptions
from keras_rl_parallel.training.results import History
from keras_rl_parallel.training.script import Agenda
from keras_rl_parallel.training.state import SavedSoFar

# Actors may ask for a save many times a second, and each takes tens of milliseconds.
_SECONDS_BETWEEN_SAVES = 1.0
_NO_EVALUATION = "only your loop knows how to play, so the best models go by average return"
_REFUSED = {
    "envs_per_actor": ((1, "auto"), "each actor runs your loop on one env"),
    "eval_every": ((None, "auto"), _NO_EVALUATION),
    "eval_episodes": (("auto",), _NO_EVALUATION),
    "eval_env": ((None,), _NO_EVALUATION),
}


def checked_fit_arguments(given: dict[str, Any], owner: str) -> dict[str, Any]:
    refuse_unknown(given, [*FitOptions.names(), "eval_env", "callbacks"], owner, {})
    for name, (allowed, reason) in _REFUSED.items():
        if name in given and given[name] not in allowed:
            raise ValueError(f"Leave `{name}` out of {owner}: {reason}.")
    arguments: dict[str, Any] = given | {"envs_per_actor": 1, "eval_every": None}
    FitOptions(**{name: arguments[name] for name in FitOptions.names() if name in arguments})
    return arguments


class Host(abc.ABC):
    """The calling process's side of one run."""

    def __init__(self, trainer: Trainer, engine: Hosted) -> None:
        self._trainer = trainer
        self._engine = engine
        self._asked: dict[object, Callable[[], None]] = {}
        self._due: collections.deque[tuple[object, Callable[[], None], Array]] = collections.deque()
        self._saved_at = 0.0

    @abc.abstractmethod
    def script(self) -> bytes: ...

    @abc.abstractmethod
    def users_code(self) -> object: ...

    @abc.abstractmethod
    def get_state(self) -> Any: ...

    @abc.abstractmethod
    def set_state(self, state: Any) -> None: ...

    @abc.abstractmethod
    def _answer(self, name: str, *arguments: Any) -> None: ...

    def run(self, replay: UniformReplay, name: str, arguments: dict[str, Any]) -> History:
        engine = self._engine
        if engine._experience is None or engine._experience[0].storage is not replay.storage:
            saved = engine._state.saved  # Its rows are of another replay.
            engine._state.saved = SavedSoFar(0, saved.newest_seen)
            engine._experience = replay, RequestLimiter(updates_per_step=1, warmup_steps=0)
        engine._experience = replay, engine._experience[1]
        engine._env = InspectedEnv(EnvSource(None, name), engine._spaces, None)
        engine.host = self
        try:
            with self._trainer.lent_to_a_run():
                history = engine.fit(**arguments)
        finally:
            engine.host = None
            self._write_saves()
            for save in self._asked.values():  # The run ended before their turn.
                save()
        if not history.updates:
            warnings.warn(
                f"Nothing was learned yet: {history.steps:,} steps made no update. Train for "
                "longer, or shorten the warm-up.",
                stacklevel=1,
            )
        return history

    def take(self, report: Report, agenda: Agenda) -> None:
        self._trainer.agenda = agenda
        for name, pickled in report.calls:
            self._answer(name, *(pickle.loads(pickled) if pickled else ()))
        if self._due and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._write_saves()

    def _save_in_turn(self, key: object, save: Callable[[], None]) -> None:
        """With the weights that follow the updates asked for so far. A later one replaces it."""
        learner, agenda = self._engine._learner, self._trainer.agenda
        assert learner is not None and agenda is not None
        self._asked[key] = save

        def keep_weights() -> None:
            self._due.append((key, save, learner.weights()[: learner.trained_size]))

        agenda.then(keep_weights)

    def _write_saves(self) -> None:
        due = [self._due.popleft() for _ in range(len(self._due))]
        for key, save, weights in {entry[0]: entry for entry in due}.values():
            if self._asked.get(key) is save:
                del self._asked[key]
            self._engine._show_latest()
            with self._engine._live_model.holding(weights):
                save()
        self._saved_at = time.monotonic()
