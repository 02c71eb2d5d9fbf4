"""`krp status` and `krp stop`. They read a run's folder, and never load TensorFlow."""

import argparse
import time
from typing import Any

from keras_rl_parallel.common.console import say
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.text import gist, printable
from keras_rl_parallel.io.files import read_journal
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.io.run_lock import read_status, request_stop
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.views import screen
from keras_rl_parallel.sweeps.views.leaderboard import title_of
from keras_rl_parallel.training.checkpoint import newest_description

_RECENT_FAULTS = 5
_ROWS_PER_ENV = 20
_STOP_SECONDS = 120


def add_status_and_stop(commands: Any) -> None:
    for name, run, help in [
        ("status", _status, "Show how a run or a sweep is doing."),
        ("stop", _stop, "Make a run or a sweep checkpoint and end, and wait until it has."),
    ]:
        parser = commands.add_parser(name, help=help, description=help)
        parser.add_argument("run_dir", metavar="RUN_DIR", help="The folder of a run or a sweep.")
        parser.set_defaults(run=run, parser=parser)


def _read(folder: RunFolder) -> dict[str, Any]:
    if (status := read_status(folder)) is None:
        raise RunError(
            f"{folder.path} holds no run. Pass the folder that has config.json or sweep.json."
        )
    return status


def _status(arguments: argparse.Namespace) -> None:
    folder = RunFolder.at(arguments.run_dir)
    status = _read(folder)
    detail = {
        "running": f"process {status.get('pid')}",
        "dead": f"last heard of {_when(status.get('time'))}; go on with --resume or resume=True",
        "failed": gist(status.get("error") or ""),
    }.get(status["state"], status.get("stop_reason"))
    say(f"state: {status['state']}" + (f" ({detail})" if detail else ""))
    if (sweep := SweepFolder(folder)).holds_sweep:
        if record := sweep.read():
            say(printable(title_of(record)))
            running = status.get("running", []) if status["state"] == "running" else []
            screen.show(record, running, _ROWS_PER_ENV)
        return
    if "step" in status:
        counts = f"step {status['step']:,}, {status['episodes']:,} episodes"
        say(f"progress: {status['fraction']:.0%}, {counts}")
    for best in status.get("best", []):
        if best["score"] is not None:
            monitor = best["monitor"].replace("_", " ")
            say(f"best: {monitor} {best['score']:.6g} at step {best['step']:,}")
    if verdict := status.get("verdict"):
        say(f"verdict: {printable(verdict)}")
    saved = newest_description(folder)
    say("checkpoint: " + (f"step {saved['history']['steps']:,}" if saved else "none yet"))
    faults = read_journal(folder.faults)
    say(f"faults: {len(faults):,}")
    for fault in faults[-_RECENT_FAULTS:]:
        say(f"  {_when(fault['time'])}, step {fault['step']:,}: {gist(fault['message'])}")


def _stop(arguments: argparse.Namespace) -> None:
    folder = RunFolder.at(arguments.run_dir)
    if (state := _read(folder)["state"]) != "running":
        print(f"Nothing to stop: the run's state is {state}.")
        return
    request_stop(folder)
    deadline = time.monotonic() + _STOP_SECONDS
    while (status := _read(folder))["state"] == "running":
        if time.monotonic() > deadline:
            raise RunError(
                f"The run has not stopped after {_STOP_SECONDS} s, as it is inside a callback or "
                f"an env in its own process. It will when that returns; `kill {status.get('pid')}` "
                "makes it checkpoint and end now."
            )
        time.sleep(0.1)
    _status(arguments)


def _when(seconds: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds)) if seconds else "never"
