"""Runs a `keras.callbacks.Callback` in `fit`, with an episode as the epoch."""

import collections
import statistics
import warnings
from typing import Any

from keras_rl_parallel.callbacks.base import BuiltIn, Callback, Logs, Progress

_RECENT_EPISODES = 20
_HIGHER_IS_BETTER = ("episode_return", "average_return", "evaluation")
_LOGS = (*_HIGHER_IS_BETTER, "episode_length", "loss", "step", "actor")
_SCHEDULE = "Give the agent a Keras schedule as its `learning_rate`."
_REPLACED = {
    "TensorBoard": "Use `krp.callbacks.TensorBoard`, which is on by default.",
    "BackupAndRestore": "Pass `run_dir` and `resume=True` instead.",
    "ProgbarLogger": "Set `verbose` instead.",
    "LearningRateScheduler": _SCHEDULE,
    "ReduceLROnPlateau": _SCHEDULE,
    "SwapEMAWeights": "Leave it out.",
}


def _keras_classes(callback: Any) -> list[str]:
    """By name, so that checking arguments does not import Keras."""
    return [
        base.__name__ for base in type(callback).__mro__ if base.__module__.startswith("keras.")
    ]


def is_keras_callback(callback: Any) -> bool:
    return "Callback" in _keras_classes(callback)


class Losses(BuiltIn):
    """Internal: the latest loss, which only built-in callbacks are told."""

    latest: float | None = None

    def _on_progress(self, progress: Progress) -> None:
        self.latest = progress.scalars.get("learner/loss", self.latest)


class FromKeras(Callback):
    """Internal. A log that is not known yet is None, as `CSVLogger` keeps its first columns."""

    def __init__(self, callback: Any, losses: Losses, *, evaluates: bool) -> None:
        name = type(callback).__name__
        for replaced in _REPLACED.keys() & _keras_classes(callback):
            raise ValueError(f"Keras's {name} does not work here. {_REPLACED[replaced]}")
        needs_monitor = getattr(callback, "save_best_only", True)
        self._monitor = getattr(callback, "monitor", None) if needs_monitor else None
        is_stock = {"EarlyStopping", "ModelCheckpoint"} & {*_keras_classes(callback)}
        if is_stock and self._monitor not in (None, *_LOGS):
            raise ValueError(
                f"Expected {name}'s `monitor` to be one of {', '.join(_LOGS)}. "
                f"Received: monitor={self._monitor!r}"
            )
        if self._monitor == "evaluation" and not evaluates:
            raise ValueError(f"{name} monitors evaluations, so `eval_every` cannot be None.")
        if _has_batch_hooks(callback):
            warnings.warn(
                f"{name} has hooks for batches, which are never called: updates run in compiled "
                "blocks. Use those for epochs, which are episodes here.",
                stacklevel=1,
            )
        if self._monitor in _HIGHER_IS_BETTER and getattr(callback, "mode", None) == "auto":
            callback.mode = "max"
        self._callback = callback
        self._losses = losses

    def on_train_begin(self, logs: Logs) -> None:
        history = self.agent.history
        self._returns = collections.deque(history.history["episode_return"], _RECENT_EPISODES)
        self._evaluation = history.evaluations[-1]["mean"] if history.evaluations else None
        self._logs: Logs = {}
        self._callback.set_model(_Model(self.agent))
        self._callback.set_params({"epochs": logs["episodes"], "steps": None, "verbose": 0})
        self._callback.on_train_begin({})

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        self._returns.append(logs["episode_return"])
        known = logs | {
            "average_return": statistics.fmean(self._returns),
            "evaluation": self._evaluation,
            "loss": self._losses.latest,
        }
        self._logs = {name: known[name] for name in _LOGS}
        if self._logs.get(self._monitor or "", 0) is not None:
            self._callback.on_epoch_begin(episode, {})
            self._callback.on_epoch_end(episode, dict(self._logs))

    def on_evaluation_end(self, logs: Logs) -> None:
        self._evaluation = logs["mean"]
        self._callback.on_test_end({"evaluation": logs["mean"], "step": logs["step"]})

    def on_train_end(self, logs: Logs) -> None:
        self._callback.on_train_end(self._logs | {"evaluation": self._evaluation})


def _has_batch_hooks(callback: Any) -> bool:
    if "ModelCheckpoint" in _keras_classes(callback):
        return callback.save_freq != "epoch"
    hooks = [f"on_{phase}batch_{end}" for phase in ("", "train_") for end in ("begin", "end")]
    modules = [getattr(getattr(callback, hook), "__module__", None) or "" for hook in hooks]
    return not all(module.startswith("keras.") for module in modules)


class _Model:
    """The agent's Keras model, brought up to date only when a callback reads it."""

    def __init__(self, agent: Any) -> None:
        self._agent = agent

    @property
    def stop_training(self) -> bool:
        return self._agent.stop_training

    @stop_training.setter
    def stop_training(self, value: bool) -> None:
        self._agent.stop_training = value

    def save(self, filepath: Any, overwrite: bool = True) -> None:
        self._agent.save(filepath)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self._agent.model(*inputs, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent.model, name)
