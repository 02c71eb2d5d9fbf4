"""A run: all that lasts from one call of `fit` to the next."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from keras_rl_parallel.actors.policies import Policy
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.actors.programs import Program
from keras_rl_parallel.algorithms.base import Algorithm
from keras_rl_parallel.algorithms.config import AgentConfig, CommonConfig, to_json
from keras_rl_parallel.algorithms.contract import check_policy, check_update
from keras_rl_parallel.algorithms.schedules import EpisodeVariation, RunProgress
from keras_rl_parallel.common import internals
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.common.settings import NOT_NEGATIVE
from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.io.best_models import RankedModel
from keras_rl_parallel.learner.choice import LearnerChoice, Workload
from keras_rl_parallel.learner.devices import HOST, Placement
from keras_rl_parallel.learner.keras_learner import KerasLearner, Task
from keras_rl_parallel.learner.optimizers import LearningRates, new_optimizer, rate_of
from keras_rl_parallel.learner.parameters import NetworkParameters
from keras_rl_parallel.networks.freshness import trained_layers
from keras_rl_parallel.networks.portability import loading_advice
from keras_rl_parallel.networks.weights import Snapshot
from keras_rl_parallel.replay.buffers import ReplayBuffer
from keras_rl_parallel.replay.demonstrations import Demonstrations
from keras_rl_parallel.replay.scaling import Scaling
from keras_rl_parallel.replay.update_schedule import UpdateSchedule
from keras_rl_parallel.training.actor_program import ActorProgram
from keras_rl_parallel.training.models import Models
from keras_rl_parallel.training.results import History
from keras_rl_parallel.training.state import RunState

# For weights that the user loads, whose statistics a first chunk should not replace.
_STEPS_BEHIND_GIVEN_STATISTICS = 10_000
_LEAST_LEARNING_RATE = 1e-30
_EPSILON_AFTER_IMITATION = 0.05


class LiveEnvs(NamedTuple):
    """The copies of the env, while a run trains."""

    pool: ActorPool
    on_change: Callable[[], None]  # Of the task, so that the best models are scored again.


class Run:
    """An algorithm with its models, its learner, its replay and its progress.

    An `Agent` is a facade over one. A `Trainer` advances it, for one call of `fit`. Nothing here
    loads TensorFlow until a model is needed.

    Attributes:
        env: None for an agent that was loaded without one.
        live_envs: None between calls of `fit`.
        actor_program: What the actors run.
        buffer, schedule: None until the first call of `fit`.
    """

    def __init__(
        self,
        algorithm: Algorithm[Any],
        env: InspectedEnv | None,
        given: Mapping[str, Any],
        placement: Placement,
    ) -> None:
        """`given` has the networks and the settings that the user has passed, by name."""
        self.env = env and env.with_own_edits()
        self.live_envs: LiveEnvs | None = None
        self.state = RunState(algorithm.seed)
        self.actor_program = ActorProgram()
        self.learner: KerasLearner | None = None
        self.buffer: ReplayBuffer | None = None
        self.schedule: UpdateSchedule | None = None
        self.demonstrations = Demonstrations()
        self.given_settings = given.keys() - algorithm.roles
        config = algorithm.config
        if env:
            algorithm = dataclasses.replace(algorithm, vector_size=env.vector_size or 1)
            algorithm.buffer_size()
        self.placement = placement
        self._choice: LearnerChoice | None = None
        self._workload: Workload | None = None  # One that the learner has yet to be chosen for.
        self.models = Models(algorithm, given, placement.home)
        self._fit_batch_to_replicas()
        compiled = (getattr(given.get(role), "optimizer", None) for role in algorithm.roles)
        self.learning_rates = LearningRates(self.learning_rate, [config.optimizer, *compiled])
        self._learners_rate = self.learning_rate

    @property
    def algorithm(self) -> Algorithm[Any]:
        return self.models.algorithm

    @property
    def config(self) -> Any:
        return self.algorithm.config

    @property
    def history(self) -> History:
        return self.state.history

    @property
    def settings(self) -> dict[str, Any]:
        """As JSON."""
        return to_json(self.config)

    @property
    def program(self) -> Program:
        """The policy's forward pass, for actors."""
        return self.models.live.program

    @property
    def notices(self) -> list[str]:
        """What the user should know of how it trains and acts. Some may be empty."""
        assert self.learner is not None
        of_learner = *self.choice.notices, *self.learner.notices
        return [*of_learner, self.program.notice, *self.models.units.notices]

    @property
    def loading_advice(self) -> str:
        return loading_advice(self.models.by_role)

    @property
    def optimizer(self) -> Any:
        """One on which a Keras callback may set the learning rate."""
        return self.learning_rates.stand_in

    def require_env(self, method: str) -> InspectedEnv:
        if self.env is None:
            raise ValueError(f"`{method}` needs an env. Load with `krp.load(path, env=...)`.")
        return self.env

    # Acting

    def progress(self, step: int) -> RunProgress:
        is_warming_up = self.schedule is not None and step < self.schedule.warmup_steps
        return RunProgress(step, self.state.schedule_steps, self.state.variation, is_warming_up)

    def training_policy(self, step: int) -> Policy:
        return self.algorithm.training_policy(self.progress(step))

    def policy(self, *, greedy: bool) -> Policy:
        """How to act now. It also brings the models up to date."""
        self.show_latest()
        policy = self.algorithm.policy(self.progress(self.history.steps))
        return policy.greedy() if greedy else policy

    @property
    def may_act_at_random(self) -> bool:
        return self.algorithm.may_act_at_random(self.progress(0))

    # Settings

    def reconfigure(self, config: CommonConfig) -> None:
        """Take other settings, and drop what was built from the old. It must not have trained."""
        if config != self.config:
            self.models.reconfigure(config)
            self.learner = self.buffer = self.schedule = self.state.latest = None
            self._fit_batch_to_replicas()

    def keep_settings(self, stored: Mapping[str, Any]) -> None:
        """Take on a stored run's settings, whatever the defaults are now. Given ones win."""
        given = {name: getattr(self.config, name) for name in self.given_settings}
        kept = self.algorithm.settings_to_keep(stored, given).items()
        # A Keras object is the caller's to pass again.
        plain = {name: value for name, value in kept if not isinstance(value, dict)}
        self.reconfigure(dataclasses.replace(self.config, **plain))

    @property
    def learning_rate(self) -> Any:
        optimizer = self.config.optimizer
        return self.config.learning_rate if isinstance(optimizer, str) else rate_of(optimizer)

    def set_learning_rate(self, rate: Any) -> None:
        if not isinstance(self.learning_rate, float):
            raise ValueError(
                "This agent's learning rate follows a schedule, so it cannot be set. Leave out "
                "either the schedule or the code that sets it."
            )
        rate = max(NOT_NEGATIVE.check("learning_rate", rate), _LEAST_LEARNING_RATE)
        optimizer = self.config.optimizer
        # A copy, as other agents may have been given the same optimizer.
        optimizer = optimizer if isinstance(optimizer, str) else new_optimizer(optimizer, rate)
        self._change(learning_rate=rate, optimizer=optimizer)
        self.learning_rates.watch(optimizer)
        self.learning_rates.show(rate)

    def learning_rate_change(self) -> Callable[[], None] | None:
        """What makes the learner take on a rate that the user has just set, if there is one."""
        if self.models.has_policy:
            self.learning_rates.watch(getattr(self.models.live.model, "optimizer", None))
        if (rate := self.learning_rates.take_change()) is not None:
            self.set_learning_rate(rate)
        if self.learner is None or self.learning_rate == self._learners_rate:
            return None
        self._learners_rate = self.learning_rate
        return functools.partial(self.learner.set_learning_rate, self._learners_rate)

    # Training

    def open_replay(self, steps: int | None = None, episodes: int | None = None) -> ReplayBuffer:
        """Make the replay and the schedule for a first budget, unless they hold steps already."""
        if (
            self.buffer is None
            or self.schedule is None
            or not (self.schedule.steps or self.demonstrations)
        ):
            self.buffer = self.algorithm.new_buffer(self.models.new_scaling())
            self.schedule = self.algorithm.new_schedule(steps, episodes)
            if self.state.latest:
                self._adopt_statistics(self.state.latest.weights, self.history.steps)
        return self.buffer

    def learn_by_imitation(self) -> None:
        """Have the update take demonstrations. A learner is made anew for that, with its state."""
        if self.algorithm.imitates:
            return
        state = self.prepare_learner().get_state() if self.learner else None
        self.models.algorithm, self.learner = (
            dataclasses.replace(self.algorithm, imitates=True),
            None,
        )
        if state:
            self.prepare_learner().set_state(state, self.history.updates)

    def start_from_demonstrations(self) -> None:
        """They take the place of the warm-up and of most random actions, unless those are given."""
        assert self.schedule is not None
        self.learn_by_imitation()
        if isinstance(self.config, AgentConfig):
            if self.config.warmup_steps == "auto":
                self.schedule.warmup_steps = min(self.schedule.warmup_steps, self.schedule.steps)
            if "epsilon_start" not in self.given_settings:
                self._change(epsilon_start=min(self.config.epsilon_start, _EPSILON_AFTER_IMITATION))

    def expect(self, steps: float, *, may_use_clock: bool) -> None:
        """Have the learner chosen for a call of `fit` with about so many steps."""
        self._workload = Workload(steps * self.algorithm.updates_per_step, may_use_clock)

    @internals.outside_any_scope()
    def prepare_learner(self) -> KerasLearner:
        """Build the learner, and give it any weights that the user has set since the last call."""
        state, weights = self.state, self.models.shown_weights(self.state.latest)
        is_edited = state.latest is None or (state.latest.weights != weights).any()
        if change_rate := self.learning_rate_change():
            change_rate()
        if is_edited:
            is_trained = state.latest is not None or trained_layers(self.models.live.network)
            state.has_unscored_weights |= bool(is_trained)
            self._adopt_statistics(weights, max(self.history.steps, _STEPS_BEHIND_GIVEN_STATISTICS))
        is_new = self.learner is None
        if self.learner is None or self._workload:
            self.learner = self.choose_learner(self._workload or Workload())
        if is_new or is_edited:
            # Without the targets if the user has set weights, so that the targets copy those.
            self.learner.load_weights(weights[: self.learner.trained_size if is_edited else None])
        state.latest = Snapshot(self.learner.weights(), self.history.updates)
        self.show_latest()  # Now, or it would later overwrite what the user sets meanwhile.
        return self.learner

    @internals.outside_any_scope()
    def choose_learner(self, workload: Workload) -> KerasLearner:
        self._workload = None
        if self.learner is None:
            self._learners_rate = self.learning_rate
            self.learning_rates.show(self._learners_rate)
            self._choice = self.new_choice()
        return self.choice.choose(workload, self.history.updates)

    @property
    def choice(self) -> LearnerChoice:
        """Where the learner comes from, once there is one."""
        assert self._choice is not None
        return self._choice

    def new_choice(self) -> LearnerChoice:
        """For a new update, from the models' present weights."""
        live, networks, config = self.models.live, self.models.units.networks, self.config
        check_policy(self.algorithm, self.algorithm.policy(self.progress(0)), live.model)
        with tf.device(home := self.placement.home or HOST):
            check_update(update := self.algorithm.new_update(networks), networks)
            normalizer = NetworkParameters(live.normalizer) if live.normalizer else None
        spaces = self.algorithm.spaces
        task = Task(update, spaces, config.batch_size, normalizer, live.standardization, home)
        return LearnerChoice(task, self.placement, config.learner, config.mixed_precision)

    # Weights and files

    def show_latest(self) -> None:
        self.models.show(self.state.latest)

    def go_back_to(self, candidate: RankedModel) -> None:
        """Take on earlier weights of this run, with their critics, targets and statistics."""
        weights = candidate.snapshot.weights
        if self.learner:
            self.learner.load_weights(weights)
        self._adopt_statistics(weights, candidate.step)
        self.state.latest = Snapshot(weights, self.history.updates)
        self.show_latest()

    def save_model(
        self, candidate: RankedModel, path: Path, rank: dict[str, Any] | None = None
    ) -> None:
        metadata = {
            "algorithm": self.algorithm.name,
            "spaces": dataclasses.asdict(self.algorithm.spaces),
            "settings": self.settings,
            "needs_mask": self.state.uses_masks,
            "steps": candidate.step,
            "updates": candidate.snapshot.updates,
            "variety": dataclasses.asdict(self.state.variation),
            "horizon": self.state.stored_schedule_steps,
        }
        weights = candidate.snapshot.weights[: self.learner and self.learner.trained_size]
        self.models.save(weights, metadata | ({"rank": rank} if rank else {}), path)

    def continue_from_model(
        self, weights: Snapshot, metadata: Mapping[str, Any], batch_size: int | None = None
    ) -> None:
        """Take a saved model's place in its run. A stored batch size is rounded to the replicas."""
        state = self.state
        self.history.steps, self.history.updates = metadata["steps"], weights.updates
        state.latest, state.schedule_steps = weights, metadata.get("horizon")
        state.variation = EpisodeVariation.from_stored(metadata.get("variety"))
        state.uses_masks = metadata.get("needs_mask", False)
        self.show_latest()
        if batch_size:
            self._change(batch_size=batch_size)
            self._fit_batch_to_replicas()

    def _change(self, **settings: Any) -> None:
        self.models.reconfigure(dataclasses.replace(self.config, **settings))

    def _fit_batch_to_replicas(self) -> None:
        """Make a batch split evenly over the devices that the user has named."""
        size, replicas = self.config.batch_size, self.placement.replicas
        length = self.algorithm.sequence_length
        even = size + -size % (replicas * length)
        if even != size and "batch_size" in self.given_settings:
            sequences = f", in sequences of {length} steps" * (length > 1)
            raise ValueError(
                f"Expected `batch_size` to split evenly over {replicas} replicas{sequences}. "
                f"Received: batch_size={size}. Try {even}."
            )
        self._change(batch_size=even)

    def _adopt_statistics(self, weights: Array, steps: int) -> None:
        """Make the running statistics go on from those that these weights were trained with."""
        scaling = self.buffer.scaling if self.buffer else Scaling()
        if scaling.observations:
            scaling.observations.adopt(weights[: scaling.observations.size], steps)
        if scaling.values:
            scaling.values.forget_targets()
