"""The calling process's side of a run whose actors follow a loop of the user's own."""

from __future__ import annotations

import abc
import dataclasses
import functools
import pickle
import types
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import numpy as np

from keras_rl_parallel.actors.messages import Fault, Request, Result
from keras_rl_parallel.actors.policies import ActionNoise, Policy
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.algorithms.base import Algorithm
from keras_rl_parallel.algorithms.schedules import RunProgress
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.settings import given_or, refuse_unknown
from keras_rl_parallel.envs.checked import FLOAT32_MAX
from keras_rl_parallel.handwritten.code_reach import may_return_a_value
from keras_rl_parallel.handwritten.copies import Copy
from keras_rl_parallel.handwritten.delivery import Turns
from keras_rl_parallel.handwritten.link import Unpickler, Update
from keras_rl_parallel.handwritten.loop import Loop
from keras_rl_parallel.handwritten.parts import Place, name_of, part_at
from keras_rl_parallel.handwritten.sharing import RealAttributes
from keras_rl_parallel.handwritten.stand_ins import Absent, Output
from keras_rl_parallel.handwritten.stored_agent import StoredAttributes
from keras_rl_parallel.handwritten.worker import LoopWorker
from keras_rl_parallel.replay.update_schedule import RequestedUpdates, UpdateSchedule
from keras_rl_parallel.training.actor_program import ActorProgram
from keras_rl_parallel.training.options import Budget, FitOptions
from keras_rl_parallel.training.plan import cores_of, first_actors
from keras_rl_parallel.training.state import RunState
from keras_rl_parallel.training.trainer import Trainer
from keras_rl_parallel.training.verdict import Verdict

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
    options_in(arguments)
    return arguments


def options_in(arguments: dict[str, Any]) -> FitOptions:
    return FitOptions(**{name: arguments[name] for name in FitOptions.names() if name in arguments})


class LoopAlgorithm(Algorithm[Any]):
    """Leaves it to the user's loop how to explore, how to discount and when to update."""

    sample_efficient: ClassVar = {}

    def training_policy(self, progress: RunProgress) -> Policy:
        return _Unknown()

    def random_steps(self, progress: RunProgress) -> float:
        return 0

    def discount(self, progress: RunProgress) -> None:
        return None

    def new_schedule(self, steps: int | None, episodes: int | None) -> UpdateSchedule:
        return RequestedUpdates(updates_per_step=1, warmup_steps=0)


class _Unknown(ActionNoise):
    def scalars(self) -> dict[str, float]:
        return {}


class LoopProgram(ActorProgram, abc.ABC):
    """Starts the actors, and answers each of their calls with the method `_on_` and its name."""

    failure = "The training loop keeps failing"
    remedies: ClassVar = {
        "update": "Learn less often, or with a smaller batch or model; more actors will not help.",
        "sampling": "Use a smaller batch.",
    }

    def __init__(
        self,
        loop: Loop,
        *,
        envs: Sequence[Any] = (),
        classes: Collection[type] = (),
        always_stored: Collection[str] = (),
    ) -> None:
        """`classes` are the user's that the attributes to be stored may hold."""
        returning = [p for p in loop.learner_methods if may_return_a_value(part_at(loop.agent, p))]
        self.holds_episodes: bool | None = False
        self._turns = Turns()
        self._loop, self._agent = dataclasses.replace(loop, returning=returning), loop.agent
        self._real = RealAttributes(loop.agent, [*envs], loop.watched, loop.ignored)
        self._stored = StoredAttributes(loop.agent, self._real, loop.watched, classes)
        self._stored.always |= {(name,) for name in always_stored}
        self._results: dict[Place, Any] = {}
        self._known: list[Any] = []
        self._actor = 0  # Whose calls are being answered.

    def code(self) -> list[object]:
        return [type(self._agent), self._loop.function]

    def start_actors(self, pool: ActorPool, options: FitOptions, budget: Budget) -> FitOptions:
        """All at once."""
        actors = max(1, given_or(options.actors, cores_of(pool.launcher)))
        pool.episode_shares = self._episode_shares(actors, budget)
        worker = functools.partial(LoopWorker, self._copy(pool), pool.is_local)
        pool.setup = dataclasses.replace(pool.setup, worker=worker)
        options = dataclasses.replace(options, actors=len(pool.episode_shares))
        if options.is_sync:
            first_actors(options, pool.launcher)  # It refuses more than a cluster has room for.
        pool.resize(len(pool.episode_shares), 1, 0)
        return options

    def completed(self, request: Request) -> Request:
        self._real.look()
        update = Update(self._real.changes, self._results, self.holds_episodes)
        return dataclasses.replace(request, update=pickle.dumps(update))

    def on_result(self, result: Result, trainer: Trainer) -> None:
        self._trainer, self._actor = trainer, result.actor
        for call in self._turns.due(result.actor, result.calls):
            arguments = Unpickler(call.pickled_arguments, self._known).load()
            getattr(self, f"_on_{call.name}")(*arguments)
        self._real.settle(trainer.budget.history.steps)

    def episodes_lost(self, fault: Fault) -> int:
        """A loop plays a broken episode again."""
        self._turns.give_up(fault.actor)
        return 0

    def verdict(self, state: RunState) -> Verdict:
        """None, as only the user's loop can play its env."""
        return Verdict("")

    def scalars(self) -> dict[str, float]:
        values = self._real.latest_values()
        found = {f"agent/{name_of(p)}": it for p, it in values.items() if p[-1][0] != "_"}
        found |= {f"learner/{name_of(place)}": it for place, it in self._results.items()}
        rates = (it for place, it in values.items() if place[-1].startswith(("eps", "explor")))
        found["policy/epsilon"] = next((it for it in rates if isinstance(it, float)), None)
        return {name: float(it) for name, it in found.items() if _is_plottable(it)}

    def get_state(self, arrays: dict[str, Array]) -> dict[str, Any]:
        return {"attributes": self._stored.get(arrays)}

    def set_state(self, state: dict[str, Any], arrays: dict[str, Array]) -> None:
        self._stored.set(state["attributes"], arrays)

    @abc.abstractmethod
    def _episode_shares(self, actors: int, budget: Budget) -> list[int | None]:
        """One for each actor that is to start."""

    @abc.abstractmethod
    def _copy(self, pool: ActorPool) -> Copy:
        """The loop as an actor gets it. It also sets `_known`."""

    def _on_method(
        self, place: Place, arguments: Any, keywords: Any, own_values: dict[Place, Any]
    ) -> None:
        with self._real.as_in_actor(own_values):
            result = part_at(self._agent, place)(*arguments, **keywords)
        if place in self._loop.returning:
            self._results[place] = _portable(result)

    def _on_moves(self, moves: list[Any]) -> None:
        self._real.take_moves(moves, self._trainer.budget.history.steps)

    _on_counts = _on_moves

    def _on_set(self, owner: Any, name: str, value: Any) -> None:
        setattr(owner, name, value)

    def _on_print(self, text: str) -> None:
        self._trainer.say(text)

    def _on_refuse(self, text: str) -> None:
        raise EnvError(text)


def _portable(result: Any) -> Any:
    """What a method has returned, in a form that needs none of the user's classes or Keras's."""
    if type(result) in (list, tuple):
        return type(result)(map(_portable, result))
    if isinstance(result, dict):
        return {key: _portable(value) for key, value in result.items()}
    if isinstance(result, bool | int | float | str | np.generic | np.ndarray | None):
        return result
    if hasattr(result, "numpy"):
        return np.asarray(result).view(Output)
    if isinstance(getattr(result, "history", None), dict):
        return types.SimpleNamespace(history=_portable(result.history))
    return Absent(f"the {type(result).__name__} that a learner method returned", "Return numbers.")


def _is_plottable(value: Any) -> bool:
    is_number = isinstance(value, int | float | np.number | Output) and np.ndim(value) == 0
    return is_number and not isinstance(value, bool) and abs(value) < FLOAT32_MAX
