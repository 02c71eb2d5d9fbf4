"""Tells the user's own code from that of Python, of installed packages and of this one."""

import functools
import os
import site
import sys
import sysconfig
from pathlib import Path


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
