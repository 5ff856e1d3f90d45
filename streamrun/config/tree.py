"""A config before it is typed: text, lists and maps that remember where they were written."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple


class Origin(NamedTuple):
    place: str  # file:line, or "command line"
    folder: Path  # where a relative path starts


class Text(str):
    """A scalar exactly as it was typed. The declared type of its field gives it a meaning later."""

    origin: Origin
    quoted: bool

    def __new__(cls, text: str, origin: Origin, quoted: bool = False) -> "Text":
        self = super().__new__(cls, text)
        self.origin, self.quoted = origin, quoted
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return str(self), self.origin, self.quoted

    @property
    def is_null(self) -> bool:
        return not self.quoted and self in ("", "~", "null", "Null", "NULL")


class Items(list[Any]):
    """A list, and where it was written."""

    def __init__(self, items: Iterable[Any], origin: Origin) -> None:
        super().__init__(items)
        self.origin = origin


class Map(dict[str, Any]):
    """A map, and where it was written. Its keys are `Text`."""

    def __init__(self, entries: Iterable[tuple[str, Any]], origin: Origin) -> None:
        super().__init__(entries)
        self.origin = origin
        self.stale: frozenset[str] = frozenset()  # inherited from another `type`: dropped if this one lacks them
        self.short_form: Any = None  # the `adam` of `optimizer: adam`, once a map has been merged over it

    def having(self, entries: Iterable[tuple[str, Any]]) -> "Map":
        """The same map with other entries."""
        result = Map(entries, self.origin)
        result.stale, result.short_form = self.stale, self.short_form
        return result

    def only(self, keys: Iterable[str]) -> "Map":
        kept = set(keys)
        return self.having((key, value) for key, value in self.items() if key in kept)

    def without(self, keys: Iterable[str]) -> "Map":
        return self.only(self.keys() - set(keys))


def place_of(tree: Any, *path: str | int) -> str:
    """Where the value at `path` was written or, if it was not, the nearest thing around it."""
    place = tree.origin.place if hasattr(tree, "origin") else ""
    for step in path:
        if isinstance(tree, dict) and step in tree:
            key = next(key for key in tree if key == step)  # the stored key, which knows its line
            tree = tree[key]
            written = tree if isinstance(tree, Text) else key
        elif isinstance(tree, list) and isinstance(step, int) and step < len(tree):
            written = tree = tree[step]
        else:
            break
        if hasattr(written, "origin"):
            place = written.origin.place
    return place


def merge(base: Any, layer: Any) -> Any:
    """The later layer wins, maps merge, and anything else replaces."""
    if not isinstance(layer, Map) or base is None:
        return layer
    if not isinstance(base, Map):
        result = layer.having(layer.items())
        result.short_form = base
        return result
    result = base.having(base.items())
    for key, value in layer.items():
        result[key] = merge(base.get(key), value)
    if any(key in layer and layer[key] != base.get(key) for key in ("type", "format")):
        result.stale = frozenset(base)
    result.stale -= frozenset(layer)
    return result


def from_python(value: Any, origin: Origin) -> Any:
    """The tree for a config that was given as dicts, lists and scalars."""
    if value is None or isinstance(value, Text | Items | Map):
        return value
    if isinstance(value, Mapping):
        return Map(((Text(str(key), origin), from_python(item, origin)) for key, item in value.items()), origin)
    if isinstance(value, list | tuple):
        return Items((Text("null", origin) if item is None else from_python(item, origin) for item in value), origin)
    if isinstance(value, str | os.PathLike):
        return Text(os.fspath(value), origin, quoted=True)
    return Text(str(value).lower(), origin)
