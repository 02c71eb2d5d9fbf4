"""Trains a first agent or runs the quick tests, after making a virtual environment if it must."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
QUICK_TESTS = ["-m", "smoke or not (integration or slow)"]
IN_PARALLEL = ["--numprocesses", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
# The extra that each task needs, and its arguments for Python.
TASKS = {
    "install": ("", ["-c", "pass"]),
    "train": ("", ["-m", "keras_rl_parallel", "train", "CartPole-v1"]),
    "test": ("dev", ["-m", "pytest", *IN_PARALLEL, *QUICK_TESTS]),
}


def run(*command: str | Path) -> None:
    process = subprocess.Popen(command, cwd=ROOT)
    while process.returncode is None:
        try:
            process.wait()
        except KeyboardInterrupt:  # The child has had it too, and may be writing a checkpoint.
            continue
    if process.returncode:
        sys.exit(process.returncode)


def installed_python(venv: Path, extra: str) -> Path:
    python = venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp = venv / (f"installed-{extra}" if extra else "installed")
    if not stamp.exists() or stamp.stat().st_mtime < (ROOT / "setup.cfg").stat().st_mtime:
        print(f"Installing into {venv}, which takes a few minutes.", flush=True)
        if not (venv / "installed").exists():
            run(sys.executable, "-m", "venv", venv)
        run(
            python, "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]" if extra else "."
        )
        (venv / "installed").touch()
        stamp.touch()
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv", help="Default: .venv")
    arguments = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(
            "Python 3.11 or later is needed. Run this with one, as in: python3.12 quickstart.py"
        )
    extra, command = TASKS[arguments.task]
    run(installed_python(arguments.venv.absolute(), extra), *command)


if __name__ == "__main__":
    main()
