"""cloudpickle, keeping the file names and lines that a traceback in an actor needs."""

import io
import linecache
import marshal
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        name = value.co_filename  # A notebook's cell is no file, so its lines travel too.
        lines = None if Path(name).is_file() else linecache.getlines(name)
        return _load_code, (marshal.dumps(value), lines)


def dumps(value: Any) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _load_code(marshalled: bytes, lines: list[str] | None) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code
