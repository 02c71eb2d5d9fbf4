"""Users' text, made fit for a screen or a file name."""

import contextlib
import math
import re
from pathlib import Path


def printable(text: object) -> str:
    """One line with no control characters, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text))


def gist(message: str) -> str:
    """The first line, which says where, and the last, which in a traceback says what."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    has_more = "Traceback" in message and len(lines) > 1
    return printable(" ".join(lines[:1] + (lines[-1:] if has_more else []))[:300])


def file_stem(name: str, length: int) -> str:
    """The end of a name, with nothing that a path or a shell gives a meaning to."""
    stem = re.sub(r"[^\w.-]+", "_", name).encode()[-length:].decode(errors="ignore")
    return stem.lstrip("._-").rstrip(".")


def short_path(path: Path) -> Path:
    with contextlib.suppress(ValueError):
        return path.relative_to(Path.cwd())
    return path


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def number(value: float, unlike: float | None = None) -> str:
    """A score of any size, to about four digits, or as many more as tell it from `unlike`."""
    digits = 4
    if unlike is not None and value and value != unlike:
        digits = min(10, max(digits, 2 + int(math.log10(abs(value / (value - unlike))))))
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:,.{digits}g}"
