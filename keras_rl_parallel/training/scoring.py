"""Keeps a run's scores comparable: when the env or the episode cap changes, it scores again."""

import warnings

from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.envs.identity import note_stepped
from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.networks.weights import Snapshot
from keras_rl_parallel.training.state import RunState, ScoredOn


def is_finished_on(state: RunState, env: InspectedEnv, eval_env: InspectedEnv | None) -> bool:
    """Whether a finished run's scores surely hold for this env. Another kind is a RunError."""
    if (stored := state.scored_on) is None or env.source.target is None:
        return True
    now = env.identity()
    if not stored.env:  # Format 1 has only a name.
        return stored.kind == (eval_env or env).source.name
    if stored.kind != now.kind:
        raise RunError(
            f"The run in {state.history.run_dir} has spent its budget on {stored.kind}, and this "
            f"env is {now.kind}. Choose another `run_dir`, or raise the budget to train on here."
        )
    if now.digest != stored.began_on and stored.arguments != now.arguments:
        warnings.warn(
            f"The run in {state.history.run_dir} has spent its budget on {now.kind} with other "
            "arguments. Choose another `run_dir`, or raise the budget to train on with these.",
            stacklevel=1,
        )
    is_same_eval_env = not eval_env or eval_env.identity().digest == stored.eval_env
    return is_same_eval_env and now.digest in (stored.began_on, stored.env)


class Scoring:
    """For one call of `fit`. Each change begins a new version of the terms of evaluation."""

    def __init__(
        self, state: RunState, env: InspectedEnv, eval_env: InspectedEnv | None, *, evaluates: bool
    ) -> None:
        self.version = 0
        self._state = state
        self._env, self._eval_env, self._evaluates = env, eval_env if evaluates else None, evaluates
        self._ranked_version = self._rescored_version = 0
        now, stored = env.identity(), state.scored_on
        for_evaluation = self._eval_env.identity().digest if self._eval_env else ""
        self._terms = terms = ScoredOn(
            now.kind, now.arguments, now.digest, now.digest, for_evaluation
        )
        state.scored_on = terms
        if stored is None:
            state.ranking.env = self._digest
            if self._eval_env:
                self._forget_baseline()
            return
        terms.cap = stored.cap
        terms.eval_env = terms.eval_env if evaluates else stored.eval_env
        if not stored.env:
            is_same = stored.kind == (eval_env or env).source.name or not evaluates
        elif terms.eval_env or stored.eval_env:
            is_same = terms.eval_env == stored.eval_env
        else:
            is_same = now.digest == stored.env
        # After a kill, the folder's best models may be newer than the checkpoint.
        known = [None, stored.env, stored.eval_env]
        if is_same and state.ranking.env in known and not stored.is_outdated:
            state.ranking.env = self._digest
        else:
            self._change()

    @property
    def has_changed(self) -> bool:
        """Whether the best models have yet to be sent to be scored on the present terms."""
        return self._rescored_version != self.version

    def take_models_to_rescore(self, most: int | None) -> list[Snapshot]:
        self._rescored_version = self.version
        self._forget_baseline()
        return [candidate.snapshot for candidate in self._state.ranking.candidates[:most]]

    def set_cap(self, cap: int, *, has_grown: bool) -> None:
        """A cap that has only grown changes nothing if no evaluation has reached the old one."""
        was_reached = any(logs["capped"] for logs in self._state.history.evaluations)
        if self._terms.cap not in (None, cap) and (was_reached or not has_grown):
            self._change()
        self._terms.cap = cap

    def admit(self, version: int) -> None:
        """Call before a model is ranked by an evaluation that began on this version."""
        if version != self._ranked_version:
            self._ranked_version = version
            self._restart_ranking()
        self._terms.is_outdated = version != self.version

    def follow(self, alters_task: list[bool]) -> None:
        """After a callback has changed something, for the env and for any `eval_env`."""
        terms, digest = self._terms, self._env.identity().digest
        if alters_task[0]:
            terms.env = digest
        else:
            note_stepped(terms.env, digest)
        if self._eval_env and alters_task[-1]:
            terms.eval_env = self._eval_env.identity().digest
        if (self._eval_env and alters_task[-1]) if terms.eval_env else alters_task[0]:
            self._change()

    def note_stepped(self) -> None:
        """Call once envs that ran in this process are closed."""
        note_stepped(self._terms.env, self._env.identity().digest)
        if self._eval_env:
            note_stepped(self._terms.eval_env, self._eval_env.identity().digest)

    @property
    def _digest(self) -> str:
        return self._terms.eval_env or self._terms.env

    def _change(self) -> None:
        if self._evaluates:
            self.version += 1
            self._terms.is_outdated = True
        elif self._terms.eval_env:
            self._terms.is_outdated = True  # Until a later call evaluates.
        else:
            self._restart_ranking()
            self._forget_baseline()

    def _restart_ranking(self) -> None:
        self._state.ranking.restart(self._digest, len(self._state.history.history["step"]))

    def _forget_baseline(self) -> None:
        self._state.baseline.forget()
        self._state.history.baseline = None
