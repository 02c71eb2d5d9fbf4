"""Notices what the user's callbacks change in their env and `eval_env`."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator

from keras_rl_parallel.actors.messages import EnvChanges
from keras_rl_parallel.envs.changes import Change, EnvSnapshot, name_of
from keras_rl_parallel.envs.object_graph import Route
from keras_rl_parallel.envs.source import InspectedEnv

_SHARE_OF_TIME = 0.05


class EnvWatch:
    """Comparing a large env takes time, so it is put off where that changes no result."""

    def __init__(
        self,
        envs: tuple[InspectedEnv, InspectedEnv | None],
        on_change: Callable[[EnvChanges, list[bool]], None],
        *,
        is_stepped_here: bool,
        may_use_clock: bool,
    ) -> None:
        """`on_change` is also told, for each env, whether the change may be one of its task."""
        self._envs = envs
        self._on_change = on_change
        self._is_stepped_here = is_stepped_here  # Then it also changes between callbacks.
        self._may_put_off = may_use_clock and not is_stepped_here
        self._snapshots: list[EnvSnapshot] = []
        self._may_have_changed = False
        self._due_at = 0.0
        self._unsent: set[str] = set()

    @contextlib.contextmanager
    def around_callbacks(self) -> Iterator[None]:
        if self._is_stepped_here or not self._snapshots:
            self._snapshots = self._take_snapshots()
        yield
        self._may_have_changed = True
        self.look()

    def look(self, *, now: bool = False) -> None:
        started = time.monotonic()
        if not self._may_have_changed or (self._may_put_off and not now and started < self._due_at):
            return
        earlier, self._snapshots, self._may_have_changed = (
            self._snapshots,
            self._take_snapshots(),
            False,
        )
        changes, alters_task = [], []
        for before, after in zip(earlier, self._snapshots, strict=True):
            routes = after.differences_from(before)
            changes.append(self._changes_at(routes, before, after))
            alters_task.append(not all(after.is_bookkeeping(route, before) for route in routes))
        if any(changes) or any(alters_task):
            self._on_change(EnvChanges(*changes), alters_task)
        self._due_at = started + (time.monotonic() - started) / _SHARE_OF_TIME

    def _take_snapshots(self) -> list[EnvSnapshot]:
        return [EnvSnapshot(env.source.recipe) for env in self._envs if env]

    def _changes_at(
        self, routes: list[Route], before: EnvSnapshot, after: EnvSnapshot
    ) -> tuple[Change, ...]:
        changes = []
        for route in routes:
            try:
                changes.append(after.change_at(route, before))
            except Exception as error:
                is_harmless = self._is_stepped_here or after.is_bookkeeping(route, before)
                if not is_harmless and (name := name_of(route)) not in self._unsent:
                    self._unsent.add(name)
                    warnings.warn(
                        f"A callback has set the env's `{name}` to something that cannot be "
                        f"pickled ({error}), so copies in other processes keep their own.",
                        stacklevel=1,
                    )
        return tuple(changes)
