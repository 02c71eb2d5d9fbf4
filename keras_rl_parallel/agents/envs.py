"""`agent.envs`: the way to a run's copies of its env."""

import contextlib
import difflib
import pickle
from typing import Any

from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.envs.edits import Edit
from keras_rl_parallel.envs.indices import IndexLease
from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.training.run import Run


class Envs:
    """Reaches every training copy of the env, in a callback or between calls of `fit`.

    Evaluation follows the changes unless it has an `eval_env`. The best model is then scored again,
    so that one from an easier level does not stay the best.
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute of each copy, from its next episode on. Later copies get it too."""
        self._record(self._new_edit(name, value, is_call=False))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each copy now, or read an attribute. Returns a list of the results.

        A call that changes an attribute is repeated on later copies. Between calls of `fit` no copy
        is running, so one is made for the call.
        """
        edit = self._new_edit(name, (args, kwargs), is_call=True)
        results = []
        if self._run.live_envs:
            replies = self._run.live_envs.pool.call_envs(edit)
            for error in filter(None, (reply.error for reply in replies)):
                raise EnvError(error)
            results = [pickle.loads(each) for reply in replies for each in reply.pickled_results]
            edit = next((reply.edit for reply in replies if reply.edit.effects), edit)
        if not results:  # Also where the one copy has made way for an `eval_env`.
            results, edit = self._call_new_copy(edit)
        if edit.effects:
            self._record(edit)
        return results

    @property
    def _env(self) -> InspectedEnv:
        return self._run.require_env("envs")

    def _new_edit(self, name: str, value: Any, *, is_call: bool) -> Edit:
        if not isinstance(name, str):
            raise TypeError(f"Expected the name of an attribute or method. Received: {name!r:.100}")
        if (known := self._env.member_names) and name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean `{close[0]}`?" if close else "Define it in the env's class."
            raise AttributeError(f"The env {self._env.source.name} has no `{name}`. {advice}")
        try:
            return self._env.source.edits.new(name, value, is_call=is_call)
        except Exception as error:
            raise ValueError(
                f"What was given for `{name}` cannot be copied to the envs ({error}). Pass plain "
                "values, and let the env open its own connections and files."
            ) from None

    def _call_new_copy(self, edit: Edit) -> tuple[list[Any], Edit]:
        with contextlib.ExitStack() as undo:
            undo.callback((lease := IndexLease()).release)
            env = self._env.source.make(*lease.take(1), limit=None, place="this process")
            undo.callback(env.close)
            return env.call(edit)

    def _record(self, edit: Edit) -> None:
        log, live = self._env.source.edits, self._run.live_envs
        earlier = log.digest
        log.add(edit)
        if live:
            live.pool.edit_envs(edit)
            if log.digest != earlier:
                live.on_change()
