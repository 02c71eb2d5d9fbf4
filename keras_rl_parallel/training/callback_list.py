"""Checks the callbacks that the user gives, adds the built-in ones, and calls them all."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from keras_rl_parallel.callbacks import BestModels, Callback, TensorBoard
from keras_rl_parallel.callbacks.base import BuiltInCallback, Logs, Progress, RunInfo
from keras_rl_parallel.callbacks.display import Display, FlatReturnsWarning
from keras_rl_parallel.callbacks.episode_log import EpisodeLog
from keras_rl_parallel.callbacks.from_keras import (
    FromKeras,
    Losses,
    is_keras_callback,
    keras_classes,
)
from keras_rl_parallel.envs.object_graph import names_in
from keras_rl_parallel.networks.weights import Snapshot
from keras_rl_parallel.training.env_watch import EnvWatch
from keras_rl_parallel.training.options import FitOptions
from keras_rl_parallel.training.session import Interrupts

# A Keras callback may also serve `predict`, which no run calls.
_HOOK = re.compile(r"_?on_(?!predict)")
_OURS = tuple(name for name in vars(Callback) if name.startswith("on_"))
_OF_KERAS = (
    *("on_train_begin", "on_epoch_begin", "on_epoch_end"),
    *("on_test_begin", "on_test_end", "on_train_end"),
)


def checked_callbacks(given: Iterable[Callback] | Callback | None) -> list[Callback]:
    callbacks = list(given) if isinstance(given, Iterable) else [given] if given else []
    for callback in callbacks:
        if not (isinstance(callback, Callback) or is_keras_callback(callback)):
            raise TypeError(
                "Expected each of `callbacks` to be an instance of "
                f"`krp.callbacks.Callback` or `keras.callbacks.Callback`. Received: {callback!r}"
            )
        refuse_unknown_hooks(callback)
    return callbacks


class CallbackList:
    """A run's callbacks. A user's own may take long, so Ctrl-C is let into it.

    Attributes:
        env_watch: Passes on what the user's callbacks change in the env, if it is set.
    """

    run_info: RunInfo

    def __init__(self, given: Any, options: FitOptions, agent: Any, interrupts: Interrupts) -> None:
        self.agent = agent
        self.env_watch: EnvWatch | None = None
        has_folder, evaluates = options.run_dir is not None, options.eval_every is not None
        callbacks, losses = checked_callbacks(given), Losses()
        users = [
            FromKeras(each, losses, evaluates=evaluates) if is_keras_callback(each) else each
            for each in callbacks
        ]
        self.restores_weights = any(getattr(c, "restore_best_weights", False) for c in callbacks)
        own = [each for each in users if not isinstance(each, BuiltInCallback)]
        self.has_users = bool(own)
        self.changes_before_training = _overrides(own, "on_train_begin")
        self._users_see_progress = _overrides(own, "on_progress")
        self.wants_clips = any(isinstance(each, TensorBoard) and each.clips for each in users)
        best = [callback for callback in users if isinstance(callback, BestModels)]
        if len(best) > 1:
            raise ValueError("Pass one `BestModels`: a run has a single best/ folder.")

        # Whatever saves work comes first, so that a user's failing callback cannot prevent it.
        self._all: list[Callback] = [*best, FlatReturnsWarning(), losses]
        if options.keep_best and not best:
            self._all.insert(0, BestModels(options.keep_best))
        if has_folder:
            self._all.append(EpisodeLog())
            if options.tensorboard and not any(isinstance(c, TensorBoard) for c in users):
                self._all.append(TensorBoard())
        self._all += [callback for callback in users if not isinstance(callback, BestModels)]
        if options.verbose:
            self._all.append(Display(options.verbose))

        for callback in self._all:
            callback.check_run(has_folder=has_folder, evaluates=evaluates)
        self._begun: list[Callback] = []
        self._guards: list[contextlib.AbstractContextManager[None]] = [
            contextlib.nullcontext() if isinstance(each, BuiltInCallback) else interrupts
            for each in self._all
        ]
        self._has_called_users = False

    @property
    def should_stop(self) -> bool:
        return bool(self.agent.stop_training)

    def set_run(self, info: RunInfo) -> None:
        self.run_info = info
        for callback in self._all:
            callback.agent = self.agent
            callback.set_run(info)

    @contextlib.contextmanager
    def calling(self, weights: Snapshot) -> Iterator[None]:
        """Wrap calls of the hooks that are about these weights, and that may change the env."""
        self.run_info.weights, self._has_called_users = weights, self.has_users
        with self.env_watch.around_callbacks() if self.env_watch else contextlib.nullcontext():
            yield

    def watch_env(self, *, now: bool = False) -> None:
        if self.env_watch:
            self.env_watch.look(now=now)

    def take_user_calls(self) -> bool:
        """Whether a callback of the user's has run since the last time that this was asked."""
        has_called, self._has_called_users = self._has_called_users, False
        return has_called

    def on_train_begin(self, logs: Logs) -> None:
        for callback, guard in zip(self._all, self._guards, strict=True):
            with guard:
                callback.on_train_begin(dict(logs))
            self._begun.append(callback)

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        for callback, guard in zip(self._all, self._guards, strict=True):
            with guard:
                callback.on_episode_end(episode, logs)

    def on_evaluation_end(self, logs: Logs) -> None:
        for callback, guard in zip(self._all, self._guards, strict=True):
            with guard:
                callback.on_evaluation_end(dict(logs))

    def on_progress(self, progress: Progress) -> None:
        weights = self.run_info.weights
        with self.calling(weights) if self._users_see_progress else contextlib.nullcontext():
            for callback in self._all:
                callback.on_progress(progress)

    def on_checkpoint(self) -> None:
        for callback in self._begun:
            callback.on_checkpoint()

    def on_finished_run(self) -> None:
        for callback in self._all:
            callback.on_finished_run()

    def on_train_end(self, logs: Logs) -> None:
        """Every callback that began gets to end, even if an earlier one raises."""
        with contextlib.ExitStack() as stack:
            for callback in reversed(self._begun):
                stack.callback(callback.on_train_end, dict(logs))


def _overrides(callbacks: list[Callback], hook: str) -> bool:
    return any(getattr(type(each), hook) is not getattr(Callback, hook) for each in callbacks)


def refuse_unknown_hooks(callback: Any) -> None:
    """Refuse a hook that would never be called. A method that the callback calls is no hook."""
    real = _OF_KERAS if is_keras_callback(callback) else _OURS
    classes = [
        base
        for base in type(callback).__mro__
        if not base.__module__.startswith(("keras.", "keras_rl_parallel."))
    ]
    members = {name: value for each in [*classes, callback] for name, value in vars(each).items()}
    codes = {name: getattr(value, "__code__", None) for name, value in members.items()}
    # Calling the method of the same name, by `super()`, is no use of it.
    used = {
        other
        for name, code in codes.items()
        for other in (names_in(code) if code else ())
        if other != name
    }
    unknown = [
        name
        for name, value in members.items()
        if _HOOK.match(name) and callable(value) and name not in (*real, *used)
    ]
    if "LambdaCallback" in keras_classes(callback):  # It keeps its functions as `_on_epoch_end`.
        unknown = [name.lstrip("_") for name in unknown if name.lstrip("_") not in real]
    if "ModelCheckpoint" in keras_classes(callback) and callback.save_freq != "epoch":
        unknown.append("save_freq")
    if unknown:
        raise ValueError(
            f"{type(callback).__name__} has `{unknown[0]}`, which would never be called: steps are "
            "taken in other processes, and updates run in compiled blocks. The hooks are "
            f"{', '.join(real)}." + " An epoch is an episode." * (real is _OF_KERAS)
        )
