"""The agent, which is what users hold: a facade over a `Run`."""

from __future__ import annotations

import dataclasses
import os
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Generic, Literal, Self

import numpy as np

from keras_rl_parallel.agents.envs import Envs
from keras_rl_parallel.agents.export import export_policy
from keras_rl_parallel.agents.hints import hints_for
from keras_rl_parallel.agents.play import PlayOptions, Video, play
from keras_rl_parallel.agents.predict import (
    AgentPolicy,
    as_batch,
    q_values,
    refuse_memory,
    stored_actions,
)
from keras_rl_parallel.agents.py_policy import py_policy
from keras_rl_parallel.algorithms.base import Algorithm, Config
from keras_rl_parallel.algorithms.config import reward_factor
from keras_rl_parallel.callbacks import Callback
from keras_rl_parallel.common.backend import check_backend, keras
from keras_rl_parallel.common.errors import DivergenceError, RunError
from keras_rl_parallel.common.internals import outside_any_scope
from keras_rl_parallel.common.settings import as_path, given_or, refuse_unknown, whole
from keras_rl_parallel.common.text import facts, tag
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.io.best_models import RankedModel
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.learner.devices import Devices, Placement
from keras_rl_parallel.networks.weights import Snapshot
from keras_rl_parallel.training.checkpoint import stored_settings
from keras_rl_parallel.training.evaluate import evaluate_run, inspect_for
from keras_rl_parallel.training.fit import Fit
from keras_rl_parallel.training.options import EvaluateOptions, FitOptions
from keras_rl_parallel.training.results import Evaluation, History
from keras_rl_parallel.training.run import Run

Auto = Literal["auto"]


class Agent(Generic[Config]):
    """Every agent has these.

    Attributes:
        stop_training: Set it to True in a callback to end the run cleanly. The updates that are
            due and the last evaluation still run.
    """

    algorithm_type: ClassVar[type[Algorithm[Any]]]
    _is_training = False

    def __init__(
        self,
        env: Any,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        devices: Devices = "auto",
        strategy: Any = None,
        seed: int | None = None,
        **arguments: Any,
    ) -> None:
        """`arguments` are the algorithm's networks, by role, and its settings."""
        check_backend()
        kind = self.algorithm_type
        settings = {name: value for name, value in arguments.items() if name not in kind.roles}
        _check_settings(kind, settings)
        seed = given_or(whole(0).or_(None).check("seed", seed), secrets.randbelow(2**31))
        placement = Placement(devices, strategy)
        # `load` passes an env that it has inspected, or only the spaces if it has none.
        if not isinstance(env, Spaces) and (env_kwargs or not isinstance(env, InspectedEnv)):
            source = env.source if isinstance(env, InspectedEnv) else EnvSource.of(env)
            env = source.with_kwargs(env_kwargs).inspect()
        spaces, env = (env, None) if isinstance(env, Spaces) else (env.spaces, env)
        self._attach(Run(kind.configured(spaces, settings, seed), env, arguments, placement))

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(self)
        is_setting = name in ("lr", "epsilon", *kind.algorithm_type.config_type.names())
        # A user's subclass may have a use for it.
        is_unused = is_setting and "algorithm_type" in vars(kind) and not hasattr(kind, name)
        if is_unused or name == "config":
            raise AttributeError(
                f"Setting `{name}` on an agent would have no effect. Pass settings when you make "
                "the agent, or to `krp.load`. Only `agent.learning_rate` can be set at any time."
            )
        super().__setattr__(name, value)

    @property
    def config(self) -> Config:
        """The settings."""
        return self._run.config

    @property
    def seed(self) -> int:
        """The seed that was given, or the one drawn in its place."""
        return self._run.state.seed

    @property
    def history(self) -> History:
        """The run so far."""
        return self._run.history

    @property
    def envs(self) -> Envs:
        """The training copies of the env, for `set_attr` and `call`."""
        return Envs(self._run)

    @property
    def model(self) -> keras.Model:
        """The Keras model with the latest weights, from raw observations to Q-values or actions.

        For discrete actions, PPO's gives logits. With a memory, it takes `[observations, states]`
        and gives `[outputs, next states]`, and an episode's first state is zeros.

        Weights that you set before a `fit` or in `on_train_begin` are trained on; those set in
        later hooks are not.
        """
        self._run.show_latest()
        return self._run.models.live.model

    @property
    def learning_rate(self) -> Any:
        """The learning rate, which you may set in a callback or between calls of `fit`."""
        return self._run.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._run.set_learning_rate(rate)

    def fit(
        self,
        steps: int | None = None,
        episodes: int | None = None,
        *,
        seconds: float | None = None,
        demonstrations: Any = None,
        demonstration_episodes: int | Auto = "auto",
        actors: int | Auto = "auto",
        envs_per_actor: int | Auto = "auto",
        mode: Literal["async", "sync"] = "async",
        send_every: int | Auto = "auto",
        run_dir: str | os.PathLike[str] | None = "auto",
        resume: bool = False,
        checkpoint_every: float | None = 60,
        step_timeout: float | Auto = "auto",
        eval_every: int | Auto | None = "auto",
        eval_episodes: int | Auto = "auto",
        eval_env: Any = None,
        max_episode_steps: int | None = None,
        tensorboard: bool = True,
        keep_best: int = 3,
        cluster: str | None = None,
        cluster_files: Iterable[str | os.PathLike[str]] = (),
        callbacks: Iterable[Callback | keras.callbacks.Callback] | None = (),
        verbose: int = 1,
    ) -> History:
        """Train until any budget is spent. Calling again trains on. Returns a `History`.

        Args:
            steps: Env steps for this call, over all actors.
            episodes: Finished episodes for this call, over all actors.
            seconds: Time for this call, not counting its start and its last evaluation.
            demonstrations: What to start from, and to keep learning from: a function from an
                observation to an action, a dict or .npz file of arrays, a Minari dataset, or an
                earlier run's folder.
            demonstration_episodes: How many episodes such a function plays first. They do not
                count against the budget. Auto is 30, or fewer if they take half of `steps`.
            actors: Actor processes; 0 steps the env in this process.
            envs_per_actor: Envs that one actor steps with one batched forward pass.
            mode: With "sync", the same seed and settings give the same weights on one machine.
            send_every: Steps that an actor gathers before sending.
            run_dir: The run's folder. "auto" is a new one under runs/; None writes nothing,
                and keeps the best weights in memory.
            resume: Go on with the run in `run_dir`, or start it. The budget is then the run's
                total, so the same script can be rerun until it returns at once. Settings that the
                agent was not given stay the run's own.
            checkpoint_every: Seconds between checkpoints; None for none.
            step_timeout: Seconds before a silent `step` or `reset` counts as hung.
            eval_every: Steps between evaluations; None for never.
            eval_episodes: Episodes in an evaluation.
            eval_env: What evaluation runs on, if not the env.
            max_episode_steps: Cut episodes after this many steps, in place of the env's limit.
            tensorboard: Whether to write TensorBoard logs to the run folder.
            keep_best: How many of the best models to keep.
            cluster: The address of a running Ray cluster, or "auto", whose nodes run the actors.
            cluster_files: Data files, folders or patterns to send there. Only code goes unasked.
            callbacks: Those of `krp.callbacks`, or Keras's own, for which an episode is an epoch.
                A `BestModels` or `TensorBoard` replaces the default one.
            verbose: 0 is silent, 1 shows a progress bar, 2 prints plain lines.
        """
        given = locals()
        options = FitOptions(**{name: given[name] for name in FitOptions.names()})
        if self._is_training:
            raise RuntimeError("This agent is already training. Call `fit` after it has finished.")
        run, own_config = self._run, self.config
        may_resume = options.resume and not self.history.steps
        self.stop_training, self._is_training = False, True
        try:
            with outside_any_scope():
                folder = RunFolder.at(str(options.run_dir))
                if may_resume and (stored := stored_settings(folder, run.algorithm.name)):
                    run.keep_settings(stored)
                Fit(run, options, eval_env, callbacks, self, demonstrations).run()
        except DivergenceError:
            run.learner = None  # Its optimizer's state is spoilt too.
            raise
        except RunError:
            if may_resume and not self.history.steps:
                run.reconfigure(own_config)
            raise
        finally:
            self._is_training = False
            if run.state.latest:
                run.show_latest()
        return self.history

    def predict(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """An action ready for `env.step`; a batch of observations gives an array of actions.

        Args:
            observation: As the env returns it, or a batch of such.
            deterministic: Whether to act greedily. If not, it explores as training now would.
            action_mask: True or 1 for each action that is allowed. An agent that was trained with
                masks needs it, unless the observation holds the mask.
        """
        refuse_memory(
            self._run,
            "predict",
            "Use `policy = agent.policy()`, then `policy(observation)` for each step and "
            "`policy.reset()` for each new episode.",
        )
        return self.policy(deterministic)(observation, action_mask)

    def policy(self, deterministic: bool = True) -> AgentPolicy:
        """A function like `predict`, which also keeps the agent's memory from step to step.

        Call it as `policy(observation)` or `policy(observation, action_mask=mask)`, and call
        `policy.reset()` whenever the env is reset. For batches it keeps a state for each row, and
        `policy.reset(rows)` takes a mask of those whose episodes begin.

        Args:
            deterministic: Whether to act greedily. If not, it explores as training now would.
        """
        return AgentPolicy(self._run, deterministic, self._rng)

    def q_values(self, observation: Any, action: Any = None) -> Any:
        """The discounted return that the agent expects, in the env's own reward units.

        D3QN gives an array with a value for each action. With `action`, and for the other agents,
        it is one number: the first critic's, which for SAC includes the worth of entropy. PPO's
        critic values the observation, and takes no `action`. A batch of observations adds a first
        axis.

        Args:
            observation: As the env returns it, or a batch of such.
            action: As the env takes it, or one for each observation. A critic's default is the
                greedy action.
        """
        refuse_memory(self._run, "q_values", "Call `agent.model([observations, states])` yourself.")
        batch, is_single = as_batch(observation, self._spaces.observation)
        actions = (
            None if action is None else stored_actions(action, self._spaces.action, len(batch))
        )
        values = q_values(self._run, batch, actions).astype(np.float64) / reward_factor(self.config)
        return values[0] if is_single else values

    def evaluate(
        self,
        episodes: int = 10,
        *,
        env: Any = None,
        actors: int | Auto = "auto",
        seed: int | None = None,
        deterministic: bool = True,
        max_episode_steps: int | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        step_timeout: float | Auto = "auto",
        verbose: int = 1,
    ) -> Evaluation:
        """Play episodes with the latest weights, without learning. Returns an `Evaluation`.

        Args:
            episodes: How many.
            env: Another env to play on, with the same spaces.
            actors: Actor processes; 0 plays in this process. Auto is one for each core, unless
                the last `fit` asked for a single env.
            seed: Episode i is reset with `seed + i`. By default the seeds are fresh.
            deterministic: Whether to act greedily.
            max_episode_steps: Cut episodes after this many steps, in place of the env's limit.
            run_dir: Keep finished episodes here. An evaluation of the same weights on the same
                terms then plays only those that are missing.
            step_timeout: Seconds before a silent `step` or `reset` counts as hung.
            verbose: 0 is silent, 1 shows a progress bar, 2 prints plain lines.
        """
        given = locals()
        options = EvaluateOptions(**{name: given[name] for name in EvaluateOptions.names()})
        if env is not None:
            return evaluate_run(self._run, inspect_for(env, self._spaces, "env"), options)
        env = self._run.require_env("evaluate")
        if self._run.state.single_env_actors is not None and actors == "auto":
            if self._run.state.has_live_envs:
                raise RuntimeError(
                    "This run has a single env, and `evaluate` would need a second. Use "
                    "`eval_every` and `on_evaluation_end`, or pass `actors=1` to allow a second."
                )
            options = dataclasses.replace(options, actors=self._run.state.single_env_actors)
        return evaluate_run(self._run, env, options)

    def restore_best(self) -> Self:
        """Go back to the run's best weights, with their critics, targets and statistics.

        Returns the agent.
        """
        if not self._run.state.ranking.candidates:
            raise RunError(
                "There is no best model to restore. Call `fit` with `keep_best` above 0."
            )
        self._run.go_back_to(self._run.state.ranking.candidates[0])
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the latest model as .keras or .h5, or only its weights as .weights.h5."""
        file, weights = as_path(path), self._run.models.shown_weights(self._run.state.latest)
        latest = Snapshot(weights, self.history.updates)
        self._run.save_model(RankedModel(latest, self.history.steps, "last"), file)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the latest model for another runtime, with normalization and scaling inside.

        Args:
            path: A .tflite file for LiteRT, an .onnx file, or a folder for a SavedModel.
        """
        self._run.show_latest()
        export_policy(self._run.models.live, self._run.algorithm, as_path(path))

    def play(
        self,
        path: str | os.PathLike[str] = "play.gif",
        episodes: int = 1,
        *,
        seed: int | None = None,
        deterministic: bool = True,
        max_episode_steps: int | None = None,
        fps: float | Auto = "auto",
    ) -> Video:
        """Record episodes with the latest weights, in this process and with no display.

        Returns a `Video`.

        Args:
            path: A .gif or .mp4 file.
            episodes: Episodes to record, one after the other.
            seed: Episode i is reset with `seed + i`. By default the seeds are fresh.
            deterministic: Whether to act greedily.
            max_episode_steps: Cut episodes after this many steps, in place of the env's limit.
            fps: Steps shown in a second. Auto is the env's `render_fps`, or else 30.
        """
        given = locals()
        options = PlayOptions(**{name: given[name] for name in PlayOptions.names()})
        source = self._run.require_env("play").source
        if self._run.state.single_env_actors is not None and self._run.state.has_live_envs:
            raise RuntimeError(
                "This run has a single env, and `play` would need a second. Call it after `fit`, "
                "or pass `krp.callbacks.TensorBoard(clips=True)` to record the evaluations."
            )
        policy = self._run.policy(greedy=options.deterministic)
        return play(source, self._run.models.live.forward, policy, as_path(path), options)

    def as_py_policy(self) -> Any:
        """A greedy `PyPolicy` of TF-Agents, which always acts with the latest weights."""
        return py_policy(self.policy(), self._spaces)

    def __repr__(self) -> str:
        env = f" on {self._run.env.source.name}" if self._run.env else ""
        return f"<{type(self).__name__}{env}, seed {self.seed}, {self.history.steps:,} steps>"

    def _repr_html_(self) -> str:
        spaces = {"Observations": self._spaces.observation, "Actions": self._spaces.action}
        settings = tag("details", tag("summary", "Settings"), facts(self.config.as_dict()))
        return tag("div", tag("b", repr(self)[1:-1]), facts(spaces), settings)

    @property
    def _spaces(self) -> Spaces:
        return self._run.algorithm.spaces

    def _attach(self, run: Run) -> None:
        self._run, self._rng = run, np.random.default_rng(run.state.seed)
        self.stop_training = False
        if run.models.has_policy:
            run.show_latest()  # Now, so that a network which cannot be wrapped fails at once.


def run_of(agent: Agent[Any]) -> Run:
    """The run behind an agent. It is no attribute, as a user's subclass may have any."""
    return agent._run


def agent_for(run: Run) -> Agent[Any]:
    """An agent for a run that was put together from its parts."""
    agent: Agent[Any] = object.__new__(
        type("Agent", (Agent,), {"algorithm_type": type(run.algorithm)})
    )
    agent._attach(run)
    return agent


def _check_settings(kind: type[Algorithm[Any]], settings: dict[str, Any]) -> None:
    refuse_unknown(
        settings, kind.config_type.names(), kind.name, hints_for(kind.config_type.names())
    )
    optimizer = kind.config_type(**settings).optimizer
    if "learning_rate" in settings and not isinstance(optimizer, str):
        raise ValueError(
            "A Keras optimizer brings its own learning rate. Set it there, and leave "
            "`learning_rate` out."
        )
    if getattr(optimizer, "use_ema", False) and not optimizer.ema_overwrite_frequency:
        raise ValueError(
            "The optimizer's `use_ema` would have no effect, as only Keras's `fit` reads the "
            "average. Leave it out (D3QN has `average_weights`), or set `ema_overwrite_frequency`."
        )
