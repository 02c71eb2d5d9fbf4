"""Runs a `keras.callbacks.Callback` in `fit`, with an episode as the epoch."""

import collections
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.callbacks.base import BuiltInCallback, Callback, Logs, Progress, RunInfo

_RECENT_EPISODES = 20
_HIGHER_IS_BETTER = ("episode_return", "average_return", "evaluation")
_LOGS = (*_HIGHER_IS_BETTER, "episode_length", "loss", "step", "actor")
_REPLACED = {
    "TensorBoard": "Use `krp.callbacks.TensorBoard`, which is on by default.",
    "BackupAndRestore": "Pass `run_dir` and `resume=True` instead.",
    "ProgbarLogger": "Set `verbose` instead.",
    "SwapEMAWeights": "Leave it out.",
}


def keras_classes(callback: Any) -> list[str]:
    """By name, so that checking arguments does not import Keras."""
    return [
        base.__name__ for base in type(callback).__mro__ if base.__module__.startswith("keras.")
    ]


def is_keras_callback(callback: Any) -> bool:
    return "Callback" in keras_classes(callback)


class Losses(BuiltInCallback):
    """Internal: keeps the latest loss, for the logs of Keras's callbacks."""

    latest: float | None = None

    def on_progress(self, progress: Progress) -> None:
        self.latest = progress.scalars.get("learner/loss", self.latest)


class FromKeras(Callback):
    """Internal: wraps one. A log that is not known yet is None, as `CSVLogger` keeps columns."""

    def __init__(self, callback: Any, losses: Losses, *, evaluates: bool) -> None:
        name = type(callback).__name__
        for replaced in _REPLACED.keys() & keras_classes(callback):
            raise ValueError(f"Keras's {name} does not work here. {_REPLACED[replaced]}")
        self._monitor = _checked_monitor(callback)
        if self._monitor == "evaluation" and not evaluates:
            raise ValueError(f"{name} monitors evaluations, so `eval_every` cannot be None.")
        file_name = str(getattr(callback, "filepath", ""))
        self._needs = [log for log in _LOGS if log == self._monitor or f"{{{log}" in file_name]
        self._callback = callback
        self._losses = losses

    def on_train_begin(self, logs: Logs) -> None:
        history, callback = self.agent.history, self._callback
        self._returns = collections.deque(history.history["episode_return"], _RECENT_EPISODES)
        self._logs: Logs = dict.fromkeys(_LOGS)
        self._evaluation = history.evaluations[-1]["mean"] if history.evaluations else None
        self._episode = len(history.history["step"])
        # A rerun script has a new callback, which would replace its best file with anything.
        if self._monitor and "ModelCheckpoint" in keras_classes(callback):
            earlier = _values_so_far(history, self._monitor)
            if callback.best is None and earlier and Path(callback.filepath).exists():
                callback.best = (max if callback.mode == "max" else min)(earlier)
        callback.set_model(_Model(self.agent, self.run_info))
        callback.set_params({"epochs": logs["episodes"], "steps": None, "verbose": 0})
        callback.on_train_begin({})

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        self._returns.append(logs["episode_return"])
        is_full = len(self._returns) == _RECENT_EPISODES
        known = logs | {
            "average_return": statistics.fmean(self._returns) if is_full else None,
            "evaluation": self._evaluation,
            "loss": self._losses.latest,
        }
        self._episode, self._logs = episode, {name: known[name] for name in _LOGS}
        self._tell_epoch()

    def on_evaluation_end(self, logs: Logs) -> None:
        self._evaluation = logs["mean"]
        self._callback.on_test_begin({})
        self._callback.on_test_end({"evaluation": logs["mean"], "step": logs["step"]})

    def on_train_end(self, logs: Logs) -> None:
        is_news = self._logs["evaluation"] != self._evaluation
        self._logs["evaluation"] = self._evaluation
        if is_news and self._monitor == "evaluation":  # No episode follows the last one.
            self._tell_epoch()
        self._callback.on_train_end(dict(self._logs))

    def _tell_epoch(self) -> None:
        if all(self._logs[name] is not None for name in self._needs):
            self._callback.on_epoch_begin(self._episode, {})
            self._callback.on_epoch_end(self._episode, dict(self._logs))


def _checked_monitor(callback: Any) -> str | None:
    """The log that it acts on, if any. It is also told which way is better."""
    monitor, name = getattr(callback, "monitor", None), type(callback).__name__
    if monitor in _HIGHER_IS_BETTER and getattr(callback, "mode", None) == "auto":
        callback.mode = "max"
    is_used = getattr(callback, "save_best_only", True)
    if {"EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau"} & {*keras_classes(callback)}:
        if is_used and monitor not in _LOGS:
            raise ValueError(
                f"Expected {name}'s `monitor` to be one of {', '.join(_LOGS)}. "
                f"Received: monitor={monitor!r}"
            )
        if getattr(callback, "mode", None) == "auto" and monitor not in ("loss", "val_loss"):
            raise ValueError(f'Tell {name} which {monitor} is better: `mode="max"` or `"min"`.')
    return monitor if is_used else None


def _values_so_far(history: Any, log: str) -> list[float]:
    if log == "evaluation":
        return [logs["mean"] for logs in history.evaluations]
    returns, window = history.history["episode_return"], _RECENT_EPISODES
    if log == "average_return" and len(returns) >= window:
        return np.convolve(returns, np.ones(window) / window, "valid").tolist()
    return history.history.get(log, [])


def writes_one_file(callback: Any) -> bool:
    return bool({"CSVLogger", "ModelCheckpoint"} & {*keras_classes(callback)})


class _Model:
    """The agent's Keras model, brought up to date only when a callback reads it."""

    def __init__(self, agent: Any, run_info: RunInfo) -> None:
        self._agent, self._run_info = agent, run_info

    @property
    def stop_training(self) -> bool:
        return self._agent.stop_training

    @stop_training.setter
    def stop_training(self, value: bool) -> None:
        self._agent.stop_training = value

    @property
    def optimizer(self) -> Any:
        """For its `learning_rate`, which a callback may set."""
        return self._run_info.optimizer()

    def save(self, filepath: Any, overwrite: bool = True) -> None:
        self._agent.save(filepath)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self._agent.model(*inputs, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent.model, name)
