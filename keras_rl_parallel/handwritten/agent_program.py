"""The program of `krp.run_parallel`, in which the agent's own methods do all the learning."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from keras_rl_parallel.actors.messages import Request, Result
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.actors.programs import ActorModel
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.checked import layers_of
from keras_rl_parallel.envs.object_graph import is_env
from keras_rl_parallel.handwritten.code_reach import Reach
from keras_rl_parallel.handwritten.copies import LINK, Copier, Copy
from keras_rl_parallel.handwritten.counted_env import env_layer, train_on_counted_env
from keras_rl_parallel.handwritten.fast_model import FastModel
from keras_rl_parallel.handwritten.loop import Loop
from keras_rl_parallel.handwritten.parts import Place, attributes
from keras_rl_parallel.handwritten.program import LoopProgram
from keras_rl_parallel.handwritten.run import AgentRun
from keras_rl_parallel.handwritten.stand_ins import Usage
from keras_rl_parallel.handwritten.stored_agent import get_variables, set_variables
from keras_rl_parallel.training.options import Budget, FitOptions
from keras_rl_parallel.training.trainer import Trainer

_DRAWS = {"sample", "choice", "choices", "randint", "integers", "randrange"}
_SHORT_DEQUE = 32  # One of no more items holds the last steps, as for returns of n steps.
# In one request. A loop decides by what it sees of the real agent, such as its memory's length.
_MOST_STEPS_UNSEEN = 4


class AgentProgram(LoopProgram):
    def __init__(
        self,
        run: AgentRun,
        train: Callable[[Any, Any], object],
        agent: Any,
        methods: Sequence[Place],
        reach: Reach,
        classes: Sequence[type],
        whole_episodes: bool | str,
    ) -> None:
        """`reach` is that of the learner methods."""
        assert run.env is not None
        self._run, self._envs = run, _envs_to_replace(agent, run.env.source.target)
        loop = Loop(agent, functools.partial(train_on_counted_env, train), methods, reach.names)
        super().__init__(loop, envs=self._envs, classes=classes)
        self._is_automatic = whole_episodes == "auto"
        self.holds_episodes = whole_episodes is True or (
            self._is_automatic and not _has_replay(agent, reach)
        )
        self._model: ActorModel | None = None  # Until it is outdated.

    def start_actors(self, pool: ActorPool, options: FitOptions, budget: Budget) -> FitOptions:
        self._chooses_steps = options.send_every == "auto"
        return super().start_actors(pool, options, budget)

    def completed(self, request: Request) -> Request:
        assert self._run.state.latest is not None
        weights, places = self._run.state.latest.weights, self._run.learner.places
        self._model = self._model or self._run.acting.actor_model(weights, places)
        is_brief = self._chooses_steps and not self.holds_episodes
        steps = min(request.steps, _MOST_STEPS_UNSEEN) if is_brief else request.steps
        return dataclasses.replace(super().completed(request), model=self._model, steps=steps)

    def on_result(self, result: Result, trainer: Trainer) -> None:
        usages, updates = len(self._run.acting.layers), self._run.history.updates
        with trainer.metrics.timing("update"):
            super().on_result(result, trainer)
        has_learned = any(call.name in ("method", "translate") for call in result.calls)
        with trainer.metrics.timing("transport"):
            if (has_learned and self._run.take_updates()) or usages < len(self._run.acting.layers):
                self._model = None
        trainer.metrics.count_updates(self._run.history.updates - updates)
        if self._is_automatic and self._real.has_emptied and not self.holds_episodes:
            self.holds_episodes = True
            trainer.say(
                "  note: your methods empty a list, so each episode's calls now come together"
            )

    def scalars(self) -> dict[str, float]:
        models = {name: FastModel.of(it) for name, it in self._run.learner.parts.items()}
        losses = {name: it.loss for name, it in models.items() if it and isinstance(it.loss, float)}
        named = {
            f"learner/{name}_loss" if len(losses) > 1 else "learner/loss": it
            for name, it in losses.items()
        }
        return super().scalars() | named

    def get_state(self, arrays: dict[str, Array]) -> dict[str, Any]:
        variables = get_variables(self._agent, arrays)
        return super().get_state(arrays) | {
            "variables": variables,
            "order": self._run.learner.names,
        }

    def set_state(self, state: dict[str, Any], arrays: dict[str, Array]) -> None:
        set_variables(self._agent, state["variables"], arrays)
        super().set_state(state, arrays)
        self._run.learner.names = state["order"]

    def _episode_shares(self, actors: int, budget: Budget) -> list[int | None]:
        """Each plays until the run's budget is spent."""
        return [sys.maxsize] * actors

    def _copy(self, pool: ActorPool) -> Copy:
        copier = Copier(self._agent, is_local=pool.is_local)
        copier.envs = self._envs
        copier.reductions |= {id(it): (env_layer, (LINK, n)) for n, it in enumerate(self._envs)}
        copy = copier.copy(self._loop, copier.share_with_learner(self._loop.watched))
        self._known = copier.known
        return copy

    def _on_translate(self, usage: Usage, examples: list[Array]) -> None:
        if notice := self._run.acting.add(usage, self._known[usage.model], examples):
            self._trainer.say(f"  note: {notice}", is_users=False)

    def _on_save(self, model: Any, method: str, arguments: Any, keywords: Any) -> None:
        getattr(model, method)(*arguments, **keywords)


def _has_replay(agent: Any, reach: Reach) -> bool:
    """Whether the learner methods draw at random, and keep no window of the latest steps."""
    used = (value for place, value in attributes(agent) if place[-1] in reach.names)
    lengths = [each.maxlen for each in used if isinstance(each, collections.deque) and each.maxlen]
    return bool(reach.names & _DRAWS) and min(lengths, default=_SHORT_DEQUE + 1) > _SHORT_DEQUE


def _envs_to_replace(agent: Any, given: Any) -> list[Any]:
    """The layers of the env that was given, or else of the one that the agent holds."""
    envs = {place: it for place, it in attributes(agent) if is_env(it) and not callable(it)}
    named = [
        it
        for place, it in envs.items()
        if "env" in place[-1].lower() or hasattr(it, "action_space")
    ]
    first = given if is_env(given) else envs.get(("env",), next(iter(named), None))
    return [] if first is None else layers_of(first)
