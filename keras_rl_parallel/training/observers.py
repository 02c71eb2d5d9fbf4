"""Chooses a run's callbacks and calls them."""

import contextlib
from collections.abc import Iterable
from typing import Any

from keras_rl_parallel.callbacks import BestModels, Callback, TensorBoard
from keras_rl_parallel.callbacks.base import BuiltIn, Logs, Progress, RunView
from keras_rl_parallel.callbacks.display import Display
from keras_rl_parallel.callbacks.episode_log import EpisodeLog
from keras_rl_parallel.callbacks.flat_returns import FlatReturnsWarning
from keras_rl_parallel.callbacks.from_keras import FromKeras, Losses, is_keras_callback
from keras_rl_parallel.callbacks.hooks import refuse_unknown_hooks
from keras_rl_parallel.training.interrupts import Interrupts
from keras_rl_parallel.training.options import FitOptions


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


class Observers:
    """A user's callback may take long, so Ctrl-C is let into it."""

    def __init__(
        self,
        given: Iterable[Callback] | Callback | None,
        options: FitOptions,
        interrupts: Interrupts,
    ) -> None:
        has_folder, evaluates = options.run_dir is not None, options.eval_every is not None
        callbacks, losses = checked_callbacks(given), Losses()
        users = [
            FromKeras(each, losses, evaluates=evaluates) if is_keras_callback(each) else each
            for each in callbacks
        ]
        self.restores_weights = any(getattr(c, "restore_best_weights", False) for c in callbacks)
        self.has_users = not all(isinstance(each, BuiltIn) for each in users)
        self.changes_before_training = any(
            type(each).on_train_begin is not Callback.on_train_begin
            for each in callbacks
            if not isinstance(each, BuiltIn)
        )
        self.is_trial = any(isinstance(each, BuiltIn) and each._is_of_a_sweep for each in users)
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

        self._built_in = [callback for callback in self._all if isinstance(callback, BuiltIn)]
        for callback in self._built_in:
            callback._check_run(has_folder=has_folder, evaluates=evaluates)
        self._begun: list[Callback] = []
        self._guarded: list[tuple[Callback, contextlib.AbstractContextManager[None]]] = [
            (callback, contextlib.nullcontext() if isinstance(callback, BuiltIn) else interrupts)
            for callback in self._all
        ]

    def begin(self, agent: Any, run: RunView, logs: Logs) -> None:
        for callback, guard in self._guarded:
            callback.agent = agent
            if isinstance(callback, BuiltIn):
                callback._run = run
            with guard:
                callback.on_train_begin(dict(logs))
            self._begun.append(callback)

    def repair(self, agent: Any, run: RunView) -> None:
        for callback in self._built_in:
            callback.agent, callback._run = agent, run
            callback._repair()

    def episode(self, episode: int, logs: Logs) -> None:
        for callback, guard in self._guarded:
            with guard:
                callback.on_episode_end(episode, logs)

    def evaluation(self, logs: Logs) -> None:
        for callback, guard in self._guarded:
            with guard:
                callback.on_evaluation_end(dict(logs))

    def progress(self, progress: Progress) -> None:
        for callback in self._built_in:
            callback._on_progress(progress)

    def flush(self) -> None:
        for callback in self._built_in:
            callback._flush()

    def end(self, logs: Logs) -> None:
        """Every callback that began gets to end, even if an earlier one raises."""
        with contextlib.ExitStack() as stack:
            for callback in reversed(self._begun):
                stack.callback(callback.on_train_end, dict(logs))
