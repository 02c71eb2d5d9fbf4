"""The package as it was last released, for a row to be compared with."""

import io
import subprocess
import tarfile
from pathlib import Path

from benchmarks.common.rows import ROOT

RELEASE = "b05f66b"


def release_in(root: Path) -> Path:
    """A folder under `root`, to pass to a row as its "checkout"."""
    command = ["git", "archive", RELEASE, "keras_rl_parallel"]
    archive = subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(checkout := root.absolute() / RELEASE, filter="data")
    return checkout
