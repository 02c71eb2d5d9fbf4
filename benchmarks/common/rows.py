"""Runs a benchmark one row at a time, each in a fresh process, and keeps every finished row."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

BENCHMARKS = Path(__file__).resolve().parents[1]
ROOT = BENCHMARKS.parent
Row = dict[str, Any]


class Rows:
    """Results as JSON lines. A row is run again only if its inputs or its code have changed."""

    def __init__(self, file: Path, *, fresh: bool) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        text = file.read_text() if file.exists() and not fresh else ""
        whole_lines = text[: text.rfind("\n") + 1]  # A kill may have cut the last one short.
        file.write_text(whole_lines)
        self._file = file
        self._stored = [json.loads(line) for line in whole_lines.splitlines()]

    def measure(self, script: Path, inputs: Row, python: Path | str = sys.executable) -> Row:
        """The result of `script`, which takes its inputs as JSON and answers with `report`."""
        code = [script, *BENCHMARKS.glob("*/*.py"), *ROOT.glob("examples/*.py")]
        package = Path(inputs.get("checkout", ROOT))  # Another version's folder, to compare with.
        if python == sys.executable:  # A peer has another Python, and runs nothing of ours.
            code += package.glob("keras_rl_parallel/**/*.py")
        key = json.loads(json.dumps({"script": script.name, "code": digest(code), **inputs}))
        for stored in self._stored:
            if stored["inputs"] == key:
                return stored["result"]
        with tempfile.TemporaryDirectory() as scratch:
            argument = json.dumps({**inputs, "launched_at": time.time()})
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [package, ROOT]))}
            subprocess.run([python, script, argument], cwd=scratch, check=True, env=environment)
            result = json.loads(Path(scratch, "result.json").read_text())
        self._stored.append({"inputs": key, "result": result})
        with self._file.open("a") as file:
            file.write(json.dumps(self._stored[-1]) + "\n")
        print(f"measured {json.dumps(inputs)}: {json.dumps(result)}", file=sys.stderr, flush=True)
        return result


def digest(files: list[Path]) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(files))).hexdigest()[:16]


def add_row_flags(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("--results", type=Path, default=BENCHMARKS / "results" / f"{name}.jsonl")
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
