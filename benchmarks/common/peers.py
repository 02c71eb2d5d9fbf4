"""Installs the libraries that we are compared with, each set in an environment of its own."""

import os
import subprocess
import venv
from pathlib import Path

NAMES = {
    "sbx": "SBX",
    "stable_baselines3": "Stable-Baselines3",
    "tf_agents": "TF-Agents",
    "rltools": "RLtools",
}
# Each inner list is one call of pip.
_BASELINES = [
    ["torch==2.13.0", "stable-baselines3==2.9.*", "sbx-rl==0.28.*"],
    ["gymnasium[box2d]", "ale-py", "minatar", "opencv-python-headless"],
]
_TF_AGENTS = [
    ["tensorflow==2.19.*", "tf-keras==2.19.*", "tensorflow-probability==0.25.*"],
    ["gin-config", "gym", "gymnasium", "pillow"],
    ["--no-deps", "tf-agents==0.19.0"],  # Its own pins cannot be met any more.
]
_RLTOOLS = [["rltools[mkl]==2.2.1", "gymnasium", "setuptools"]]  # It needs a C++ compiler.
_APART = {"tf_agents": ("tf-agents", _TF_AGENTS), "rltools": ("rltools", _RLTOOLS)}


def python_for(library: str, root: Path) -> Path:
    name, calls = _APART.get(library, ("baselines", _BASELINES))
    folder = root.absolute() / name
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text() != repr(calls):
        if not python.exists():
            venv.create(folder, with_pip=True)
        for arguments in calls:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)
        stamp.write_text(repr(calls))
    return python
