"""Reads a tree with a declared type, and words pydantic's findings as problems with file, line and a suggestion."""

import re
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from streamrun.config.tree import Map, place_of
from streamrun.errors import Mistake, Problem, suggest

Model = TypeVar("Model", bound=BaseModel)

_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "path": "a path",
    "list": "a list, as in [a, b]",
    "tuple": "a list, as in [a, b]",
    "dict": "a map",
    "model": "a map",
}


def check(model: type[Model], tree: Any, key: str, owner: str = "", also: Iterable[str] = ()) -> Model:
    """`tree`, found at `key`, as a `model`. Unknown keys are named as `owner`'s parameters; `also` adds suggestions."""
    if isinstance(tree, Map) and model.model_config.get("extra") != "allow":
        tree = tree.without(tree.stale - set(keys_of(model)))
    try:
        return model.model_validate(tree)
    except ValidationError as error:
        found: dict[tuple[Any, ...], list[Any]] = {}
        for detail in error.errors():
            found.setdefault(_written_path(tree, detail), []).append(detail)
    # Every branch of a union complains. The branch that got furthest into the value is the one that was meant.
    paths = [path for path in found if not any(other != path and other[: len(path)] == path for other in found)]
    raise Mistake(
        *(
            Problem(
                _message(model, path, found[path], owner, also),
                place_of(tree, *path),
                ".".join(str(step) for step in (key, *path) if isinstance(step, str) and step),
            )
            for path in paths
        )
    )


def keys_of(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def plain(value: Any) -> Any:
    """A typed value as the dicts, lists and scalars that a saved config holds."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {(fields[name].alias if name in fields else None) or name: plain(item) for name, item in value}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    return str(value) if isinstance(value, Path | str) else value


def _written_path(tree: Any, detail: Any) -> tuple[Any, ...]:
    """The error's location without the labels that pydantic gives to a union's branches."""
    path = []
    for step in detail["loc"]:
        if (isinstance(tree, dict) and step in tree) or (isinstance(tree, list) and step in range(len(tree))):
            path.append(step)
            tree = tree[step]
    return (*path, detail["loc"][-1]) if detail["type"] == "missing" else tuple(path)


def _message(model: type[BaseModel], path: tuple[Any, ...], details: list[Any], owner: str, also: Iterable[str]) -> str:
    kind, given = details[0]["type"], details[0]["input"]
    if kind == "extra_forbidden":
        name, at_top = path[-1], len(path) == 1
        hint = suggest(name, [*_keys_at(model, path[:-1]), *(also if at_top else ())])
        if ":" in name or "=" in name:
            hint = " Write 'key: value', with a space after the colon."
        return f"{owner} has no parameter '{name}'.{hint}" if owner and at_top else f"unknown key '{name}'.{hint}"
    if kind == "missing":
        return "is required."
    if given is None:
        return "needs a value."
    for detail in details:
        if detail["type"] == "value_error":
            return f"{detail['ctx']['error']}."
    expected = " or ".join(dict.fromkeys(_expected(detail) for detail in details))
    found = "a map" if isinstance(given, dict) else "a list" if isinstance(given, list) else repr(str(given)[:80])
    return f"should be {expected}, not {found}."


def _expected(detail: Any) -> str:
    if detail["type"] in ("too_short", "too_long"):
        bound = detail["ctx"].get("min_length") or detail["ctx"].get("max_length")
        return f"a list of at {'least' if detail['type'] == 'too_short' else 'most'} {bound}"
    if detail["type"].endswith(("_type", "_parsing", "_number", "_float")):
        return _EXPECTED.get(detail["type"].split("_")[0], detail["msg"])
    return re.sub(r"^\w+ should (be )?", "", detail["msg"])


def _keys_at(model: type[BaseModel], path: tuple[Any, ...]) -> list[str]:
    models = [model]
    for step in path:
        models = [inner for outer in models for inner in _models_in(keys_of(outer).get(step))] or models
    return [key for inner in models for key in keys_of(inner)]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
