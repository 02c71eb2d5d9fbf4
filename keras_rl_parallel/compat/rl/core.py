"""The base of keras-rl's agents, with their loops of training and testing."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.settings import whole
from keras_rl_parallel.compat._common.actor_copies import CopiedToActors
from keras_rl_parallel.compat._common.old_env import OldApiEnv, as_old_api
from keras_rl_parallel.compat.rl import callbacks as builtin
from keras_rl_parallel.compat.rl._processor import Processor
from keras_rl_parallel.compat.rl.callbacks import CallbackList, Logs
from keras_rl_parallel.envs.object_graph import is_env

__all__ = ["Agent", "Env", "Processor", "Space"]

_UNPROCESSED = Processor()


class Env:
    """An optional base for an env: `reset()`, and `step(action)` with four results."""

    reward_range = (-np.inf, np.inf)
    action_space: Any = None
    observation_space: Any = None


class Space:
    """An optional base for a space: `sample()` and `contains(x)`."""


@dataclasses.dataclass(frozen=True)
class _Terms:
    """How episodes are played."""

    action_repetition: int
    nb_max_start_steps: int
    start_step_policy: Callable[[Any], Any] | None
    nb_max_episode_steps: int | None

    def __post_init__(self) -> None:
        whole(1).check("action_repetition", self.action_repetition)
        whole(0).check("nb_max_start_steps", self.nb_max_start_steps)
        whole(0).or_(None).check("nb_max_episode_steps", self.nb_max_episode_steps)


class Agent(CopiedToActors):
    """A subclass defines `forward`, `backward` and `compile`."""

    compiled = False
    stop_training = False
    train_function = None  # Keras's `TensorBoard` looks here for a graph to write.

    def __init__(self, processor: Processor | None = None) -> None:
        self.processor = processor
        self.training = False
        self.step = 0

    @property
    def metrics_names(self) -> list[str]:
        return []

    def forward(self, observation: Any) -> Any:
        """The action for one observation, which the processor has seen."""
        raise NotImplementedError

    def backward(self, reward: float, terminal: bool) -> list[float]:
        """Take in what the last action led to. Returns a value for each of `metrics_names`."""
        raise NotImplementedError

    def reset_states(self) -> None:
        """Called as an episode starts."""

    def get_config(self) -> dict[str, Any]:
        return {}

    def fit(
        self,
        env: Any,
        nb_steps: int,
        action_repetition: int = 1,
        callbacks: Iterable[Any] | None = None,
        verbose: int = 1,
        visualize: bool = False,
        nb_max_start_steps: int = 0,
        start_step_policy: Callable[[Any], Any] | None = None,
        log_interval: int = 10_000,
        nb_max_episode_steps: int | None = None,
        **fit_arguments: Any,
    ) -> keras.callbacks.History:
        """Train for `nb_steps`. Ctrl-C ends it early, with no error.

        With `actors`, or any other argument of `krp.D3QN.fit`, copies of the env run in actors.
        The history has `episode_reward`, `nb_episode_steps` and `nb_steps` of finished episodes.
        """
        terms = _Terms(
            action_repetition, nb_max_start_steps, start_step_policy, nb_max_episode_steps
        )
        self._require_compiled("fit")
        nb_steps = whole(0).check("nb_steps", nb_steps)
        hooks = [*(callbacks or ()), *[builtin.Visualizer()] * bool(visualize)]
        self.training, self.step, self.stop_training = True, 0, False
        if fit_arguments:
            return self._fit_in_actors(env, nb_steps, terms, hooks, verbose, fit_arguments)
        if verbose:
            each = builtin.TrainEpisodeLogger()
            hooks.append(builtin.TrainIntervalLogger(log_interval) if verbose == 1 else each)
        with _opened(env) as old_env:
            told, history = self._begin(hooks, old_env, {"nb_steps": nb_steps})
            did_abort = False
            try:
                self._train(old_env, terms, told, nb_steps)
            except KeyboardInterrupt:
                did_abort = True
            self._on_train_end()
            told.on_train_end({"did_abort": did_abort})
        return history

    def test(
        self,
        env: Any,
        nb_episodes: int = 1,
        action_repetition: int = 1,
        callbacks: Iterable[Any] | None = None,
        visualize: bool = True,
        nb_max_episode_steps: int | None = None,
        nb_max_start_steps: int = 0,
        start_step_policy: Callable[[Any], Any] | None = None,
        verbose: int = 1,
    ) -> keras.callbacks.History:
        """Play without learning. The history has each episode's `episode_reward` and `nb_steps`."""
        terms = _Terms(
            action_repetition, nb_max_start_steps, start_step_policy, nb_max_episode_steps
        )
        self._require_compiled("test")
        hooks = [*(callbacks or ()), *[builtin.TestLogger()] * bool(verbose)]
        hooks += [builtin.Visualizer()] * bool(visualize)
        self.training, self.step, self.stop_training = False, 0, False
        with _opened(env) as old_env:
            told, history = self._begin(hooks, old_env, {"nb_episodes": nb_episodes})
            for episode in range(whole(0).check("nb_episodes", nb_episodes)):
                if result := self._play_episode(old_env, terms, told, episode, np.inf):
                    told.on_episode_end(
                        episode, {"episode_reward": result[0], "nb_steps": result[1]}
                    )
            told.on_train_end({})
        return history

    def _fit_in_actors(
        self,
        env: Any,
        nb_steps: int,
        terms: _Terms,
        hooks: list[Any],
        verbose: int,
        arguments: dict[str, Any],
    ) -> keras.callbacks.History:
        raise TypeError(
            f"`fit` has no argument `{next(iter(arguments))}` for {type(self).__name__}. Only "
            "`DQNAgent` and `DDPGAgent` can train with actors."
        )

    def _on_train_end(self) -> None:
        """Called when `fit` has played its last step."""

    def _note_step(self, *, was_cut: bool, info: Any) -> None:
        """Called before `backward`, with what that is not told."""

    @property
    def _processor(self) -> Processor:
        return self.processor or _UNPROCESSED

    def _require_compiled(self, method: str) -> None:
        if not self.compiled:
            raise RuntimeError(f"Call `compile(optimizer)` before `{method}`.")

    def _begin(self, hooks: list[Any], env: Any, params: Logs) -> tuple[CallbackList, Any]:
        told = CallbackList([*hooks, history := keras.callbacks.History()])
        told.set_model(self)
        told.set_params(params)
        for hook in told.callbacks:
            if hasattr(hook, "_set_env"):
                hook._set_env(env if isinstance(hook, builtin.Visualizer) else env.original)
        told.on_train_begin({})
        return told, history

    def _train(self, env: OldApiEnv, terms: _Terms, told: CallbackList, nb_steps: float) -> None:
        for episode in itertools.count():
            if self.step >= nb_steps or self.stop_training:
                return
            if result := self._play_episode(env, terms, told, episode, nb_steps):
                logs = {"episode_reward": result[0], "nb_episode_steps": result[1]}
                told.on_episode_end(episode, logs | {"nb_steps": self.step})

    def _play_episode(
        self, env: OldApiEnv, terms: _Terms, told: CallbackList, episode: int, last_step: float
    ) -> tuple[float, int] | None:
        """Its reward and its steps, or None if it was not finished."""
        told.on_episode_begin(episode)
        self.reset_states()
        observation, total = self._first_observation(env, terms, told), 0.0
        for step in itertools.count():
            if self.step >= last_step or self.stop_training:
                break
            told.on_step_begin(step)
            action = self._processor.process_action(self.forward(observation))
            observation, reward, done, info = self._repeat(
                env, action, told, terms.action_repetition
            )
            is_limit = step + 1 == terms.nb_max_episode_steps and not done
            self._note_step(was_cut=is_limit or env.was_cut, info=info)
            metrics = self.backward(reward, terminal=done or is_limit)
            total += reward
            logs = {"action": action, "observation": observation, "reward": reward}
            logs |= {"episode": episode, "info": info} | (
                {"metrics": metrics} if self.training else {}
            )
            told.on_step_end(step, logs)
            self.step += 1
            if done or is_limit:
                self.forward(observation)  # So that the memory gets the last observation.
                self.backward(0.0, terminal=False)
                return total, step + 1
        return None

    def _first_observation(self, env: OldApiEnv, terms: _Terms, told: CallbackList) -> Any:
        def reset() -> Any:
            return self._processor.process_observation(copy.deepcopy(env.reset()))

        observation, policy = reset(), terms.start_step_policy
        for _ in range(terms.nb_max_start_steps and np.random.randint(terms.nb_max_start_steps)):
            action = policy(observation) if policy else env.action_space.sample()
            observation, _, done, _ = self._repeat(
                env, self._processor.process_action(action), told, 1
            )
            if done:
                return reset()
        return observation

    def _repeat(
        self, env: OldApiEnv, action: Any, told: CallbackList, times: int
    ) -> tuple[Any, float, bool, Logs]:
        """Rewards are summed, and so are the numbers in `info`."""
        total, sums = 0.0, dict[str, Any]()
        for _ in range(times):
            told.on_action_begin(action)
            observation, *rest = env.step(action)
            step = self._processor.process_step(copy.deepcopy(observation), *rest)
            observation, reward, done, info = step
            for key, value in (info or {}).items():
                is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
                if isinstance(value, numbers.Real | np.bool_) or (is_array and value.size == 1):
                    sums[key] = sums.get(key, 0) + value
            told.on_action_end(action)
            total += float(np.asarray(reward).item())
            if done:
                break
        return observation, total, bool(done), sums


def _opened(env: Any) -> contextlib.AbstractContextManager[OldApiEnv]:
    """The user's own instance stays open."""
    old_env = as_old_api(env)
    return contextlib.nullcontext(old_env) if is_env(env) else contextlib.closing(old_env)
