"""Tells from a child's failure that its node lacks a package or a file."""

import contextlib
import re
from pathlib import Path

from keras_rl_parallel.common.text import short_path
from keras_rl_parallel.common.user_code import COPIES_FOLDER

_SIGNS = (
    r"ModuleNotFoundError: No module named '([\w.]+)'",
    r"The env's module '([\w.]+)' was not found",
    r"DependencyNotInstalled: (\w+)",
)
_NOT_AN_EXCEPTION = r"hung for|killed by signal|exited with code (?!1 )"
_OURS = "Install keras_rl_parallel there, as on this machine, since a sweep's trials learn on it."
_FOR_LEARNING = ("tensorflow", "keras", "tensorboard", "h5py", "rich", "matplotlib", "optuna")


def missing_dependency(node: str | None, failure: str, *, learns: bool = False) -> str | None:
    """The error's text, if that is the cause. Trying again would not mend it."""
    return (
        (_missing_package(node, failure, learns) or _missing_file(node, failure)) if node else None
    )


def _missing_package(node: str, failure: str, learns: bool) -> str | None:
    lines = failure.strip().splitlines() or [""]
    # An earlier line may be of an optional import, which the env only logged.
    found = [name for sign in _SIGNS for name in re.findall(sign, lines[-1])]
    if not found or re.search(_NOT_AN_EXCEPTION, lines[0]):
        return None
    package = found[0].partition(".")[0]
    fix = "Install it there, in the Python environment in which `ray start` was run."
    fix = _OURS if learns and package in _FOR_LEARNING else fix
    return f"The node {node} lacks the package '{package}'. {fix}\n\n{failure}"


def _missing_file(node: str, failure: str) -> str | None:
    """For a file or a folder that the calling machine has."""
    last = (failure.strip().splitlines() or [""])[-1]
    if not re.search(r"FileNotFound|No such file|not found|[Cc]annot open", last):
        return None
    for name in re.findall(r"'([^']+)'", last) + last.split():
        _, is_copy, rest = name.partition(COPIES_FOLDER)
        with contextlib.suppress(OSError, ValueError):
            if (path := Path(rest if is_copy else name)).exists() and path.name:
                fix = f"List it, as in `cluster_files=[{str(short_path(path.absolute()))!r}]`."
                if path.is_absolute() and not is_copy:
                    fix = "Copy it there, or list it in `cluster_files` and use a relative path."
                cause = f"The node {node} lacks {path}, as only code is sent unasked."
                return f"{cause} {fix}\n\n{failure}"
    return None
