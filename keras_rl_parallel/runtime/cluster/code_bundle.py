"""Packs what nodes need and cannot have installed: this package, the user's code, and listed files.

It takes the user's modules that the code uses, and what they import. Other modules of the user's
that are loaded go too, in case they are imported by a computed name, but are not read for more.
No file but code goes unless the user lists it, as a working folder may hold keys.
"""

import contextlib
import dis
import glob
import importlib.util
import io
import os
import re
import sys
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from keras_rl_parallel.common import limits, pickling
from keras_rl_parallel.common.text import short_path
from keras_rl_parallel.common.user_code import COPIES_FOLDER, copy_under, is_users_file
from keras_rl_parallel.runtime.cluster.messages import Layout

_PACKAGE = Path(__file__).parents[2]
_ENTRY_POINT = re.compile(r"([\w.]+):[\w./-]+")
_CODE_ENDINGS = (".py", ".so", ".pyd")
# A folder that holds one of these is an environment, a run or a sweep.
_NOT_DATA = ("pyvenv.cfg", "conda-meta", "episodes.csv", "sweep.json")


def pack(code: Iterable[object], listed: Iterable[str], archive: Path) -> Layout:
    """`code` is what will be pickled for the nodes, and may be defined in a notebook or script."""
    bundle = _CodeBundle()
    for value in code:
        with contextlib.suppress(Exception):  # What cannot be copied is refused elsewhere.
            _Reader(bundle).dump(value)
    for name in list(sys.modules):
        bundle.add_module(name, _file_of(name), is_used=False)
    bundle.files |= {file for name in listed for file in files_listed_as(name)}
    size = sum(file.stat().st_size for file in bundle.files)
    if size > limits.MOST_BYTES_TO_NODES or len(bundle.files) > limits.MOST_FILES_TO_NODES:
        largest = short_path(max(bundle.files, key=lambda file: file.stat().st_size))
        raise ValueError(
            f"Your code and `cluster_files` make {len(bundle.files):,} files of {size / 1e6:,.0f} "
            f"MB, of which the largest is {largest}. Nodes get at most "
            f"{limits.MOST_FILES_TO_NODES:,} files and {limits.MOST_BYTES_TO_NODES // 10**6} MB. "
            "Copy large data to each node, and name it in the env by its whole path."
        )
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
        for file in sorted(_PACKAGE.rglob("*.py")):
            zipped.write(file, file.relative_to(_PACKAGE.parent))
        for file in sorted(bundle.files):
            with contextlib.suppress(OSError):
                zipped.write(file, copy_under(Path(COPIES_FOLDER), file))
    searched = [path for entry in sys.path if is_users_file(str(path := _absolute(entry)))]
    return Layout(str(Path.cwd()), tuple(map(str, dict.fromkeys([*searched, *bundle.roots]))))


def files_listed_as(name: str) -> list[Path]:
    """For an entry of `cluster_files`: a file, a folder, or a pattern such as "maps/*.txt"."""
    name = str(Path(name).expanduser())
    paths = map(_absolute, [name] if Path(name).exists() else glob.glob(name))  # noqa: PTH207
    files = [file for path in paths for file in (_files_in(path) if path.is_dir() else [path])]
    if not files:
        raise ValueError(
            f"`cluster_files` lists {name}, but there is no such file in {Path.cwd()}."
        )
    return [file for file in files if file.is_file()]


class _CodeBundle:
    def __init__(self) -> None:
        self.files: set[Path] = set()
        self.roots: dict[Path, None] = {}  # An editable install need not be on `sys.path`.
        self._packages: set[Path] = set()

    def add_module(self, name: str, file: object, *, is_used: bool = True) -> None:
        if not isinstance(file, str) or not is_users_file(str(path := _absolute(file))):
            return
        depth = name.count(".") + (path.name == "__init__.py")
        if not path.is_file() or depth >= len(path.parents):
            return
        self.roots[path.parents[depth]] = None
        if is_used:
            self._add_file(path)
            if depth:
                self._add_package(path.parents[depth - 1])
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

    def read_text(self, text: str, folder: Path) -> None:
        """It may be an entry point, or name a Python file that the env runs."""
        if entry_point := _ENTRY_POINT.fullmatch(text):
            self._add_import(entry_point[1])
        for base in (Path.cwd(), folder) if text.endswith(".py") else ():
            with contextlib.suppress(OSError, ValueError):
                if (path := _absolute(base / text)).is_file() and is_users_file(str(path)):
                    self._add_file(path)

    def _add_import(self, name: str) -> None:
        """Also what is imported only later, as inside `reset`."""
        with contextlib.suppress(ImportError, ValueError):
            top = name.partition(".")[0]
            if top != "__main__" and (spec := importlib.util.find_spec(top)):
                self.add_module(top, spec.origin if spec.has_location else None)
                for folder in map(_absolute, spec.submodule_search_locations or ()):
                    if is_users_file(str(folder)):
                        self._add_package(folder)

    def _add_package(self, folder: Path) -> None:
        if folder not in self._packages:
            self._packages.add(folder)
            for file in _files_in(folder):
                if file.suffix in _CODE_ENDINGS and file.is_file():
                    self._add_file(file)

    def _add_file(self, file: Path) -> None:
        if file in self.files:
            return
        self.files.add(file)
        if file.suffix == ".py":
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                self.read_code(_compile_quietly(file), file.parent)


class _Reader(pickling.Pickler):
    """Sees all that pickling a value would send."""

    def __init__(self, bundle: _CodeBundle) -> None:
        self._bundle = bundle
        super().__init__(io.BytesIO())

    def persistent_id(self, value: Any) -> None:
        if isinstance(value, CodeType):
            file = _absolute(value.co_filename)
            self._bundle.read_code(value, file.parent if file.is_file() else Path.cwd())
        elif isinstance(value, str | PurePath):
            self._bundle.read_text(str(value), Path.cwd())
        elif isinstance(value, ModuleType):
            self._bundle.add_module(value.__name__, _file_of(value.__name__))
        elif isinstance(value, type | FunctionType) and "<" not in value.__qualname__:
            self._bundle.add_module(value.__module__, _file_of(value.__module__))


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
