"""Ends every process that actors and their envs started. The reaper runs this module."""

import contextlib
import os
import sys
import time
from collections.abc import Collection

import psutil

from keras_rl_parallel.common.machine import CLOSE_SECONDS

# Set for each actor, and inherited even by children that leave its process group.
MARKER = "KRP_ACTOR"


def kill_process_tree(marker: str, groups: Collection[int] = (), variable: str = MARKER) -> None:
    """Kill all other processes whose marker starts with `marker`, or that are in `groups`."""
    for _ in range(3):  # One may start another while we look.
        doomed = _members(variable, marker, groups)
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if not doomed:
            return
        time.sleep(0.01)


def await_process_tree(
    variable: str, marker: str, seconds: float, groups: Collection[int] = ()
) -> None:
    """Give processes that are ending so long, and then kill them."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and _members(variable, marker, groups):
        time.sleep(0.1)
    kill_process_tree(marker, groups, variable)


def _members(variable: str, marker: str, groups: Collection[int]) -> list[psutil.Process]:
    # In a virtual environment on Windows, Python is a launcher's child, and would die with it.
    spared = {os.getpid(), psutil.Process().ppid()} if os.name == "nt" else {os.getpid()}

    def belongs(process: psutil.Process) -> bool:
        try:
            if process.pid in spared or process.status() == psutil.STATUS_ZOMBIE:
                return False
            in_group = hasattr(os, "getpgid") and os.getpgid(process.pid) in groups
            return in_group or process.environ().get(variable, "").startswith(marker)
        except (psutil.Error, OSError):
            return False

    return list(filter(belongs, psutil.process_iter()))


def reaper() -> None:
    """Clean up after a run that was killed outright, which closes this process's input.

    Actors do that themselves, but not one that is stuck in C code, or already dead. The input is
    the pool's marker, then each actor's pid as it starts, and its negative once it is cleared.
    """
    marker = sys.stdin.readline().strip()
    groups: set[int] = set()
    for pid in map(int, sys.stdin):
        groups = groups | {pid} if pid > 0 else groups - {-pid}
    deadline = time.monotonic() + CLOSE_SECONDS
    while time.monotonic() < deadline and any(map(_is_running, groups)):
        time.sleep(0.1)
    if marker:
        kill_process_tree(marker, groups)


def orphan_reaper() -> None:
    """For a Ray worker, which kills its own children as it exits."""
    if not (hasattr(os, "fork") and os.fork()):
        reaper()


def _is_running(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
