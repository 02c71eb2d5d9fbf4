"""Runs a benchmark one row at a time, each in a fresh process, and keeps every finished row."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
Row = dict[str, Any]


class Rows:
    """Results as JSON lines. A row that is there with the same inputs is not run again."""

    def __init__(self, file: Path, *, fresh: bool) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        text = file.read_text() if file.exists() and not fresh else ""
        whole_lines = text[: text.rfind("\n") + 1]  # A kill may have cut the last one short.
        file.write_text(whole_lines)
        self._file = file
        self._stored = [json.loads(line) for line in whole_lines.splitlines()]

    def measure(self, script: Path, inputs: Row, python: Path | str = sys.executable) -> Row:
        """The result of `script`, which takes its inputs as JSON and answers with `report`."""
        key = json.loads(json.dumps({"script": script.name, **inputs}))
        for stored in self._stored:
            if stored["inputs"] == key:
                return stored["result"]
        with tempfile.TemporaryDirectory() as scratch:
            argument = json.dumps({**inputs, "launched_at": time.time()})
            # A row may name the folder of another version of the package, to compare with.
            version = {"PYTHONPATH": inputs["checkout"]} if "checkout" in inputs else {}
            environment = os.environ | version
            subprocess.run([python, script, argument], cwd=scratch, check=True, env=environment)
            result = json.loads(Path(scratch, "result.json").read_text())
        self._stored.append({"inputs": key, "result": result})
        with self._file.open("a") as file:
            file.write(json.dumps(self._stored[-1]) + "\n")
        print(f"measured {json.dumps(inputs)}: {json.dumps(result)}", file=sys.stderr, flush=True)
        return result


def add_row_flags(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("--results", type=Path, default=HERE / "results" / f"{name}.jsonl")
    parser.add_argument("--fresh", action="store_true", help="Forget the rows measured so far.")


def inputs() -> Row:
    return json.loads(sys.argv[1])


def report(result: Row) -> None:
    Path("result.json").write_text(json.dumps(result))


def calls_per_second(call: Callable[[], object], seconds: float) -> float:
    call()
    calls, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        call()
        calls += 1
    return calls / (time.perf_counter() - started)


def print_table(header: list[str], lines: list[list[str]]) -> None:
    for cells in [header, ["---"] * len(header), *lines]:
        print(f"| {' | '.join(cells)} |")
    print()
