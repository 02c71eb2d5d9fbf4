"""One row: the slow envs benchmark's, on a Ray head and two workers of one CPU each."""

import collections
import contextlib
import json
import statistics
import sys
import time
from pathlib import Path

import psutil

from benchmarks.common import rows

sys.path.append(str(rows.ROOT / "tests/support"))
import ray_lab

PARTS = {"cluster.gateway": "gateway", "ray::Relay": "relays", "/ray/": "ray"}


def processes(lab: ray_lab.Lab) -> dict[psutil.Process, str]:
    found = {}
    for process in (each for node in lab.nodes.values() for each in node.processes()):
        with contextlib.suppress(psutil.Error, StopIteration):
            command = " ".join(process.cmdline())
            if "cluster.gateway" in command or "keras_rl_parallel" not in command:
                found[process] = next(part for sign, part in PARTS.items() if sign in command)
    return found


def cpu_seconds(parts: dict[psutil.Process, str]) -> collections.Counter[str]:
    seconds: collections.Counter[str] = collections.Counter()
    for process, part in parts.items():
        with contextlib.suppress(psutil.Error):
            seconds[part] += sum(process.cpu_times()[:2])
    return seconds


def main() -> None:
    with (
        ray_lab.Lab(cpus=1) as lab,
        lab.start(rows.BENCHMARKS / "slow_envs/row.py", sys.argv[1]) as run,
    ):
        assert run.stdout.readline() == "timing\n"
        parts = processes(lab)
        started, before = time.monotonic(), cpu_seconds(parts)
        memory = [p.memory_full_info().pss for p, part in parts.items() if part == "relays"]
        assert run.stdout.readline() == "timed\n"
        used, seconds = cpu_seconds(parts) - before, time.monotonic() - started
        run.communicate()
    rate = json.loads(Path("result.json").read_text())["steps_per_second"]
    cores = {part: round(used[part] / seconds, 3) for part in PARTS.values()}
    megabytes = round(statistics.median(memory) / 1e6)
    rows.report({"steps_per_second": rate, **cores, "relay_megabytes": megabytes})


if __name__ == "__main__":
    main()
