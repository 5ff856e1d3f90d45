"""Builds HTML. Every string is escaped unless it is a `Markup`."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any


class Markup(str):
    """HTML that is ready for the page."""


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """Write `class_` for `class`. Attributes that are None are left out."""
    given = "".join(
        f' {key.rstrip("_")}="{escape(str(value))}"' for key, value in attributes.items() if value is not None
    )
    if name in ("img", "meta"):
        return Markup(f"<{name}{given}>")
    inside = "".join(child if isinstance(child, Markup) else escape(str(child)) for child in children)
    return Markup(f"<{name}{given}>{inside}</{name}>")


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]], kind: str | None = None) -> Markup:
    """A cell may be a finished `td` or `th`."""

    def cell(name: str, content: Any) -> Markup:
        if isinstance(content, Markup) and content.startswith(("<td", "<th")):
            return content
        return tag(name, content)

    def line(name: str, contents: Sequence[Any]) -> Markup:
        return tag("tr", *(cell(name, content) for content in contents))

    head = tag("thead", line("th", header))
    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", head, body, class_=kind), class_="scroll")


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def prose(text: str) -> Markup:
    """A cell that wraps if it is long."""
    return tag("td", text, class_="text" if len(text) > 30 else None)
