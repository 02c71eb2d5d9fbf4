"""The program of `krp.run_parallel`, in which the agent's own methods do all the learning."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

from keras_rl_parallel.actors.messages import Request, Result
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.actors.programs import ActorModel
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.checked import layers_of
from keras_rl_parallel.envs.object_graph import (
    attributes_set_by,
    is_env,
    methods_reached,
    names_reached,
)
from keras_rl_parallel.handwritten.code_reach import Reach
from keras_rl_parallel.handwritten.copies import LINK, Copier, Copy
from keras_rl_parallel.handwritten.counted_env import env_layer
from keras_rl_parallel.handwritten.delivery import may_ignore_order
from keras_rl_parallel.handwritten.fast_model import FastModel
from keras_rl_parallel.handwritten.link import ActorLink
from keras_rl_parallel.handwritten.loop import Loop
from keras_rl_parallel.handwritten.parts import Place, attributes, is_kind, name_of, part_at
from keras_rl_parallel.handwritten.program import LoopProgram
from keras_rl_parallel.handwritten.run import AgentRun
from keras_rl_parallel.handwritten.stand_ins import Usage
from keras_rl_parallel.handwritten.stored_agent import (
    get_variables,
    is_optimizer,
    set_variables,
    trained_parts,
)
from keras_rl_parallel.training.options import Budget, FitOptions
from keras_rl_parallel.training.trainer import Trainer

_DELIVERY = {
    True: "each episode's calls reach the learner together, once it has ended",
    False: "the actors' calls reach the learner as they are made, with their steps interleaved",
}
# In one request. A loop decides by what it sees of the real agent, such as its memory's length.
_MOST_STEPS_UNSEEN = 4
_KERAS_KINDS = ("Layer", "BaseOptimizer", "Variable")


class AgentProgram(LoopProgram):
    def __init__(
        self,
        run: AgentRun,
        function: Callable[[Any, ActorLink], None],
        agent: Any,
        methods: Sequence[Place],
        reach: Reach,
        classes: Sequence[type],
        whole_episodes: bool | str,
    ) -> None:
        """`reach` is that of the learner methods."""
        assert run.env is not None
        self._run, self._envs = run, _envs_to_replace(agent, run.env.source.target)
        _refuse_reading_the_env(agent, self._envs, reach)
        # The items of a dict that they use are theirs too, whatever their keys.
        inner = {
            place[-1] for place, _ in attributes(agent) if _is_in_used_dict(agent, place, reach)
        }
        super().__init__(
            Loop(agent, function, methods, reach.names | inner), envs=self._envs, classes=classes
        )
        is_open = whole_episodes == "auto" and may_ignore_order(agent, reach)
        self.holds_episodes = None if is_open else bool(whole_episodes)
        run.notes += [] if is_open else [_DELIVERY[bool(whole_episodes)]]
        self._model: ActorModel | None = None  # Until it is outdated.
        self._globals = reach.globals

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
        is_retranslated = self._run.acting.follow_settings(self._run.history.steps)
        with trainer.metrics.timing("transport"):
            if self._run.take_updates() or is_retranslated or usages < len(self._run.acting.layers):
                self._model = None
        trainer.metrics.count_updates(self._run.history.updates - updates)

    def scalars(self) -> dict[str, float]:
        models = {name: FastModel.of(it) for name, it in self._run.learner.parts.items()}
        losses = {name: it.loss for name, it in models.items() if it and isinstance(it.loss, float)}
        named = {
            f"learner/{name}_loss" if len(losses) > 1 else "learner/loss": it
            for name, it in losses.items()
        }
        return super().scalars() | named

    def get_state(self, arrays: dict[str, Array]) -> dict[str, Any]:
        variables = get_variables(self._stored_parts(), arrays)
        return super().get_state(arrays) | {
            "variables": variables,
            "order": self._run.learner.names,
        }

    def set_state(self, state: dict[str, Any], arrays: dict[str, Array]) -> None:
        set_variables(self._stored_parts(), state["variables"], arrays)
        super().set_state(state, arrays)
        self._run.learner.names = state["order"]

    def _stored_parts(self) -> dict[str, Any]:
        """The agent's, and the models and optimizers that learner methods use from outside it."""
        own = trained_parts(self._agent)
        outside = {name: it for name, it in self._globals.items() if is_kind(it, *_KERAS_KINDS)}
        held = {*map(id, own.values())}
        others = trained_parts({"global": dict(sorted(outside.items()))}).items()
        parts = own | {name: part for name, part in others if id(part) not in held}
        return dict(sorted(parts.items(), key=lambda pair: is_optimizer(pair[1])))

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

    def _on_delivery(self, holds_episodes: bool) -> None:
        if self.holds_episodes is None:
            self.holds_episodes = holds_episodes
            self._trainer.say(f"  note: {_DELIVERY[holds_episodes]}", is_users=False)

    def _on_translate(self, usage: Usage, examples: list[Array]) -> None:
        if notice := self._run.acting.add(usage, self._known[usage.model], examples):
            self._trainer.say(f"  note: {notice}", is_users=False)

    def _on_save(self, model: Any, method: str, arguments: Any, keywords: Any) -> None:
        getattr(model, method)(*arguments, **keywords)


def _is_in_used_dict(agent: Any, place: Place, reach: Reach) -> bool:
    return isinstance(part_at(agent, place[:-1]), dict) and not reach.names.isdisjoint(place[:-1])


def _refuse_reading_the_env(agent: Any, envs: list[Any], reach: Reach) -> None:
    kinds, moves = [type(env) for env in envs], {"step", "reset"}
    changing = moves.union(*(attributes_set_by(methods_reached(kind, moves)) for kind in kinds))
    places = [place for place, it in attributes(agent, envs) if any(it is env for env in envs)]
    for place in places:
        for member in reach.members_read_from(place[-1]) - {"action_space", "observation_space"}:
            read = {member}.union(*(names_reached(kind, [member]) for kind in kinds))
            if read & changing:
                raise ValueError(
                    f"A learner method uses `{name_of(place)}.{member}`, but only the actors' "
                    "copies of the env are stepped. Read that in the loop, and pass it to the "
                    "method as an argument."
                )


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
