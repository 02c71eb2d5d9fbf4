"""Packs what nodes need and cannot have installed: this package, and the user's own code and data.

Not the whole working folder, which may be a home folder or hold runs. It takes the user's modules
that the code uses, what they import, and the files that they name. Other modules of the user's that
are loaded go too, in case they are imported by a computed name, but are not read for more.
"""

import contextlib
import dis
import importlib.util
import io
import os
import re
import site
import sys
import sysconfig
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from keras_rl_parallel.cluster.messages import Layout
from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.shipped import COPIES_FOLDER, copy_under, is_in_project
from keras_rl_parallel.common.text import short_path

MOST_BYTES = 100_000_000
_MOST_FILES = 20_000
_PACKAGE = Path(__file__).parents[1]
_ENTRY_POINT = re.compile(r"([\w.]+):[\w./-]+")
_FILE_ENDING = re.compile(r"\*?(\.\w+)")
# A folder that holds one of these is an environment, a run or a sweep.
_NOT_DATA = ("pyvenv.cfg", "conda-meta", "episodes.csv", "sweep.json")


def pack(code: Iterable[object], archive: Path) -> Layout:
    """`code` is what will be pickled for the nodes, and may be defined in a notebook or script."""
    luggage = _Luggage()
    for value in code:
        with contextlib.suppress(Exception):  # What cannot be copied is refused elsewhere.
            _Reader(luggage).dump(value)
    for name in list(sys.modules):
        luggage.add_module(name, _file_of(name), is_used=False)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
        for file in sorted(_PACKAGE.rglob("*.py")):
            zipped.write(file, file.relative_to(_PACKAGE.parent))
        for file in sorted(luggage.files):
            with contextlib.suppress(OSError):
                zipped.write(file, copy_under(Path(COPIES_FOLDER), file))
    searched = [path for entry in sys.path if luggage.is_own(path := _absolute(entry))]
    return Layout(str(Path.cwd()), tuple(map(str, dict.fromkeys([*searched, *luggage.roots]))))


class _Luggage:
    def __init__(self) -> None:
        self.files: set[Path] = set()
        self.roots: dict[Path, None] = {}  # An editable install need not be on `sys.path`.
        self._bytes = 0
        self._seen: set[Path] = set()
        paths = sysconfig.get_paths()
        installed = [paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")]
        installed += [*site.getsitepackages(), site.getusersitepackages(), str(_PACKAGE)]
        self._installed = tuple(f"{_absolute(path)}{os.sep}" for path in installed)

    def is_own(self, path: Path) -> bool:
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        return not (is_installed or f"{path}{os.sep}".startswith(self._installed))

    def add_module(self, name: str, file: object, *, is_used: bool = True) -> None:
        if not isinstance(file, str) or not self.is_own(path := _absolute(file)):
            return
        depth = name.count(".") + (path.name == "__init__.py")
        if not path.is_file() or depth >= len(path.parents):
            return
        self.roots[path.parents[depth]] = None
        if is_used:
            self._add_file(path)
            if depth:
                self._add_all(path.parents[depth - 1], _files_in(path.parents[depth - 1]))
        self.files.add(path)

    def read_code(self, code: CodeType, folder: Path) -> None:
        for instruction in dis.get_instructions(code):
            if instruction.opname == "IMPORT_NAME":
                self._add_import(instruction.argval)
        constants = list(code.co_consts)
        while constants:
            if isinstance(constant := constants.pop(), CodeType):
                self.read_code(constant, folder)
            elif isinstance(constant, tuple | frozenset):
                constants += constant
            elif isinstance(constant, str):
                self.read_text(constant, folder)

    def read_text(self, text: str, folder: Path, *, is_moved: bool = False) -> None:
        """It may be an entry point, a file's ending, or the name of a file or a folder.

        An absolute name leads to the copy only if unpickling changes it, which `is_moved` says.
        """
        if not text.strip("./\\ ") or len(text) > 255 or "\n" in text:
            return
        if entry_point := _ENTRY_POINT.fullmatch(text):
            self._add_import(entry_point[1])
        for base in dict.fromkeys([Path.cwd(), folder, folder.parent]):
            with contextlib.suppress(OSError, ValueError):
                if (ending := _FILE_ENDING.fullmatch(text)) and base in (Path.cwd(), folder):
                    self._add_all(base / f"*{ending[1]}", base.glob(f"[!.]*{ending[1]}"))
                # The start of a name counts for its folder, as in f"levels/map{number}.txt".
                name = text if (base / text).exists() else re.sub(r"[^/\\]*$", "", text)
                path = _absolute(base / name)
                is_around = folder.is_relative_to(path) or Path.cwd().is_relative_to(path)
                if not ((PurePath(name).anchor and not is_moved) or is_around) and self.is_own(
                    path
                ):
                    self._add_all(path, _files_in(path) if path.is_dir() else [path])

    def _add_import(self, name: str) -> None:
        """Also what is imported only later, as inside `reset`."""
        with contextlib.suppress(ImportError, ValueError):
            top = name.partition(".")[0]
            if top != "__main__" and (spec := importlib.util.find_spec(top)):
                self.add_module(top, spec.origin if spec.has_location else None)
                for folder in map(_absolute, spec.submodule_search_locations or ()):
                    if self.is_own(folder):
                        self._add_all(folder, _files_in(folder))

    def _add_all(self, whole: Path, files: Iterable[Path]) -> None:
        if whole in self._seen:
            return
        self._seen.add(whole)
        found, size = [], self._bytes
        for file in files:
            if file not in self.files and file.is_file():
                found.append(file)
                size += file.stat().st_size
            if size > MOST_BYTES or len(found) > _MOST_FILES:
                warnings.warn(
                    f"Your code names {short_path(whole)}, but it is not sent to the cluster's "
                    f"nodes, which get at most {MOST_BYTES // 1_000_000} MB. If the env needs it, "
                    "copy it to each node, and name it by its whole path.",
                    stacklevel=1,
                )
                return
        for file in found:
            self._add_file(file)

    def _add_file(self, file: Path) -> None:
        if file in self.files:
            return
        self.files.add(file)
        self._bytes += file.stat().st_size
        if file.suffix == ".py":
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                self.read_code(_compile_quietly(file), file.parent)


class _Reader(pickling.Pickler):
    """Sees all that pickling a value would send."""

    def __init__(self, luggage: _Luggage) -> None:
        self._luggage = luggage
        super().__init__(io.BytesIO())

    def persistent_id(self, value: Any) -> None:
        if isinstance(value, CodeType):
            file = _absolute(value.co_filename)
            self._luggage.read_code(value, file.parent if file.is_file() else Path.cwd())
        elif isinstance(value, str | PurePath):
            is_moved = isinstance(value, Path) and is_in_project(value)
            self._luggage.read_text(str(value), Path.cwd(), is_moved=is_moved)
        elif isinstance(value, ModuleType):
            self._luggage.add_module(value.__name__, _file_of(value.__name__))
        elif isinstance(value, type | FunctionType) and "<" not in value.__qualname__:
            self._luggage.add_module(value.__module__, _file_of(value.__module__))


def _file_of(name: str) -> object:
    """None for the script, whose code travels with its classes and functions."""
    module = sys.modules.get(name)
    if module is sys.modules.get("__main__") or not issubclass(type(module), ModuleType):
        return None
    # Not `module.__file__`, which would make a lazy module load.
    return object.__getattribute__(module, "__dict__").get("__file__")


def _absolute(path: str | Path) -> Path:
    """Links are kept, as the user's code knows files by their names."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _compile_quietly(file: Path) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        return compile(file.read_bytes(), str(file), "exec", dont_inherit=True)


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        if any(name in names or name in folders for name in _NOT_DATA):
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name != "__pycache__"]
        yield from (Path(parent, name) for name in names if name[0] != ".")
