"""The calling process's side of a run whose actors follow a loop of the user's own."""

from collections.abc import Callable
from typing import Any, Protocol

from keras_rl_parallel.actors.messages import Report


class Agenda(Protocol):
    """The learner's work, which it does in the order of asking."""

    def request(self, updates: int) -> None: ...

    def then(self, job: Callable[[], None]) -> None:
        """Run `job` in the learner's thread, after the updates requested so far."""


class ScriptHost(Protocol):
    def script(self) -> bytes:
        """A pickled function that takes an `actors.script.Link`."""

    def users_code(self) -> object:
        """What the script holds of the user's own, for finding the files that it needs."""

    def take(self, report: Report, agenda: Agenda) -> None:
        """Act on a report, whose steps are in the replay already."""

    def get_state(self) -> Any:
        """JSON for a checkpoint."""

    def set_state(self, state: Any) -> None: ...


def share_out(episodes: int, actors: int) -> list[int]:
    """No share is empty, unless there are no episodes."""
    actors = max(1, min(actors, episodes))
    return [len(range(actor, episodes, actors)) for actor in range(actors)]
