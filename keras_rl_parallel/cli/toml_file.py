"""Reads a TOML file, and finds the line that a key is on."""

import contextlib
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_rl_parallel.common import limits
from keras_rl_parallel.common.text import printable

# Texts and comments, which may hold any character; brackets; and line ends.
_TOKEN = re.compile(
    r'''"""(?:\\[\s\S]|[^\\])*?"{3,5}|'''
    r"""'''[\s\S]*?'{3,5}|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*|[][{}\n]"""
)
_SAVE_AS_UTF_8 = 'Save the file with the encoding "UTF-8".'
_HINTS = (
    (r"\x00", _SAVE_AS_UTF_8),
    (r"\r[^\n]", "Save the file with Windows or Unix line endings."),
    ("[\u2018\u2019\u201c\u201d]", 'Replace curly quotes with plain ones, such as ".'),
    (r"[^\x00-\x7f]|\x1a", "Type it again: it may hold a character that only looks plain."),
    (r"\b(True|False|None)\b", 'Write true, false or "none".'),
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
            self._text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ValueError(f"{path}, line {line}: this is not UTF-8. {_SAVE_AS_UTF_8}") from None
        self.content = self._parse(self._text)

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
            line = lines[number - 1].strip(" \t\r")[:200]
            hint = next((hint for pattern, hint in _HINTS if re.search(pattern, line)), "")
            if "overwrite" in problem or "twice" in problem:
                hint = "It is given twice."
            raise ValueError(
                f"{self.path}, line {number}: this is not TOML ({problem}). {hint}\n"
                f"    {printable(line)}"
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
