"""keras-rl's callbacks. A plain Keras callback gets episodes as epochs, and steps as batches."""

import functools
import json
import timeit
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.callbacks.from_keras import keras_classes
from keras_rl_parallel.common.settings import as_path, whole
from keras_rl_parallel.compat._common.models import Name
from keras_rl_parallel.io.files import replacing

__all__ = [
    "Callback",
    "CallbackList",
    "FileLogger",
    "ModelIntervalCheckpoint",
    "TestLogger",
    "TrainEpisodeLogger",
    "TrainIntervalLogger",
    "Visualizer",
]

Logs = dict[str, Any]

_KERAS_HOOKS = {
    "on_episode_begin": "on_epoch_begin",
    "on_episode_end": "on_epoch_end",
    "on_step_begin": "on_train_batch_begin",
    "on_step_end": "on_train_batch_end",
}
_STEP_LISTS = {
    "observations": "observation",
    "rewards": "reward",
    "actions": "action",
    "metrics": "metrics",
}


class Callback:
    """`model` is the agent. `params` has `nb_steps`, or in a test `nb_episodes`."""

    model: Any = None
    env: Any = None
    params: Logs

    def set_model(self, model: Any) -> None:
        self.model = model

    def set_params(self, params: Logs) -> None:
        self.params = params

    def on_train_begin(self, logs: Any = None) -> None: ...

    def on_train_end(self, logs: Any = None) -> None: ...

    def on_episode_begin(self, episode: int, logs: Any = None) -> None: ...

    def on_episode_end(self, episode: int, logs: Any = None) -> None: ...

    def on_step_begin(self, step: int, logs: Any = None) -> None: ...

    def on_step_end(self, step: int, logs: Any = None) -> None: ...

    def on_action_begin(self, action: Any, logs: Any = None) -> None: ...

    def on_action_end(self, action: Any, logs: Any = None) -> None: ...

    def _set_env(self, env: Any) -> None:
        self.env = env

    def _on_actors_progress(self, step: int, metrics: list[float]) -> None:
        """Stands in for the step hooks when actors take the steps."""


class CallbackList:
    """Has every hook of a `Callback`, and passes each call on."""

    def __init__(self, callbacks: Iterable[Any] = ()) -> None:
        self.callbacks = list(callbacks)

    def __getattr__(self, name: str) -> Any:
        if not callable(getattr(Callback, name, None)) or name.startswith("__"):
            raise AttributeError(name)
        hooks = [hook for each in self.callbacks if (hook := _hook_of(each, name))]
        count = 0 if not name.startswith("on_") else 1 if name.startswith("on_train") else 2

        def call_all(*arguments: Any) -> None:
            for hook in hooks:
                hook(*arguments, *[{}] * (len(arguments) < count))

        setattr(self, name, call_all)
        return call_all


def _hook_of(callback: Any, name: str) -> Any:
    if hasattr(callback, name):
        return getattr(callback, name)
    hook: Any = getattr(callback, _KERAS_HOOKS.get(name, name), None)
    if name == "on_step_end" and "TensorBoard" in keras_classes(callback):
        # It would write every log as a number, the observation and `info` too.
        return lambda step, logs: hook(step, {"reward": logs["reward"]})
    return hook


class Visualizer(Callback):
    def on_action_end(self, action: Any, logs: Any = None) -> None:
        self.env.render(mode="human")


class TestLogger(Callback):
    __test__ = False  # For pytest, in a user's suite that imports it.

    def on_train_begin(self, logs: Any = None) -> None:
        print(f"Testing for {self.params['nb_episodes']} episodes ...")

    def on_episode_end(self, episode: int, logs: Any = None) -> None:
        reward, steps = logs["episode_reward"], logs["nb_steps"]
        print(f"Episode {episode + 1}: reward: {reward:.3f}, steps: {steps}")


class _MetricLogger(Callback):
    """Gathers the metrics of steps, and times them. A subclass may replace any of its hooks."""

    _taken_at: float | None = None

    @functools.cached_property
    def _rows(self) -> list[Sequence[float]]:
        return []

    @functools.cached_property
    def metrics_names(self) -> list[str]:
        return self.model.metrics_names

    def set_model(self, model: Any) -> None:
        self.model = model
        self.train_start = self._taken_at = timeit.default_timer()
        self._rows.clear()

    def on_step_end(self, step: int, logs: Any = None) -> None:
        self._rows.append(logs["metrics"])

    def _on_actors_progress(self, step: int, metrics: list[float]) -> None:
        self._rows.append(metrics)

    def _take_means(self) -> tuple[dict[str, float], float]:
        """Each metric's mean since the last call, NaN if it had no value; and the seconds."""
        names, now = self.model.metrics_names, timeit.default_timer()
        rows, self._rows = self._rows or [[np.nan] * len(names)], []
        seconds, self._taken_at = max(now - (self._taken_at or now), 1e-9), now
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            return dict(zip(names, np.nanmean(rows, axis=0).tolist(), strict=True)), seconds


class _TrainLogger(_MetricLogger):
    step = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self.step = 0
        print(f"Training for {self.params['nb_steps']} steps ...")

    def on_step_end(self, step: int, logs: Any = None) -> None:
        super().on_step_end(step, logs)
        self.step += 1

    def on_train_end(self, logs: Any = None) -> None:
        print(f"done, took {timeit.default_timer() - self.train_start:.3f} seconds")

    def _print(self, parts: list[str], steps: int, steps_done: int) -> None:
        means, seconds = self._take_means()
        metrics = [f"{name}: {mean:.4g}" for name, mean in means.items() if not np.isnan(mean)]
        parts = [*parts, f"steps per second: {steps / seconds:.0f}", *metrics]
        print(f"{steps_done:,}/{self.params['nb_steps']:,}: {', '.join(parts)}")


class TrainEpisodeLogger(_TrainLogger):
    """Until an episode has ended, these dicts have it by its number: `episode_start`, and the
    lists of its `observations`, `rewards`, `actions` and `metrics`.
    """

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        for name in ("episode_start", *_STEP_LISTS):
            vars(self).setdefault(name, {})

    def on_episode_begin(self, episode: int, logs: Any = None) -> None:
        vars(self)["episode_start"][episode] = timeit.default_timer()
        for name in _STEP_LISTS:
            vars(self)[name][episode] = []

    def on_step_end(self, step: int, logs: Any = None) -> None:
        super().on_step_end(step, logs)
        for name, log in _STEP_LISTS.items():
            vars(self)[name].get(logs["episode"], []).append(logs[log])

    def on_episode_end(self, episode: int, logs: Any = None) -> None:
        steps, reward = logs["nb_episode_steps"], f"episode reward: {logs['episode_reward']:.3f}"
        parts = [f"episode: {episode + 1}", f"episode steps: {steps}", reward]
        self._print(parts, steps, logs["nb_steps"])
        for name in ("episode_start", *_STEP_LISTS):
            vars(self)[name].pop(episode, None)


class TrainIntervalLogger(_TrainLogger):
    """Prints a line for every `interval` steps, and for those left at the end."""

    def __init__(self, interval: int = 10_000) -> None:
        self.interval = whole(1).check("interval", interval)
        self.episode_rewards: list[float] = []

    @functools.cached_property
    def metrics(self) -> list[Sequence[float]]:
        """Those of each step of this interval."""
        return []

    def reset(self) -> None:
        """Begin an interval."""
        self.episode_rewards, self.metrics = [], []

    def on_episode_end(self, episode: int, logs: Any = None) -> None:
        self.episode_rewards.append(logs["episode_reward"])

    def on_step_end(self, step: int, logs: Any = None) -> None:
        if len(self.metrics) == self.interval:  # Only now is its last episode's end known.
            self._report()
        super().on_step_end(step, logs)
        self.metrics.append(logs["metrics"])

    def on_train_end(self, logs: Any = None) -> None:
        if self.metrics:
            self._report()
        super().on_train_end(logs)

    def _report(self) -> None:
        parts = [f"{len(rewards := self.episode_rewards)} episodes"]
        if rewards:
            span = f"[{min(rewards):.3f}, {max(rewards):.3f}]"
            parts.append(f"episode_reward: {np.mean(rewards):.3f} {span}")
        self._print(parts, len(self.metrics), self.step)
        self.reset()


class FileLogger(_MetricLogger):
    """Writes a JSON object of lists, an entry for each episode, every `interval` episodes."""

    def __init__(self, filepath: Name, interval: int | None = None) -> None:
        self.filepath = filepath
        self.interval = whole(1).or_(None).check("interval", interval)
        self.data: dict[str, list[Any]] = {}

    def on_episode_end(self, episode: int, logs: Any = None) -> None:
        means, seconds = self._take_means()
        for name, value in {**means, **logs, "episode": episode, "duration": seconds}.items():
            self.data.setdefault(name, []).append(np.asarray(value).tolist())
        if self.interval and episode % self.interval == 0:
            self.save_data()

    def on_train_end(self, logs: Any = None) -> None:
        self.save_data()

    def save_data(self) -> None:
        with replacing(as_path(self.filepath)) as temporary:
            temporary.write_text(json.dumps(self.data), encoding="utf-8")


class ModelIntervalCheckpoint(Callback):
    """Saves the weights every `interval` steps. The path may use `{step}` and a step's logs."""

    def __init__(self, filepath: Name, interval: int, verbose: int = 0) -> None:
        self.filepath, self.verbose = filepath, verbose
        self.interval = whole(1).check("interval", interval)
        self.total_steps = 0

    def set_model(self, model: Any) -> None:
        self.model, self._run_steps = model, 0

    def on_step_end(self, step: int, logs: Any = None) -> None:
        self._advance(1, logs)

    def _on_actors_progress(self, step: int, metrics: list[float]) -> None:
        self._advance(step - self._run_steps, {})
        self._run_steps = step

    def _advance(self, steps: int, logs: Logs) -> None:
        self.total_steps += steps
        due = self.total_steps - self.total_steps % self.interval
        if due > self.total_steps - steps:
            path = str(self.filepath).format(step=due, **logs)
            if self.verbose:
                print(f"Step {due}: saving model to {path}")
            self.model.save_weights(path, overwrite=True)
