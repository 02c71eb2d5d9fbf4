"""Ends every process that an actor's envs started."""

import contextlib
import os
from collections.abc import Mapping

import psutil

# Set for each actor, and inherited even by children that leave its process group.
MARKER = "KRP_ACTOR"


def kill_families(markers_by_pid: Mapping[int, str]) -> None:
    """Kill all other processes in these actors' groups or with their markers."""
    markers = set(markers_by_pid.values())
    doomed = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            in_group = hasattr(os, "getpgid") and os.getpgid(process.pid) in markers_by_pid
            if process.pid != os.getpid() and (
                in_group or process.environ().get(MARKER) in markers
            ):
                doomed.append(process)
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
