"""YAML to a tree and back. Reading follows the parser's events, so no tag builds an object."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from streamrun.config.tree import Items, Map, Origin, Text
from streamrun.errors import Mistake, Problem, Problems, shown

MAX_BYTES = 2**21
MAX_DEPTH = 40
MAX_VALUES = 200_000  # with every alias and parameter written out

_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def read_yaml(file: Path, problems: Problems) -> Any:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise Mistake(f"cannot read {shown(file)}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise Mistake(Problem(f"a config may hold at most {MAX_BYTES // 2**20} MiB.", shown(file)))
    name, folder = shown(file), file.absolute().parent
    return parse_yaml(content, lambda line: Origin(f"{name}:{line}", folder), problems)


def parse_yaml(content: bytes, origin_at: Callable[[int], Origin], problems: Problems) -> Any:
    try:
        return _Composer(yaml.parse(content, _PARSER), origin_at, problems).document()
    except yaml.reader.ReaderError as error:
        place = origin_at(content.count(b"\n", 0, error.position) + 1).place
        raise Mistake(Problem(f"a config must be UTF-8 text: {error.reason}.", place)) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        raise Mistake(Problem(_explain(error, content, line), origin_at(line + 1).place)) from None


def _explain(error: yaml.MarkedYAMLError, content: bytes, line: int) -> str:
    message = f"this is not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" {error.context} from line {error.context_mark.line + 1}"
    text = b"".join(content.splitlines()[line : line + 1])
    if b"${" in text:
        return message + '. Inside {} or [], write "${name}" in quotes, or $name.'
    if b"\t" in text:
        return message + ". Indent with spaces, not tabs."
    return message + "."


class _Composer:
    """Builds the tree from the parser's events, and counts its size with every alias written out."""

    def __init__(self, events: Iterator[Any], origin_at: Callable[[int], Origin], problems: Problems) -> None:
        self.events, self.origin_at, self.problems = events, origin_at, problems
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # value, size and height
        self.size = self.deepest = 0

    def document(self) -> Any:
        found = None
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self.value(next(self.events), 0)
                if isinstance(value, Text) and value.is_null:
                    continue
                if found is not None:
                    raise Mistake(Problem("a config is one YAML document; remove the '---'.", value.origin.place))
                found = value
        return found

    def value(self, event: Any, depth: int) -> Any:
        origin = self.origin_at(event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                hint = f"no anchor is named '{event.anchor}'. Text that starts with * needs quotes."
                raise Mistake(Problem(hint, origin.place))
            value, size, height = self.anchors[str(event.anchor)]
            self.count(size, depth + height, origin)
            return value
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise Mistake(Problem(f"YAML tags such as '{event.tag}' are not supported.", origin.place))
        size_before, deepest_before = self.size, self.deepest
        self.deepest = depth
        self.count(1, depth, origin)
        if isinstance(event, yaml.ScalarEvent):
            value = Text(event.value, origin, quoted=bool(event.style or event.tag))
        elif isinstance(event, yaml.SequenceStartEvent):
            value = Items(self.children(depth), origin)
        else:
            value = self.map(self.children(depth), origin)
        if event.anchor:
            self.anchors[event.anchor] = value, self.size - size_before, self.deepest - depth
        self.deepest = max(self.deepest, deepest_before)
        return value

    def children(self, depth: int) -> Iterator[Any]:
        for event in self.events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield self.value(event, depth + 1)

    def map(self, children: Iterator[Any], origin: Origin) -> Map:
        written: dict[str, tuple[Text, Any]] = {}
        merged: list[Any] = []
        for key, value in zip(children, children, strict=True):  # keys and values come by turns
            if not isinstance(key, Text):
                raise Mistake(Problem("a key must be plain text.", key.origin.place))
            if key == "<<" and not key.quoted:
                merged += value if isinstance(value, Items) else [value]
            elif key in written:
                first, second = written[key][0].origin.place, key.origin.place
                self.problems.add(f"'{key}' is given twice, at {first} and at {second}.", second)
            else:
                written[key] = key, None if isinstance(value, Text) and value.is_null else value
        for source in merged:
            if not isinstance(source, Map):
                raise Mistake(Problem("'<<' takes a map or a list of maps.", source.origin.place))
            for key, value in source.items():
                written.setdefault(key, (key, value))  # type: ignore[arg-type]
        return Map(written.values(), origin)

    def count(self, size: int, depth: int, origin: Origin) -> None:
        self.size += size
        self.deepest = max(self.deepest, depth)
        check_size(self.size, depth, origin)


def check_size(size: int, depth: int, origin: Origin) -> None:
    if depth > MAX_DEPTH:
        raise Mistake(Problem(f"a config may nest at most {MAX_DEPTH} levels deep.", origin.place))
    if size > MAX_VALUES:
        message = f"a config may hold at most {MAX_VALUES:,} values, with aliases and parameters written out."
        raise Mistake(Problem(message, origin.place))


def to_yaml(config: dict[str, Any]) -> str:
    """Plain values as text that reads back to the same values."""
    return yaml.safe_dump(_escaped(config), sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value
