"""HTML in which a string is text unless it was made here."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any


class Markup(str):
    """HTML that is ready for the page."""


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """An attribute that Python reserves ends in an underscore. Those that are None are left out."""
    given = "".join(
        f' {key.rstrip("_")}="{escape(str(value))}"' for key, value in attributes.items() if value is not None
    )
    if name in ("img", "meta"):
        return Markup(f"<{name}{given}>")
    inside = "".join(child if isinstance(child, Markup) else escape(str(child)) for child in children)
    return Markup(f"<{name}{given}>{inside}</{name}>")


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]], kind: str | None = None) -> Markup:
    """A cell may be a finished `td` or `th`."""

    def line(name: str, cells: Sequence[Any]) -> Markup:
        return tag(
            "tr", *(c if isinstance(c, Markup) and c.startswith(("<td", "<th")) else tag(name, c) for c in cells)
        )

    whole = tag(
        "table", tag("thead", line("th", header)), tag("tbody", *(line("td", row) for row in rows)), class_=kind
    )
    return tag("div", whole, class_="scroll")


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def prose(text: str) -> Markup:
    """A cell that wraps if it is long."""
    return tag("td", text, class_="text" if len(text) > 30 else None)
