"""Stacks a config's layers: the files it extends, the file itself, and overrides."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from streamrun.config.tree import Items, Map, Origin, Text, from_python, merge
from streamrun.config.yaml_text import MAX_DEPTH, parse_yaml, read_yaml
from streamrun.errors import Mistake, Problem, Problems, shown, suggest

COMMAND_LINE = "command line"
MAX_FILES = 100

Overrides = Sequence[str] | Mapping[str, Any]


class Override(NamedTuple):
    key: str
    value: Any

    @property
    def levels(self) -> tuple[str, str, str]:
        """The key's first three parts, as in ("pipeline", "logits", "hidden"). One that it lacks is empty."""
        section, name, key, *_ = [*self.key.split("."), "", ""]
        return section, name, key


def stack_files(source: Path | Mapping[str, Any], problems: Problems) -> tuple[Map, list[Path]]:
    """The merged tree, and the folders of its files, the latest layer first."""
    layers: dict[Path, Map] = {}

    def visit(file: Path, tree: Any, chain: tuple[Path, ...]) -> None:
        if not isinstance(tree, Map):
            raise Mistake(Problem("a config is a map, with keys such as 'data' and 'pipeline'.", shown(file)))
        parents = tree.get("extends") or []
        if not isinstance(parents, list):
            parents = [parents]
        for name in parents:
            if not isinstance(name, Text):
                raise Mistake(Problem("takes a file or a list of files.", name.origin.place, "extends"))
            parent = (name.origin.folder / os.path.expanduser(name)).resolve()
            mistake = None
            if parent in chain:
                mistake = f"the files form a cycle: {' -> '.join(shown(link) for link in (*chain, parent))}."
            elif not parent.is_file():
                mistake = f"there is no file {parent}."
            elif len(layers) + len(chain) > MAX_FILES:
                mistake = f"a config may extend at most {MAX_FILES} files."
            if mistake:
                raise Mistake(Problem(mistake, name.origin.place, "extends"))
            if parent not in layers:  # a base that two parents share lies under both
                visit(parent, read_yaml(parent, problems), (*chain, parent))
        layers[file] = tree.without(["extends"])

    if isinstance(source, Path):
        visit(source.resolve(), read_yaml(source, problems), (source.resolve(),))
    else:
        visit(Path.cwd() / "config", from_python(source, Origin("config", Path.cwd())), ())
    tree = None
    for layer in layers.values():
        tree = merge(tree, layer)
    assert isinstance(tree, Map)
    return tree, list(dict.fromkeys(file.parent for file in reversed(layers)))


def parse_overrides(overrides: Overrides, problems: Problems) -> list[Override]:
    origin = Origin(COMMAND_LINE, Path.cwd())
    if isinstance(overrides, Mapping):
        return [Override(key, from_python(value, origin)) for key, value in overrides.items()]
    parsed: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        with problems.collect(COMMAND_LINE, key):
            if not equals or not all(key.split(".")) or key.count(".") > MAX_DEPTH:
                raise Mistake("an override is written key=value, as in training.epochs=3.")
            if key in parsed:
                raise Mistake("is given twice.")
            if text.startswith(("[", "{", '"', "'")):
                parsed[key] = parse_yaml(os.fsencode(text), lambda _: origin, problems)
            else:
                value = Text(text, origin)
                parsed[key] = None if value.is_null else value
    return [Override(*entry) for entry in parsed.items()]


def apply_override(tree: Map, override: Override) -> Map:
    origin = Origin(COMMAND_LINE, Path.cwd())
    *parents, last = override.key.split(".")
    if override.key == "extends":
        raise Mistake("can only be set in a file.")
    inside: Any = tree
    for parent in parents:
        inside = inside.get(parent) if isinstance(inside, Map) else None
    if isinstance(inside, Items) and last.isdigit():
        raise Mistake(f"a list is replaced whole, as in {'.'.join(parents)}=[96,48].")
    removes = override.value is None and parents in (["pipeline"], ["data"])
    known = inside if isinstance(inside, Map) else {}
    must_exist = removes or parents == ["parameters"]
    if must_exist and last not in known:
        raise Mistake(f"has no effect: '{parents[0]}' has no '{last}'.{suggest(last, known)}")
    layer = override.value
    for key in reversed(override.key.split(".")):
        layer = Map([(Text(key, origin), layer)], origin)
    merged: Map = merge(tree, layer)
    return merged
