"""Where a node of a cluster has its copies of the calling machine's files."""

import os
import sys
from pathlib import Path

COPIES_FOLDER = "krp-files"
COPIES_VARIABLE = "KRP_COPIES"
SCRATCH_VARIABLE = "KRP_SCRATCH"  # A folder that is removed with the berth.


def copy_under(copies: Path, original: Path) -> Path:
    """Each keeps its whole path, so that files still find their neighbours."""
    return copies / original.relative_to(original.anchor)


def is_in_project(path: Path) -> bool:
    """Under the working folder, or the script's."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    folders = [Path.cwd(), *([Path(script).absolute().parent] if script else [])]
    return any(map(path.is_relative_to, folders))


def here(original: Path) -> Path:
    """A file that the calling process named, on whichever machine this is."""
    copies = os.environ.get(COPIES_VARIABLE)
    copy = copy_under(Path(copies), original.absolute()) if copies else original
    return copy if copy.exists() else original
