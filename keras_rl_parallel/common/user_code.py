"""Tells the user's own code from installed code, and finds its copy on a cluster's node."""

import functools
import os
import site
import sys
import sysconfig
from pathlib import Path

COPIES_FOLDER = "krp-files"
COPIES_VARIABLE = "KRP_COPIES"
SCRATCH_VARIABLE = "KRP_SCRATCH"  # On a node, a folder that is removed after the run.


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
    return tuple(f"{Path(folder).absolute()}{os.sep}" for folder in folders)


@functools.lru_cache(maxsize=4096)
def is_users_file(path: str) -> bool:
    """A notebook's cell and a script that came from stdin count too."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return not (is_installed or f"{path}{os.sep}".startswith(("<frozen", *_installed_folders())))


def is_users_module(name: object) -> bool:
    """A module that is not loaded is one whose code came by pickle, as only the user's does."""
    if name == "__main__" or name not in sys.modules:
        return isinstance(name, str)
    file = getattr(sys.modules[str(name)], "__dict__", {}).get("__file__")
    return isinstance(file, str) and is_users_file(file)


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
