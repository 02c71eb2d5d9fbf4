"""HTML in which users' text stays text."""

import html
from collections.abc import Mapping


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
