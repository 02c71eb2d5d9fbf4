"""How many cores and how much memory this process may really use."""

import contextlib
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

# How long an env's `close` gets before its processes are killed.
CLOSE_SECONDS = 5.0
# Options for `subprocess.Popen`, by which Ctrl-C in the terminal does not reach the child.
OWN_PROCESS_GROUP: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    OWN_PROCESS_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def has_bfloat16(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """Whether the processor multiplies in it, as AMD's do from Zen 4 and some Xeons."""
    with contextlib.suppress(OSError):
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpuinfo.read_text().split())
    return False


def allowed_cores() -> set[int]:
    """The numbers of the logical cores that this process may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    return set(affinity(0) if affinity else range(os.cpu_count() or 1))


def physical_cores() -> int:
    """The machine's, without hyperthreads, which share a core's vector units."""
    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def busy_seconds() -> float:
    """The time that the allowed cores have worked since the machine started, for any process."""
    allowed, work = allowed_cores(), ("user", "nice", "system", "irq", "softirq")
    times = [each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in allowed]
    return sum(getattr(each, kind, 0.0) for each in times for kind in work)


def usable_cores(cgroups: Path = _CGROUPS) -> int:
    """Cores left by the CPU affinity and by a container's quota."""
    cores: float = len(allowed_cores())
    quotas = [_numbers(group / "cpu.max") for group in _own_groups(cgroups)]
    quotas.append(
        _numbers(cgroups / "cpu/cpu.cfs_quota_us") + _numbers(cgroups / "cpu/cpu.cfs_period_us")
    )
    for quota in quotas:
        if len(quota) == 2:
            cores = min(cores, quota[0] / quota[1])
    return max(1, math.floor(cores))


def total_memory(cgroups: Path = _CGROUPS) -> int:
    """Bytes of memory on the machine, or a container's limit if that is lower."""
    files = [group / "memory.max" for group in _own_groups(cgroups)]
    files.append(cgroups / "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(n for file in files for n in _numbers(file))])


def free_memory() -> int:
    return min(psutil.virtual_memory().available, total_memory() - tree_memory(os.getpid()))


def tree_memory(pid: int) -> int:
    """Resident bytes of a process and its descendants."""
    return int(_tree_sum(pid, lambda process: process.memory_info().rss))


def tree_cpu_seconds(pid: int) -> float:
    return _tree_sum(pid, lambda process: sum(process.cpu_times()[:4]))


def tree_is_running(pid: int) -> bool:
    """Whether one of them is on a core or waits for one.

    Always False outside Linux, where psutil calls a sleeping process running too.
    """
    return (
        psutil.LINUX
        and _tree_sum(pid, lambda process: process.status() == psutil.STATUS_RUNNING) > 0
    )


def _tree_sum(pid: int, read: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    with contextlib.suppress(psutil.Error):  # One may end meanwhile; an estimate will do.
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            total += read(process)
    return total


def _own_groups(cgroups: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may hold the limit."""
    yield cgroups
    for line in _text(_MEMBERSHIP).splitlines():
        if line.startswith("0::"):
            group = cgroups
            for name in Path(line[3:]).parts[1:]:
                group = group / name
                yield group


def _numbers(file: Path) -> list[int]:
    """The limits in a cgroup file. No limit is written "max" or "-1", and is left out."""
    return [int(word) for word in _text(file).split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
