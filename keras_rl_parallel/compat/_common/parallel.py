"""Runs a drop-in class's loop as `krp.run_parallel` does, but with our replay and our learner."""

from __future__ import annotations

import collections
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_rl_parallel.actors.messages import Result
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.agents.agent import agent_for
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.compat._common.actor_copies import DropInCopier, construct_again
from keras_rl_parallel.compat._common.algorithms import DropInAlgorithm
from keras_rl_parallel.compat._common.old_env import OldApiEnv
from keras_rl_parallel.envs.checked import layers_of
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.handwritten.copies import LINK, Copy, same
from keras_rl_parallel.handwritten.loop import Loop
from keras_rl_parallel.handwritten.program import LoopProgram
from keras_rl_parallel.replay.buffers import ReplayBuffer
from keras_rl_parallel.training.options import Budget
from keras_rl_parallel.training.results import History
from keras_rl_parallel.training.run import Run
from keras_rl_parallel.training.state import SavedSoFar
from keras_rl_parallel.training.trainer import Trainer

# Actors may ask for a save many times a second, and each takes tens of milliseconds.
_SECONDS_BETWEEN_SAVES = 1.0


class Save(NamedTuple):
    name: str
    write: Callable[[], None]
    line: int  # Of the user's code that asks for it.
    actor: int


class DropInProgram(LoopProgram):
    def __init__(self, loop: Loop, run: Run, **options: Any) -> None:
        held = [each for each in vars(loop.agent).values() if isinstance(each, OldApiEnv)]
        super().__init__(loop, envs=[x for env in held for x in layers_of(env.original)], **options)
        self._models, self._run = loop.agent._drop_in_models, run
        self._asked: dict[str, Save] = {}  # The latest of each name, until it is written.
        self._due: collections.deque[tuple[Save, Array]] = collections.deque()
        self._closing: list[Save] = []  # Those of the actors' last episodes.
        self._usual_lines: set[int] = set()
        self._saved_at, self._actors = 0.0, 0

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
        usual, run.buffer, run.actor_program = run.actor_program, replay, self
        try:
            with self._models.training_in_actors():
                history = agent_for(run).fit(**arguments)
        finally:
            run.actor_program = usual
            self._write_last_saves()
        if not history.updates:
            warnings.warn(
                f"Nothing was learned yet: {history.steps:,} steps made no update. Train for "
                "longer, or shorten the warm-up.",
                stacklevel=1,
            )
        return history

    def is_over(self, budget: Budget) -> bool:
        """A loop goes on after its last episode, for example to save."""
        return budget.steps_left <= 0

    def on_result(self, result: Result, trainer: Trainer) -> None:
        self._models.trainer = trainer
        trainer.budget.make_room_for(len(result.episodes))
        super().on_result(result, trainer)
        if self._due and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._write_saves()

    def _episode_shares(self, actors: int, budget: Budget) -> list[int | None]:
        if budget.episodes is None:
            return [None] * actors
        episodes = max(0, int(budget.episodes_left))
        self._actors = actors = max(1, min(actors, episodes))
        return [len(range(actor, episodes, actors)) for actor in range(actors)]

    def _copy(self, pool: ActorPool) -> Copy:
        agent, loop = self._agent, self._loop
        copier = DropInCopier(agent, self._models, self._run.history.steps, is_local=pool.is_local)
        linked: dict[Any, Any] = {("_link",): (same, (LINK,))}
        copy = copier.copy(loop, linked | {("_arguments",): (tuple, ())})
        if copier.uncopied:
            causes = "; ".join(f"`{p[0].lstrip('_')}`: {why}" for p, why in copier.uncopied.items())
            missing = {place[0] for place in copier.uncopied}
            start = functools.partial(construct_again, loop.function, missing)
            linked[("_arguments",)] = same, (agent._arguments,)
            copy = copier.copy(dataclasses.replace(loop, function=start), linked)
            warnings.warn(
                f"Some attributes cannot be copied ({causes}), so each actor calls "
                f"{type(agent).__name__}'s constructor again to make its own.",
                stacklevel=1,
            )
        self._known = copier.known
        return copy

    def _save_in_turn(self, save: Save, *, is_closing: bool) -> None:
        """With the weights that follow the updates asked for so far. A later one replaces it."""
        learner = self._run.learner
        assert learner is not None
        self._asked[save.name] = save
        if is_closing and save.line not in self._usual_lines:
            self._closing.append(save)
        else:
            self._usual_lines.add(save.line)
        self._trainer.after_due_updates(
            lambda: self._due.append((save, learner.weights()[: learner.trained_size]))
        )

    def _write_saves(self) -> None:
        due = [self._due.popleft() for _ in range(len(self._due))]
        for save, weights in {each[0].name: each for each in due}.values():
            if save in self._closing:
                self._due.appendleft((save, weights))
            elif save.name in self._asked:
                if self._asked[save.name] is save:
                    del self._asked[save.name]
                self._run.show_latest()
                with self._run.models.live.holding(weights):
                    save.write()
        self._saved_at = time.monotonic()

    def _write_last_saves(self) -> None:
        """A line that saves in every actor's last episode is meant for the run's last."""
        for line in {save.line for save in self._closing} - self._usual_lines:
            *earlier, last = saves = [save for save in self._closing if save.line == line]
            if len({save.actor for save in saves}) == self._actors:
                for save in earlier:
                    if self._asked.get(save.name) is save and save.actor != last.actor:
                        del self._asked[save.name]
        self._closing = []
        self._write_saves()
        for save in self._asked.values():  # The run ended before their turn.
            save.write()
