import runpy
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, write

Rows = runpy.run_path(str(ROOT / "benchmarks/common/rows.py"))["Rows"]


ROW = """
    import json, pathlib, sys
    given = json.loads(sys.argv[1])
    with open(pathlib.Path(__file__).with_name("calls"), "a") as calls:
        calls.write(str(given["x"]))
    pathlib.Path("result.json").write_text(json.dumps({"inverse": 1 / given["x"]}))
"""


def test_benchmark_resumes_after_a_failed_row_and_a_cut_off_line():
    script, file = write("row.py", ROW).absolute(), Path("results/rows.jsonl")
    rows = Rows(file, fresh=False)
    assert rows.measure(script, {"x": 2}) == {"inverse": 0.5}
    with pytest.raises(subprocess.CalledProcessError):
        rows.measure(script, {"x": 0})
    file.write_text(file.read_text() + '{"inputs": {"scr')

    for _ in range(2):
        rows = Rows(file, fresh=False)
        assert [rows.measure(script, {"x": x})["inverse"] for x in (2, 4)] == [0.5, 0.25]
    Rows(file, fresh=True).measure(script, {"x": 2})
    assert Path("calls").read_text() == "2042"


def test_a_row_is_measured_again_when_the_code_that_made_it_changes():
    script, rows = write("row.py", ROW).absolute(), Rows(Path("rows.jsonl"), fresh=False)
    module = write("version/keras_rl_parallel/replay/storage.py", "")
    inputs = {"x": 2, "checkout": str(Path("version").absolute())}
    for changed in (None, None, script, module, None):
        if changed:
            changed.write_text(changed.read_text() + "\nCHANGED = True\n")
        rows.measure(script, inputs)
    assert Path("calls").read_text() == "222"
