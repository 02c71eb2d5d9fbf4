"""HTML pages that need no other file, no script and no network, and the figures in them."""

from __future__ import annotations

import base64
import io
import re
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from keras_rl_parallel.common.text import Html, printable, tag

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d232a; background: #fff;
       max-width: 76rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin-bottom: .2rem }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #d5dae0 }
.scroll { overflow-x: auto }
table { border-collapse: collapse; margin: .6rem 0; font-variant-numeric: tabular-nums;
        overflow-wrap: normal }
th, td { padding: .25rem .7rem; text-align: left; vertical-align: top;
         border-bottom: 1px solid #e6e9ed }
td.number { white-space: nowrap }
.lead { background: #e5f3e8; font-weight: 600 }
.quiet, small { color: #5f6b77 }
img { max-width: 100% }
pre { white-space: pre-wrap; font-size: .8rem }
"""


def document(title: str, parts: Iterable[Html]) -> str:
    head = Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">')
    head = tag("head", head, tag("title", title), tag("style", Html(_STYLE)))
    return (
        f'<!DOCTYPE html>\n<html lang="en">{head}{tag("body", tag("h1", title), *parts)}</html>\n'
    )


def table(headings: Iterable[str], rows: Iterable[Html]) -> Html:
    head = tag("tr", *(tag("th", heading) for heading in headings))
    return tag("div", tag("table", head, *rows), kind="scroll")


def table_row(*cells: object, kind: str = "") -> Html:
    is_cell = [isinstance(cell, Html) and cell.startswith("<td") for cell in cells]
    parts = (cell if done else tag("td", cell) for cell, done in zip(cells, is_cell, strict=True))
    return tag("tr", *parts, kind=kind)


def number_cell(text: str) -> Html:
    return tag("td", with_signs(text), kind="number")


def with_signs(text: str) -> str:
    return text.replace("+/-", "\N{PLUS-MINUS SIGN}")


def with_code(text: str) -> list[str]:
    """The parts of a text, with those between backticks as code."""
    parts = enumerate(re.split(r"`([^`]+)`", text))
    return [tag("code", part) if place % 2 else part for place, part in parts]


def new_figure() -> Figure:
    from matplotlib.figure import Figure

    return Figure(layout="constrained")


def save_figure(figure: Figure, file: Any, **options: Any) -> None:
    with warnings.catch_warnings():  # A name may be in any script.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, **options)


def picture(figure: Figure, description: str) -> Html:
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}):  # The browser has fonts for any script.
        save_figure(figure, image := io.StringIO(), format="svg")
    data = base64.b64encode(image.getvalue().encode()).decode()
    return Html(f'<img alt="{description}" src="data:image/svg+xml;base64,{data}">')


def plot_label(text: str) -> str:
    """Matplotlib reads text between dollar signs as a formula, and hides one that starts with _."""
    text = printable(text)
    text = (text if len(text) <= 40 else f"{text[:18]}...{text[-19:]}").replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text
