"""Runs a drop-in class's own loop in actors, through the same `fit` as any agent."""

from __future__ import annotations

import abc
import collections
import dataclasses
import functools
import pickle
import time
import warnings
from collections.abc import Callable
from typing import Any

from keras_rl_parallel.actors.messages import Fault, Result
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.agents.agent import agent_for
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.settings import given_or, refuse_unknown
from keras_rl_parallel.compat._common.algorithms import DropInAlgorithm
from keras_rl_parallel.compat._common.models import DropInModels
from keras_rl_parallel.compat._common.script import ScriptWorker
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.replay.buffers import ReplayBuffer
from keras_rl_parallel.training.actor_program import ActorProgram
from keras_rl_parallel.training.options import Budget, FitOptions
from keras_rl_parallel.training.plan import cores_of, first_actors
from keras_rl_parallel.training.results import History
from keras_rl_parallel.training.run import Run
from keras_rl_parallel.training.state import RunState, SavedSoFar
from keras_rl_parallel.training.trainer import Trainer
from keras_rl_parallel.training.verdict import Verdict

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


class ScriptProgram(ActorProgram, abc.ABC):
    """The calling process's side of a run whose actors follow a script: the user's own loop."""

    failure = "The training loop keeps failing"

    def __init__(self, models: DropInModels, run: Run) -> None:
        self._drop_in_models = models
        self._run = run
        self._asked: dict[object, Callable[[], None]] = {}
        self._due: collections.deque[tuple[object, Callable[[], None], Array]] = collections.deque()
        self._saved_at = 0.0

    @abc.abstractmethod
    def script(self) -> bytes:
        """A pickled function that takes a `ActorLink`."""

    @abc.abstractmethod
    def _answer(self, name: str, *arguments: Any) -> None:
        """Do what a script has asked for by `ActorLink.call`."""

    def fit(
        self, name: str, arguments: dict[str, Any], replay: ReplayBuffer, **parts: Any
    ) -> History:
        """Train on the env of this name. `parts` are further fields of the `DropInAlgorithm`."""
        run, algorithm = self._run, self._run.algorithm
        assert isinstance(algorithm, DropInAlgorithm)
        if run.buffer is None or run.buffer.storage is not replay.storage:
            # The rows that were saved are of another replay.
            run.state.saved, run.schedule = SavedSoFar(0, run.state.saved.newest_seen), None
        run.models.algorithm = dataclasses.replace(algorithm, replay=replay, **parts)
        run.env = InspectedEnv(EnvSource(None, name), algorithm.spaces, None)
        run.buffer, run.actor_program = replay, self
        try:
            with self._drop_in_models.training_in_actors():
                history = agent_for(run).fit(**arguments)
        finally:
            run.actor_program = ActorProgram()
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

    def start_actors(self, pool: ActorPool, options: FitOptions, budget: Budget) -> FitOptions:
        """All at once, each with its share of the episodes."""
        actors = max(1, given_or(options.actors, cores_of(pool.launcher)))
        if budget.episodes is not None:
            episodes = max(0, int(budget.episodes_left))
            actors = max(1, min(actors, episodes))
            pool.episode_shares = [len(range(actor, episodes, actors)) for actor in range(actors)]
        worker = functools.partial(ScriptWorker, self.script())
        pool.setup = dataclasses.replace(pool.setup, worker=worker)
        options = dataclasses.replace(options, actors=actors)
        if options.is_sync:
            first_actors(options, pool.launcher)  # It refuses more than a cluster has room for.
        pool.resize(actors, 1, 0)
        return options

    def is_over(self, budget: Budget) -> bool:
        """A script goes on after its last episode, for example to save."""
        return budget.steps_left <= 0

    def episodes_lost(self, fault: Fault) -> int:
        """A script plays a broken episode again."""
        return 0

    def verdict(self, state: RunState) -> Verdict:
        """None, as only the user's loop can play its env."""
        return Verdict("")

    def on_result(self, result: Result, trainer: Trainer) -> None:
        self._drop_in_models.trainer = trainer
        trainer.budget.make_room_for(len(result.episodes))
        for name, pickled in result.calls:
            self._answer(name, *(pickle.loads(pickled) if pickled else ()))
        if self._due and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._write_saves()

    def _save_in_turn(self, key: object, save: Callable[[], None]) -> None:
        """With the weights that follow the updates asked for so far. A later one replaces it."""
        learner, trainer = self._run.learner, self._drop_in_models.trainer
        assert learner is not None and trainer is not None
        self._asked[key] = save

        def keep_weights() -> None:
            self._due.append((key, save, learner.weights()[: learner.trained_size]))

        trainer.after_due_updates(keep_weights)

    def _write_saves(self) -> None:
        due = [self._due.popleft() for _ in range(len(self._due))]
        for key, save, weights in {entry[0]: entry for entry in due}.values():
            if self._asked.get(key) is save:
                del self._asked[key]
            self._run.show_latest()
            with self._run.models.live.holding(weights):
                save()
        self._saved_at = time.monotonic()
