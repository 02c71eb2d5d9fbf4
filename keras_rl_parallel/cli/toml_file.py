"""Reads a TOML file as people save it, and finds the line that a key is on."""

import contextlib
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_rl_parallel.common import limits
from keras_rl_parallel.common.text import printable

# What word processors and web pages put in place of plain characters.
_PLAIN = str.maketrans("\u201c\u201d\u2018\u2019\u00a0\u2212", "\"\"'' -", "\u200b\ufeff\x1a")
_TEXT_OR_PYTHON_WORD = re.compile(
    r"""("(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*)|\b(True|False|None)\b""", re.I
)
# Texts and comments, which may hold any character; brackets; and line ends.
_TOKEN = re.compile(
    r'''"""(?:\\[\s\S]|[^\\])*?"{3,5}|'''
    r"""'''[\s\S]*?'{3,5}|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*|[][{}\n]"""
)
_HINTS = (
    (r"^\s*```", "Remove the lines of ``` that came with the copy."),
    (r'"[^"]*\\', "Write a path with / or in 'single quotes'."),
    (r"\d,\d{3}\b", "Write numbers as 100000 or 100_000."),
    (r"[=\[,]\s*-?\.\d|\d\.(?!\d)", "A decimal point needs a digit on each side."),
    (r"^\s*[\w-]+\s*:", "Write `name = value`."),
    (r"=.*\(", "Write a list in [brackets]."),
    (r"[=\[,]\s*(?!true|false)[A-Za-z]", 'Text needs "quotes".'),
)


class TomlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                data = file.read(limits.LARGEST_SWEEP_FILE + 1)
        except OSError as error:
            raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
        if len(data) > limits.LARGEST_SWEEP_FILE:
            raise ValueError(
                f"{path} is over {limits.LARGEST_SWEEP_FILE // 10**6} MB, the limit for a sweep "
                "file. Give ranges in place of long lists."
            )
        try:
            text = data.decode(json.detect_encoding(data))
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        try:
            self.content = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError):
            text = _TEXT_OR_PYTHON_WORD.sub(_in_toml, text.translate(_PLAIN))
            self.content = self._parse(text)
        self._text = text

    def where(self, place: Sequence[str]) -> str:
        """The file, and the line of as much of this path of keys as it has."""
        for depth in range(len(place), 0, -1):
            if line := self._line_of(place[:depth]):
                return f"{self.path}, line {line}"
        return str(self.path)

    def _parse(self, text: str) -> dict[str, Any]:
        try:
            return tomllib.loads(text)
        except RecursionError:
            raise ValueError(f"{self.path} has lists or tables nested too deeply.") from None
        except tomllib.TOMLDecodeError as error:
            problem, _, position = str(error).rpartition(" (at ")
            lines = text.rstrip().split("\n")
            found = re.search(r"line (\d+)", position)
            number = min(int(found[1]), len(lines)) if found else len(lines)
            line = printable(lines[number - 1].strip()[:200])
            hint = next((hint for pattern, hint in _HINTS if re.search(pattern, line)), "")
            if "overwrite" in problem or "twice" in problem:
                hint = "It is given twice."
            raise ValueError(
                f"{self.path}, line {number}: this is not TOML ({problem}). {hint}\n    {line}"
            ) from None

    def _line_of(self, place: Sequence[str]) -> int | None:
        """The first line of the first statement that has the key. Each is parsed on its own."""
        table = ""
        for number, statement in _statements(self._text):
            is_table = statement.startswith("[")
            table = statement if is_table else table
            with contextlib.suppress(tomllib.TOMLDecodeError):
                if _has(tomllib.loads(table if is_table else f"{table}\n{statement}"), place):
                    return number
        return None


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Each table's header and each assignment, with its first line's number."""
    depth, start, number = 0, 0, 1
    for token in _TOKEN.finditer(text + "\n"):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if token[0] == "\n" and not depth:
            statement = text[start : token.start()]
            yield number, statement.strip()
            start, number = token.end(), number + statement.count("\n") + 1


def plain_key(key: str) -> str:
    return key.strip().lower().replace("-", "_").replace(" ", "_")


def _has(content: Any, place: Sequence[str]) -> bool:
    if not place:
        return True
    entries = content.items() if isinstance(content, dict) else ()
    return any(
        place[0] in (key, plain_key(key)) and _has(value, place[1:]) for key, value in entries
    )


def _in_toml(found: re.Match[str]) -> str:
    return found[1] or found[2].lower().replace("none", '"none"')
