"""An actor in a process of its own, as the run sees it."""

import pickle
import re
from collections.abc import Callable
from pathlib import Path

from keras_rl_parallel.actors.messages import Command, Failure, Pulse, Setup
from keras_rl_parallel.common.machine import CLOSE_SECONDS
from keras_rl_parallel.processes.child import Ending, Listener, Site
from keras_rl_parallel.processes.launch import THREAD_VARIABLES, Launch

_NOT_THE_USERS = re.compile(
    r'keras_rl_parallel.(actors|common|compat|envs|processes).[\w/\\]+\.py"|\Wthreading\.py"|'
    r'File "<string>"|Thread 0x|Extension modules:'
)
_LAUNCH = Launch(
    "actors.entry",
    defaults={
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "PYTHONHASHSEED": "0",  # An env that iterates over a set must repeat in sync mode.
    },
    overrides={
        **dict.fromkeys([*THREAD_VARIABLES, "TF_NUM_INTEROP_THREADS"], "1"),
        "CUDA_VISIBLE_DEVICES": "-1",
    },
)


class ProcessActor:
    def __init__(
        self, setup: Setup, post: Callable[[object], None], log: Path | None, site: Site
    ) -> None:
        self.signs_of_life = 0
        self.is_starting = True
        self._hung_for: float | None = None
        self._number = setup.actor
        self._post = post
        self._last_pulse: Pulse | None = None
        self._dismissed = False
        self.child = site.start(setup.actor, _LAUNCH, Listener(self._hear, self._report_end), log)
        self.child.send(setup)

    def send(self, command: Command) -> None:
        self.child.send(command)

    def dismiss(self) -> None:
        """Ask it to close its envs and exit."""
        self._dismissed = True
        self.child.dismiss()

    def kill_as_hung(self, seconds: float) -> None:
        self._hung_for = seconds
        self.child.kill(show_stack=True)

    def retire(self) -> None:
        """End an actor and its children. It may take seconds."""
        self.dismiss()
        self.child.wait(CLOSE_SECONDS)
        self.child.clear()

    def _hear(self, payload: bytes) -> None:
        message = pickle.loads(payload)
        if not isinstance(message, Pulse):
            self.signs_of_life += 1
            self._post(message)
        elif message != self._last_pulse or message.phase == "idle":
            self.is_starting, self._last_pulse = message.phase == "starting", message
            self.signs_of_life += 1

    def _report_end(self, ending: Ending) -> None:
        if self._dismissed:
            return
        how = ending.describe("the env")
        if self._hung_for is not None and not ending.lost_because:
            how = (
                f"hung for {self._hung_for:.0f} s and was killed. If the env is only slow, "
                "raise `step_timeout`"
            )
        tail = "\n".join(filter(_is_users, ending.last_output.splitlines()))
        output = f" Its last output:\n\n{tail}" if tail else ""
        self._post(Failure(f"Actor {self._number} {how}.{output}", bool(ending.lost_because)))


def _is_users(line: str) -> bool:
    """Of a dump of all stacks, only the user's frames say anything."""
    return bool(line) and not _NOT_THE_USERS.search(line)
