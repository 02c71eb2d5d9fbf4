"""cloudpickle, keeping the lines that a traceback needs, and paths that hold on a node too."""

import functools
import io
import linecache
import marshal
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from keras_rl_parallel.common.user_code import here, is_in_project


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # A notebook's cell is no file, and a node has no copy of a script.
            return _load_code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        if type(value) is type(Path()) and is_in_project(value):
            return _load_path, (str(value),)
        delegate = getattr(type(value), "__getattr__", None)
        if str(getattr(delegate, "__module__", "")).startswith("tf_agents.environments."):
            # Its wrappers look for `__setstate__` in an env that they do not have yet, for ever.
            return object.__new__, (type(value),), vars(value), None, None, _fill_object
        reduction = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduction is not NotImplemented:
            return *reduction[:-1], functools.partial(_fill_function, reduction[-1])
        return reduction


def dumps(value: Any) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _load_path(path: str) -> Path:
    return here(Path(path))


def _fill_object(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)


def _fill_function(fill: Callable[[Any, Any], None], function: FunctionType, state: Any) -> None:
    fill(function, state)
    if isinstance(name := function.__globals__.get("__file__"), str):
        function.__globals__["__file__"] = str(here(Path(name).parent) / Path(name).name)


def _load_code(marshalled: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code
