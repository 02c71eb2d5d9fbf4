"""What a run's actors do, as the calling process sees it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from keras_rl_parallel.actors.messages import Fault, Request, Result
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.settings import given_or
from keras_rl_parallel.training.options import Budget, FitOptions
from keras_rl_parallel.training.plan import first_actors
from keras_rl_parallel.training.state import RunState
from keras_rl_parallel.training.verdict import Verdict, judge

if TYPE_CHECKING:
    from keras_rl_parallel.training.trainer import Trainer


class ActorProgram:
    """The usual program, in which actors step the env by the policy.

    A subclass can have them run another loop, such as a user's own, through `ActorSetup.worker`.
    """

    failure = "The env keeps failing before it takes a step"
    remedies: ClassVar[Mapping[str, str]] = {}  # By bottleneck, advice in place of the usual.

    def code(self) -> list[object]:
        """The user's objects that actors get beside the env, by which a cluster finds its files."""
        return []

    def start_actors(self, pool: ActorPool, options: FitOptions, budget: Budget) -> FitOptions:
        """Start the first actors. Return the options by which the run goes on."""
        envs = given_or(options.envs_per_actor, 1) if pool.can_copy else 1
        pool.resize(first_actors(options, pool.launcher), envs, 0)
        return options

    def is_over(self, budget: Budget) -> bool:
        return bool(budget.exhausted)

    def completed(self, request: Request) -> Request:
        """A request for steps, with whatever else the actors' program needs."""
        return request

    def on_result(self, result: Result, trainer: Trainer) -> None:
        """Act on an actor's result, whose steps are in the replay but not counted yet."""

    def episodes_lost(self, fault: Fault) -> int:
        """The episodes of a fault that count against the budget."""
        return fault.broken_episodes

    def verdict(self, state: RunState) -> Verdict:
        return judge(state.history, state.baseline, next(iter(state.ranking.candidates), None))

    def scalars(self) -> dict[str, float]:
        """What TensorBoard shows of it."""
        return {}

    def get_state(self, arrays: dict[str, Array]) -> Any:
        """JSON for a checkpoint, to whose arrays it may add."""

    def set_state(self, state: Any, arrays: dict[str, Array]) -> None:
        """Take on what `get_state` gave."""
