"""Users' text, made fit for a screen, a file name or a page of HTML."""

import contextlib
import html
import math
import re
from collections.abc import Mapping
from pathlib import Path


def printable(text: object) -> str:
    """One line with no control characters, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text))


def gist(message: str) -> str:
    """The first line, which says where, and the last, which in a traceback says what."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    lines = lines[1:] if lines[1:] and "root error(s) found" in lines[0] else lines  # TensorFlow's.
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


def duration(seconds: float) -> str:
    """As 02:05, or 1:02:05."""
    hours, minutes = divmod(int(seconds) // 60, 60)
    return f"{hours}:" * bool(hours) + f"{minutes:02}:{int(seconds) % 60:02}"


def short_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def number(value: float, unlike: float | None = None) -> str:
    """A score of any size, to about four digits, or as many more as tell it from `unlike`."""
    digits = 4
    if unlike is not None and value and value != unlike:
        digits = min(10, max(digits, 2 + int(math.log10(abs(value / (value - unlike))))))
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:,.{digits}g}"


def show_score(score: float | None, ci95: float | None = None) -> str:
    """With its interval, unless that is unknown or all episodes scored the same."""
    if score is None:
        return ""
    if ci95 is None or math.isinf(ci95) or ci95 <= 1e-9 * abs(score):
        return number(score)
    return f"{number(score)} +/- " + (f"{ci95:,.0f}" if ci95 >= 99.5 else f"{ci95:.2g}")


class Html(str):
    """Markup. Any other text is escaped as it goes into an element."""


def tag(name: str, *parts: object, **attributes: object) -> Html:
    """The attribute `kind` is the class."""
    inner = "".join(p if isinstance(p, Html) else html.escape(str(p)) for p in parts)
    pairs = (("class" if key == "kind" else key, value) for key, value in attributes.items())
    written = "".join(f' {key}="{html.escape(str(value))}"' for key, value in pairs if value != "")
    return Html(f"<{name}{written}>{inner}</{name}>")


def facts(values: Mapping[str, object]) -> Html:
    """A table of names and values, for a notebook. Those that are None are left out."""
    left = "text-align: left"
    rows = (
        tag("tr", tag("th", name, style=left), tag("td", value, style=left))
        for name, value in values.items()
        if value is not None
    )
    return tag("table", *rows)
