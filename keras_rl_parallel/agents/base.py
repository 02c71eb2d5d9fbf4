"""What every agent can do."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np

from keras_rl_parallel.agents.config import reward_factor
from keras_rl_parallel.agents.core import AgentCore, Config
from keras_rl_parallel.agents.export import export_policy
from keras_rl_parallel.agents.play import PlayOptions, Video, play
from keras_rl_parallel.agents.predict import as_batch, choose_actions, stored_actions
from keras_rl_parallel.agents.py_policy import py_policy
from keras_rl_parallel.callbacks import Callback
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import DivergenceError, RunError
from keras_rl_parallel.common.markup import facts, tag
from keras_rl_parallel.common.settings import as_path
from keras_rl_parallel.envs.masks import mask_key_in_observation
from keras_rl_parallel.learner.devices import outside_any_scope
from keras_rl_parallel.learner.runtime import keras
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.storage.ranking import Candidate
from keras_rl_parallel.storage.run_folder import RunFolder
from keras_rl_parallel.training.budget import Budget
from keras_rl_parallel.training.checkpoint import stored_settings
from keras_rl_parallel.training.fit import Fit
from keras_rl_parallel.training.options import EvaluateOptions, FitOptions
from keras_rl_parallel.training.results import Evaluation, History

Auto = Literal["auto"]


class Agent(AgentCore[Config]):
    """Every agent has these.

    Attributes:
        config: The settings.
        stop_training: Set it to True in a callback to end the run cleanly. The updates that are
            owed and the last evaluation still run.
    """

    @property
    def model(self) -> keras.Model:
        """The Keras model with the latest weights, from raw observations to Q-values or actions.

        Weights that you set before a `fit` or in `on_train_begin` are trained on; those set in
        later hooks are not.
        """
        self._show_latest()
        return self._live_model.model

    @property
    def learning_rate(self) -> Any:
        """The learning rate, which you may set in a callback or between calls of `fit`."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._set_learning_rate(rate)

    def fit(
        self,
        steps: int | None = None,
        episodes: int | None = None,
        *,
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
        """Train until either budget is spent. Calling again trains on. Returns a `History`.

        Args:
            steps: Env steps for this call, over all actors.
            episodes: Finished episodes for this call, over all actors.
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
        own_config, may_resume = self.config, options.resume and not self.history.steps
        self.stop_training, self._is_training = False, True
        try:
            with outside_any_scope():
                if may_resume and (
                    stored := stored_settings(RunFolder.at(str(options.run_dir)), self._algorithm)
                ):
                    self._keep_settings(stored)
                trainee = self._trainee(Budget(options.steps, options.episodes))
                Fit(trainee, options, eval_env, callbacks).run()
        except DivergenceError:
            self._learner = None  # Its optimizer's state is spoilt too.
            raise
        except RunError:
            if may_resume and not self.history.steps:
                self._reconfigure(own_config)
            raise
        finally:
            self._is_training = False
            if self._built_model:
                self._show_latest()
        return self.history

    def predict(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """An action ready for `env.step`; a batch of observations gives an array of actions.

        Args:
            observation: As the env returns it, or a batch of such.
            deterministic: Whether to act greedily. If not, it explores as training now would.
            action_mask: True or 1 for each action that is allowed. An agent that was trained with
                masks needs it, unless the observation holds the mask.
        """
        if action_mask is None and (key := mask_key_in_observation(self._spaces)):
            rows = self._spaces.observation.unbatch(observation)
            with contextlib.suppress(LookupError, TypeError):  # A clearer error follows.
                action_mask = observation[key] if rows is None else [row[key] for row in rows]
        elif action_mask is None and self._state.uses_masks:
            raise ValueError(
                "This agent was trained with action masks, and has learned nothing about the "
                "actions that they rule out. Pass the mask, as in `predict(observation, "
                'action_mask=info["action_mask"])` or `action_mask=env.action_masks()`.'
            )
        return choose_actions(
            self._live_model.forward,
            self._spaces,
            observation,
            action_mask,
            self._acting(deterministic),
            self._rng,
        )

    def q_values(self, observation: Any, action: Any = None) -> Any:
        """The discounted return that the agent expects, in the env's own reward units.

        D3QN gives an array with a value for each action. With `action`, and for the other agents,
        it is one number: the first critic's, which for SAC includes the worth of entropy. A batch
        of observations adds a first axis.

        Args:
            observation: As the env returns it, or a batch of such.
            action: As the env takes it, or one for each observation. A critic's default is the
                greedy action.
        """
        batch, is_single = as_batch(observation, self._spaces.observation)
        actions = (
            None if action is None else stored_actions(action, self._spaces.action, len(batch))
        )
        self._show_latest()
        values = self._q_values(batch, actions).astype(np.float64) / reward_factor(self.config)
        return values[0] if is_single else values

    @abc.abstractmethod
    def _q_values(self, observations: Array, actions: Array | None) -> Array:
        """The networks' values for a batch, with actions as the replay holds them."""

    def evaluate(
        self,
        episodes: int = 10,
        *,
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
        env = self._require_env("evaluate")
        if self._state.single_env_actors is not None and actors == "auto":
            if self._state.has_live_envs:
                raise RuntimeError(
                    "This run has a single env, and `evaluate` would need a second. Use "
                    "`eval_every` and `on_evaluation_end`, or pass `actors=1` to allow a second."
                )
            options = dataclasses.replace(options, actors=self._state.single_env_actors)
        return self._evaluate_on(env, options)

    def restore_best(self) -> Self:
        """Go back to the run's best weights, with their critics, targets and statistics.

        Returns the agent.
        """
        if not self._state.ranking.candidates:
            raise RunError(
                "There is no best model to restore. Call `fit` with `keep_best` above 0."
            )
        best = self._state.ranking.candidates[0]
        weights = best.snapshot.weights
        if self._learner:
            self._learner.load_weights(weights)
        self._adopt_statistics(weights, best.step)
        self._state.latest = Snapshot(weights, self.history.updates)
        self._show_latest()
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the latest model as .keras or .h5, or only its weights as .weights.h5."""
        file = as_path(path)
        self._show_latest()
        latest = Snapshot(self._shown_weights(), self.history.updates)
        self._save_candidate(Candidate(latest, self.history.steps, "last"), file)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the latest model for another runtime, with normalization and scaling inside.

        Args:
            path: A .tflite file for LiteRT, an .onnx file, or a folder for a SavedModel.
        """
        self._show_latest()
        export_policy(self._live_model, self._spaces, as_path(path))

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
        """Film episodes with the latest weights, in this process and with no display.

        Returns a `Video`.

        Args:
            path: A .gif or .mp4 file.
            episodes: Episodes to film, one after the other.
            seed: Episode i is reset with `seed + i`. By default the seeds are fresh.
            deterministic: Whether to act greedily.
            max_episode_steps: Cut episodes after this many steps, in place of the env's limit.
            fps: Steps shown in a second. Auto is the env's `render_fps`, or else 30.
        """
        given = locals()
        options = PlayOptions(**{name: given[name] for name in PlayOptions.names()})
        source = self._require_env("play").source
        if self._state.single_env_actors is not None and self._state.has_live_envs:
            raise RuntimeError(
                "This run has a single env, and `play` would need a second. Call it after `fit`, "
                "or pass `krp.callbacks.TensorBoard(clips=True)` to film the evaluations."
            )
        exploration = self._acting(options.deterministic)
        return play(source, self._live_model.forward, exploration, as_path(path), options)

    def as_py_policy(self) -> Any:
        """A greedy `PyPolicy` of TF-Agents, which always acts with the latest weights."""
        return py_policy(self.predict, self._spaces)

    def __repr__(self) -> str:
        env = f" on {self._env.source.name}" if self._env else ""
        return f"<{type(self).__name__}{env}, seed {self.seed}, {self.history.steps:,} steps>"

    def _repr_html_(self) -> str:
        spaces = {"Observations": self._spaces.observation, "Actions": self._spaces.action}
        settings = tag("details", tag("summary", "Settings"), facts(self.config.as_dict()))
        return tag("div", tag("b", repr(self)[1:-1]), facts(spaces), settings)
