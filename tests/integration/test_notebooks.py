"""In real kernels."""

import contextlib
import json
import re
import sys

import nbformat
import psutil
import pytest
from helpers import ROOT, eventually, user_environment, with_one_seed, write
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.fixture(autouse=True)
def this_python_as_the_kernel(monkeypatch):
    spec = {
        "argv": [sys.executable, "-m", "ipykernel", "-f", "{connection_file}"],
        "display_name": "x",
    }
    folder = write("jupyter/kernels/python3/kernel.json", json.dumps(spec)).parents[2].absolute()
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "TMPDIR"):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.delenv("MPLBACKEND")  # A kernel has its own.


def test_all_begin_with_the_same_install_and_hold_no_output():
    books = [nbformat.read(path, 4) for path in NOTEBOOKS]
    assert len(books) == 6 and len({book.cells[1].source for book in books}) == 1
    assert not any(cell.get("outputs") for book in books for cell in book.cells)


@pytest.mark.docs
@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_a_picture(path):
    book = nbformat.read(path, 4)
    for cell in book.cells:  # A tenth of each budget, and one seed.
        cell.source = re.sub(r"\b(\d+)_000\b", r"\g<1>00", cell.source)
        cell.source = cell.source.replace("EPISODES = 100", "EPISODES = 10")
        cell.source = with_one_seed(cell.source)
    NotebookClient(book).execute(env=user_environment())
    nbformat.write(book, "executed.ipynb")
    outputs = [output for cell in book.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    shows_board = any(
        "<iframe" in output.get("data", {}).get("text/html", "") for output in outputs
    )
    assert shows_board == ("%tensorboard" in path.read_text())
    warned = [output.text for output in outputs if output.get("name") == "stderr"]
    assert not [text for text in warned if "Warning" in text and "simulator went away" not in text]


@pytest.mark.docs
def test_a_cell_updates_in_place_and_can_be_interrupted_and_rerun():
    def run(code, hook=lambda message: None):
        messages = []
        reply = client.execute_interactive(
            code, timeout=120, output_hook=lambda m: (messages.append(m), hook(m))
        )
        return reply["content"], messages

    def interrupt_once_it_trains(message):
        text = message["content"].get("data", {}).get("text/plain", "")
        if re.search(r"step [1-9][\d,]{2,}/", text) and not interrupted:
            interrupted.append(kernel.children(recursive=True))
            manager.interrupt_kernel()

    manager, client = start_new_kernel(env=user_environment())
    with contextlib.ExitStack() as stack:
        stack.callback(manager.shutdown_kernel, now=True)
        stack.callback(client.stop_channels)
        kernel, steps = psutil.Process(manager.provisioner.pid), 0
        run("import keras_rl_parallel as krp, toy_envs\nclass Mine(toy_envs.Match): pass")
        run("Mine.__name__ = '<i>Mine</i>'")
        cell = "agent = krp.D3QN(Mine); plot = krp.callbacks.LivePlot()\n"
        cell += "agent.fit(10**8, actors=2, run_dir='run', resume=True, callbacks=[plot])"
        for _ in range(2):
            interrupted = []
            reply, messages = run(cell, interrupt_once_it_trains)
            assert reply["ename"] == "KeyboardInterrupt" and len(interrupted[0]) >= 2
            eventually(lambda: not kernel.children(recursive=True))
            kinds = [message["msg_type"] for message in messages]
            assert kinds.count("display_data") == 2 and "update_display_data" in kinds
            printed = "".join(message["content"].get("text", "") for message in messages)
            assert (f"going on from step {steps:,}" in printed) == bool(steps)
            steps = int(re.search(r"after ([\d,]+) steps", printed)[1].replace(",", ""))
        for expression, words in [("agent", "&lt;i&gt;Mine"), ("agent.history", "interrupted")]:
            shown = [m for m in run(expression)[1] if m["msg_type"] == "execute_result"]
            assert words in shown[0]["content"]["data"]["text/html"]
