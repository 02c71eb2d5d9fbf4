"""An agent's settings, weights, learner and replay, and what an algorithm adds to them."""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
import math
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from keras_rl_parallel.actors.exploration import Exploration
from keras_rl_parallel.actors.policy import Program
from keras_rl_parallel.agents.adoption import Misfit, is_new, is_users_own
from keras_rl_parallel.agents.config import NETWORK_SETTINGS, AgentConfig, cloned_optimizer, to_json
from keras_rl_parallel.agents.experience import (
    new_experience,
    normalizer_for,
    observation_statistics,
    replay_capacity,
)
from keras_rl_parallel.agents.format_1 import upgraded
from keras_rl_parallel.agents.learning_rates import LearningRates, rate_of
from keras_rl_parallel.agents.live_model import LiveModel
from keras_rl_parallel.agents.network_units import NetworkUnits
from keras_rl_parallel.agents.output_range import refuse_bounded_values, refuse_values_of_one_sign
from keras_rl_parallel.agents.portability import loading_advice
from keras_rl_parallel.agents.saving import read_snapshot, save_agent
from keras_rl_parallel.agents.schedules import gamma_at
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.forks import refuse_forked_tensorflow
from keras_rl_parallel.common.settings import NOT_NEGATIVE, refuse_unknown, whole
from keras_rl_parallel.envs.actions import ActionSpec, BoxActions
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.devices import is_in_scope, outside_any_scope, resolve_strategy
from keras_rl_parallel.learner.freshness import trained_layers
from keras_rl_parallel.learner.loop import Learner, Update
from keras_rl_parallel.learner.network import Network
from keras_rl_parallel.learner.runtime import check_backend, keras, tf, want_every_core
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.replay.buffers import UniformReplay
from keras_rl_parallel.replay.limiter import Limiter
from keras_rl_parallel.replay.scaling import Scaling
from keras_rl_parallel.replay.standardization import Standardization
from keras_rl_parallel.replay.value_scale import ValueScale
from keras_rl_parallel.storage.ranking import Candidate
from keras_rl_parallel.storage.run_folder import RunFolder
from keras_rl_parallel.training import checkpoint
from keras_rl_parallel.training.budget import Budget
from keras_rl_parallel.training.evaluate import evaluate
from keras_rl_parallel.training.options import EvaluateOptions, FitOptions
from keras_rl_parallel.training.results import Evaluation, History
from keras_rl_parallel.training.state import RunState, Trainee, Variety

Config = TypeVar("Config", bound=AgentConfig)

# For weights that the user loads, whose statistics a first chunk should not replace.
_STEPS_BEHIND_GIVEN_STATISTICS = 10_000
# Multiplications in one product. Below this, a further thread costs what it saves.
_PRODUCT_FOR_ALL_CORES = 8_000_000
_LEAST_LEARNING_RATE = 1e-30
_SETTING_HINTS = {
    "lr": "Did you mean `learning_rate`?",
    "model": "Pass the networks as `actor` and `critic`.",
    **dict.fromkeys(("actor", "critic"), "Pass the Q-network as `model`."),
    **dict.fromkeys(("noise", "noise_std"), "That is for DDPG and TD3 (`--algorithm td3`)."),
    **dict.fromkeys(FitOptions.names(), "Pass it to `fit` instead."),
}


class AgentCore(abc.ABC, Generic[Config]):
    _algorithm: ClassVar[str]
    _config_type: ClassVar[Any]
    _sample_efficient: ClassVar[dict[str, Any]]  # The defaults of that preset.
    _network_role: ClassVar[str]  # The argument that takes the policy's network.
    _value_role: ClassVar[str]  # The one that takes the Q-network.
    _action_type: ClassVar[type[ActionSpec]]

    def __init__(
        self,
        env: Any,
        networks: Mapping[str, Any],
        strategy: Any,
        seed: int | None,
        settings: Mapping[str, Any],
    ) -> None:
        """`networks` are the arguments that take one, by name."""
        check_backend()
        refuse_unknown(settings, self._config_type.names(), self._algorithm, _SETTING_HINTS)
        self.config: Config = self._config_type(**settings)
        if "learning_rate" in settings and not isinstance(self.config.optimizer, str):
            raise ValueError(
                "A Keras optimizer brings its own learning rate. Set it there, and leave "
                "`learning_rate` out."
            )
        optimizer = self.config.optimizer
        if getattr(optimizer, "use_ema", False) and not optimizer.ema_overwrite_frequency:
            raise ValueError(
                "The optimizer's `use_ema` would have no effect, as only Keras's `fit` reads the "
                "average. Leave it out (D3QN has `average_weights`), or set "
                "`ema_overwrite_frequency`."
            )
        seed = whole(0).or_(None).check("seed", seed)
        self.stop_training = False
        self._state = RunState(secrets.randbelow(2**31) if seed is None else seed)
        self._rng = np.random.default_rng(self._state.seed)
        # `load` passes an env that it has inspected, or only the spaces if it has none.
        env = env if isinstance(env, InspectedEnv | Spaces) else EnvSource.of(env).inspect()
        self._env = env if isinstance(env, InspectedEnv) else None
        self._spaces: Spaces = self._env.spaces if self._env else env
        self._check_actions(self._spaces)
        self.config = self._config_for(self._spaces, settings)
        sizes = itertools.pairwise(self.config.hidden)
        if self.config.batch_size * max(map(math.prod, sizes), default=0) >= _PRODUCT_FOR_ALL_CORES:
            want_every_core()
        self._given_settings = set(settings)
        self._has_own_networks = any(map(is_users_own, networks.values()))
        self._has_given_policy = networks[self._network_role] is not None
        self._checks_values = is_new(networks[self._value_role])
        if self._env:
            replay_capacity(self.config, self._spaces)
        strategy = tf.distribute.get_strategy() if strategy is None and is_in_scope() else strategy
        self._strategy = None if strategy is None else self._fit_batch_to(strategy)
        self._learner: Learner | None = None
        self._experience: tuple[UniformReplay, Limiter] | None = None
        self._is_training = False
        self._built_model: LiveModel | None = None
        self._adopt_networks(networks)
        optimizers = [
            self.config.optimizer,
            *(getattr(n, "optimizer", None) for n in networks.values()),
        ]
        self._learning_rates = LearningRates(self._learning_rate, optimizers)
        self._learners_rate = self._learning_rate
        if self._checks_values:
            refuse_bounded_values(self._value_network, self._spaces.observation, self._value_role)

    def __setattr__(self, name: str, value: Any) -> None:
        is_setting = name in ("lr", "epsilon") or name in self._config_type.__dataclass_fields__
        is_ours = type(self).__module__.startswith("keras_rl_parallel.")  # A subclass may use it.
        if is_setting and is_ours and not hasattr(type(self), name):
            raise AttributeError(
                f"Setting `{name}` on an agent would have no effect. Pass settings when you make "
                "the agent, or to `krp.load`. Only `agent.learning_rate` can be set at any time."
            )
        super().__setattr__(name, value)

    @property
    def _learning_rate(self) -> Any:
        optimizer = self.config.optimizer
        return self.config.learning_rate if isinstance(optimizer, str) else rate_of(optimizer)

    def _set_learning_rate(self, rate: Any) -> None:
        if not isinstance(self._learning_rate, float):
            raise ValueError(
                "This agent's learning rate follows a schedule, so it cannot be set. Leave out "
                "either the schedule or the code that sets it."
            )
        rate = max(NOT_NEGATIVE.check("learning_rate", rate), _LEAST_LEARNING_RATE)
        optimizer = self.config.optimizer
        # A copy, as other agents may have been given the same optimizer.
        optimizer = optimizer if isinstance(optimizer, str) else cloned_optimizer(optimizer, rate)
        self.config = dataclasses.replace(self.config, learning_rate=rate, optimizer=optimizer)
        self._learning_rates.watch(optimizer)
        self._learning_rates.show(rate)

    def _learning_rate_change(self) -> Callable[[], None] | None:
        self._learning_rates.watch(
            self._built_model and getattr(self._live_model.model, "optimizer", None)
        )
        if (rate := self._learning_rates.take_change()) is not None:
            self._set_learning_rate(rate)
        if self._learner is None or self._learning_rate == self._learners_rate:
            return None
        self._learners_rate = self._learning_rate
        return functools.partial(self._learner.set_learning_rate, self._learners_rate)

    def _adopt_networks(self, networks: Mapping[str, Any]) -> None:
        if (given := networks[self._network_role]) is not None:
            self._built_model = self._new_live_model(self._adopt_network(given))

    @classmethod
    def _config_for(cls, spaces: Spaces, settings: Mapping[str, Any]) -> Any:
        preset = cls._sample_efficient if settings.get("preset") else {}
        defaults = cls._defaults_for(spaces) | cls._defaults_beside(settings)
        return cls._config_type(**defaults | preset | dict(settings))

    @classmethod
    def _defaults_beside(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Defaults that step back, so that the given settings mean just what they say."""
        no_decay = {"weight_decay": 0.0} if "optimizer" in settings else {}
        return no_decay | ({"gamma_start": None} if "gamma" in settings else {})

    @classmethod
    def _settings_to_keep(
        cls, stored: Mapping[str, Any], given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Those of a run's settings that neither the given ones nor their preset replace."""
        replaced = {*given, *["gamma_start"] * ("gamma" in given)}
        if given.get("preset") and not stored.get("preset"):
            replaced |= cls._sample_efficient.keys() - NETWORK_SETTINGS
        stored = upgraded(stored, cls._config_type.names())
        return {name: value for name, value in stored.items() if name not in replaced}

    def _keep_settings(self, stored: Mapping[str, Any]) -> None:
        """Take on a run's settings, whatever the defaults are now. Those that were given win."""
        given = {name: getattr(self.config, name) for name in self._given_settings}
        # A Keras object is the caller's to pass again.
        kept = self._settings_to_keep(stored, given).items()
        self._reconfigure(
            dataclasses.replace(self.config, **{k: v for k, v in kept if not isinstance(v, dict)})
        )

    def _reconfigure(self, config: Config) -> None:
        """Drop whatever was built from other settings. The agent must not have trained yet."""
        if config == self.config:
            return
        is_reshaped = any(
            getattr(config, n, None) != getattr(self.config, n, None) for n in NETWORK_SETTINGS
        )
        self.config, self._learner, self._experience = config, None, None
        self._strategy = self._strategy and self._fit_batch_to(self._strategy)
        self._state.latest = None
        vars(self).pop("_network_units", None)
        if is_reshaped:
            self._rebuild_models()

    def _rebuild_models(self) -> None:
        is_kept = self._built_model and self._has_given_policy
        self._built_model = self._new_live_model(self._live_model.network) if is_kept else None

    @classmethod
    def _check_actions(cls, spaces: Spaces) -> None:
        if not isinstance(actions := spaces.action, cls._action_type):
            is_box = isinstance(actions, BoxActions)
            others = "`krp.SAC`, `krp.TD3` or `krp.DDPG`" if is_box else "`krp.D3QN`"
            raise Misfit(f"{cls._algorithm} cannot take the actions {actions}. Use {others}.")

    @staticmethod
    @abc.abstractmethod
    def _defaults_for(spaces: Spaces) -> dict[str, Any]:
        """Settings that suit these spaces better than the config's own defaults."""

    @abc.abstractmethod
    def _default_network(self) -> keras.Model: ...

    @abc.abstractmethod
    def _adopt_network(self, given: Any) -> BoundModel: ...

    @abc.abstractmethod
    def _new_update(self, networks: Mapping[str, BoundModel]) -> Update:
        """Called in the strategy's scope, with the networks by their argument's name."""

    @abc.abstractmethod
    def _exploration(self, step: int) -> Exploration: ...

    def _training_exploration(self, step: int) -> Exploration:
        return self._exploration(step)

    def _is_warming_up(self, step: int) -> bool:
        return self._experience is not None and step < self._experience[1].warmup_steps

    def _may_act_at_random(self) -> bool:
        first = self._training_exploration(0)
        return bool(first.is_uniform or first.scalars().get("epsilon"))

    def _random_steps(self, budget: int) -> int:
        """How many of a new run's steps are all but random, if its warm-up is that long."""
        return budget

    @property
    def _normalizer(self) -> bool | Standardization:
        return normalizer_for(self.config, self._spaces, has_own_networks=self._has_own_networks)

    def _new_live_model(self, network: BoundModel) -> LiveModel:
        return LiveModel(network, self._spaces.observation, normalizes=self._normalizer)

    def _networks(self) -> dict[str, BoundModel]:
        """Those that have been built, by their argument's name."""
        return {self._network_role: self._live_model.network}

    def _models_by_role(self) -> dict[str, keras.Model]:
        return {role: network.model for role, network in self._networks().items()}

    @property
    def _value_network(self) -> BoundModel:
        self._build_other_models()
        return self._networks()[self._value_role]

    @functools.cached_property
    def _network_units(self) -> NetworkUnits:
        self._build_other_models()
        scales_inputs = self.config.normalize_observations == "auto" and self._has_own_networks
        spec = self._spaces.observation
        return NetworkUnits(
            self._networks(), self._value_role, self.config, spec, scales_inputs=scales_inputs
        )

    def _build_other_models(self) -> None:
        """Build any models beside the policy, which must happen outside the strategy's scope."""

    def _show_latest(self) -> None:
        self._live_model.show(self._state.latest)

    @property
    def seed(self) -> int:
        """The seed that was given, or the one drawn in its place."""
        return self._state.seed

    @property
    def history(self) -> History:
        """The run so far."""
        return self._state.history

    @property
    def _live_model(self) -> LiveModel:
        if self._built_model is None:
            self._built_model = self._new_live_model(self._adopt_network(self._default_network))
        return self._built_model

    def _shown_weights(self) -> Array:
        """The latest weights, with whatever the user has set in `model` since."""
        live, latest = self._live_model, self._state.latest
        return (
            np.hstack([live.weights(), latest.weights[live.size :]]) if latest else live.weights()
        )

    def _trainee(self, budget: Budget) -> Trainee:
        env = self._require_env("fit")
        refuse_forked_tensorflow()
        if self._experience is None or not self._experience[1].steps:
            self._experience = new_experience(
                self.config, env.spaces, self._new_scaling(), self.seed, budget
            )
            if self._state.latest:
                self._adopt_statistics(self._state.latest.weights, self.history.steps)
        return self._trainee_with(*self._experience)

    def _new_scaling(self) -> Scaling:
        observations = observation_statistics(self._normalizer, self._spaces)
        scales_values = self.config.reward_scale == "auto"
        if not self._has_own_networks:  # Default ones are built later, while the actors start.
            return Scaling(
                observations, None, ValueScale(self.config.gamma) if scales_values else None
            )
        if scales_values and self._checks_values:
            refuse_values_of_one_sign(
                self._value_network, self._spaces.observation, self._value_role
            )
        units = self._network_units
        return Scaling(observations, units.first_layers, units.new_value_scale())

    def _trainee_with(self, replay: UniformReplay, limiter: Limiter) -> Trainee:
        return Trainee(
            self,
            self._algorithm,
            self._require_env("fit"),
            self._state,
            replay,
            limiter,
            prepare=self._prepare,
            exploration=self._training_exploration,
            gamma=lambda step: gamma_at(self.config, self._state, step),
            may_act_at_random=self._may_act_at_random,
            random_steps=self._random_steps,
            settings=lambda: to_json(self.config),
            save=self._save_candidate,
            learning_rate_change=self._learning_rate_change,
            loading_advice=lambda: loading_advice(self._models_by_role()),
            read_snapshot=read_snapshot,
            notices=lambda: self._network_units.notices,
        )

    def _restore(self, folder: RunFolder) -> None:
        trainee = self._trainee(Budget(None, None))
        checkpoint.check_fits(trainee, folder)
        checkpoint.restore(trainee, folder)

    def _resume(self, weights: Snapshot, note: Mapping[str, Any], batch_size: int | None) -> None:
        """Take a saved model's place in its run."""
        self.history.steps, self.history.updates = note["steps"], weights.updates
        self._state.latest, self._state.horizon = weights, note.get("horizon")
        self._state.variety = Variety.from_stored(note.get("variety"))
        self._state.uses_masks = note.get("needs_mask", False)
        self._show_latest()
        if batch_size:
            self.config = dataclasses.replace(self.config, batch_size=batch_size)
            self._strategy = self._strategy and self._fit_batch_to(self._strategy)

    def _fix_terms(self, horizon: float, evaluation_cap: int) -> None:
        """Set what the first budget otherwise would, for runs that are to be compared."""
        self._state.horizon, self._state.evaluation_cap = horizon, evaluation_cap
        self._state.horizon_is_fixed = True

    def _evaluate_on(self, env: InspectedEnv, options: EvaluateOptions) -> Evaluation:
        exploration = self._acting(options.deterministic)
        longest = max(self.history.history["episode_length"], default=0)
        return evaluate(env, self._live_model.policy(), exploration, options, longest)

    def _acting(self, deterministic: bool) -> Exploration:
        self._show_latest()
        exploration = self._exploration(self.history.steps)
        return exploration.greedy() if deterministic else exploration

    def _require_env(self, method: str) -> InspectedEnv:
        if self._env is None:
            raise ValueError(f"`{method}` needs an env. Load with `krp.load(path, env=...)`.")
        return self._env

    def _fit_batch_to(self, strategy: Any) -> Any:
        """Resolve the strategy, and make sure that a batch splits evenly over its replicas."""
        strategy = resolve_strategy(strategy)
        size, replicas = self.config.batch_size, strategy.num_replicas_in_sync
        even = size + -size % replicas
        if even != size and "batch_size" in self._given_settings:
            raise ValueError(
                f"Expected `batch_size` to split evenly over {replicas} replicas. "
                f"Received: batch_size={size}. Try {even}."
            )
        self.config = dataclasses.replace(self.config, batch_size=even)
        return strategy

    def _prepare(self) -> tuple[Learner, Program]:
        """Build the learner, and give it any weights that the user has set since the last call."""
        self._show_latest()
        live, latest, weights = self._live_model, self._state.latest, self._shown_weights()
        program, is_edited = live.program, latest is None or (latest.weights != weights).any()
        if change_rate := self._learning_rate_change():
            change_rate()
        if is_edited:
            self._state.has_unscored_weights |= self._has_trained_policy(latest)
            self._adopt_statistics(weights, max(self.history.steps, _STEPS_BEHIND_GIVEN_STATISTICS))
        if self._learner is None or is_edited:
            self._learner = self._learner or self._new_learner()
            # Without the targets if the user has set weights, so that the targets copy those.
            self._learner.load_weights(weights[: self._learner.trained_size if is_edited else None])
        self._state.latest = Snapshot(self._learner.weights(), self.history.updates)
        self._show_latest()  # Now, or it would later overwrite what the user sets meanwhile.
        return self._learner, program

    def _has_trained_policy(self, latest: Snapshot | None) -> bool:
        """For weights that no run of this agent has made."""
        return latest is not None or bool(trained_layers(self._live_model.network))

    @outside_any_scope()
    def _new_learner(self) -> Learner:
        live, self._learners_rate = self._live_model, self._learning_rate
        self._learning_rates.show(self._learners_rate)
        self._strategy = strategy = self._strategy or self._fit_batch_to(None)
        networks = self._network_units.networks
        with strategy.scope():
            update = self._new_update(networks)
            normalizer = Network(live.normalizer) if live.normalizer else None
        learner = Learner(
            update,
            strategy,
            self._spaces,
            self.config.batch_size,
            normalizer=normalizer,
            standardization=live.standardization,
            mixed_precision=self.config.mixed_precision,
        )
        learner.start_at(self.history.updates)
        return learner

    def _adopt_statistics(self, weights: Array, steps: int) -> None:
        """Make the running statistics go on from those that these weights were trained with."""
        scaling = self._experience[0].scaling if self._experience else Scaling()
        if scaling.observations:
            scaling.observations.adopt(weights[: scaling.observations.size], steps)
        if scaling.values:
            scaling.values.forget_targets()

    def _save_candidate(
        self, candidate: Candidate, path: Path, rank: dict[str, Any] | None = None
    ) -> None:
        note = self._note(candidate.step, candidate.snapshot.updates)
        note |= {"rank": rank} if rank else {}
        weights = candidate.snapshot.weights[: self._learner and self._learner.trained_size]
        save_agent(self._live_model, self._models_by_role(), weights, note, path)

    def _weight_shapes(self) -> dict[str, list[list[int]]]:
        models = self._models_by_role().items()
        return {role: [list(weight.shape) for weight in model.weights] for role, model in models}

    def _note(self, steps: int, updates: int) -> dict[str, Any]:
        return {
            "algorithm": self._algorithm,
            "spaces": dataclasses.asdict(self._spaces),
            "settings": to_json(self.config),
            "has_own_networks": self._has_own_networks,
            "needs_mask": self._state.uses_masks,
            "weight_shapes": self._weight_shapes(),
            "steps": steps,
            "updates": updates,
            "variety": dataclasses.asdict(self._state.variety),
            "horizon": self._state.stored_horizon,
        }
