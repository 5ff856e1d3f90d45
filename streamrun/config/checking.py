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
        details_at: dict[tuple[Any, ...], list[Any]] = {}
        for detail in error.errors():
            details_at.setdefault(_written_path(tree, detail), []).append(detail)
    problems = []
    for path, details in details_at.items():
        # Every branch of a union complains. The branch that got furthest into the value is the one that was meant.
        if any(other != path and other[: len(path)] == path for other in details_at):
            continue
        dotted_key = ".".join(step for step in (key, *path) if isinstance(step, str) and step)
        problems.append(Problem(_message(model, path, details, owner, also), place_of(tree, *path), dotted_key))
    raise Mistake(*problems)


def keys_of(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def plain(value: Any) -> Any:
    """A typed value as the dicts, lists and scalars that a saved config holds."""
    if isinstance(value, BaseModel):
        aliases = {name: field.alias for name, field in type(value).model_fields.items()}
        return {aliases.get(name) or name: plain(item) for name, item in value}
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
    if detail["type"] == "missing":
        path.append(detail["loc"][-1])
    return tuple(path)


def _message(model: type[BaseModel], path: tuple[Any, ...], details: list[Any], owner: str, also: Iterable[str]) -> str:
    kind, given = details[0]["type"], details[0]["input"]
    if kind == "extra_forbidden":
        return _unknown_key(model, path, owner, also)
    if kind == "missing":
        return "is required."
    if given is None:
        return "needs a value."
    for detail in details:
        if detail["type"] == "value_error":
            return f"{detail['ctx']['error']}."
    expected = " or ".join(dict.fromkeys(_expected(detail) for detail in details))
    return f"should be {expected}, not {_described(given)}."


def _unknown_key(model: type[BaseModel], path: tuple[Any, ...], owner: str, also: Iterable[str]) -> str:
    name = path[-1]
    at_top = len(path) == 1
    known = _keys_at(model, path[:-1])
    if at_top:
        known += also
    hint = " Write 'key: value', with a space after the colon." if ":" in name or "=" in name else suggest(name, known)
    if owner and at_top:
        return f"{owner} has no parameter '{name}'.{hint}"
    return f"unknown key '{name}'.{hint}"


def _described(value: Any) -> str:
    if isinstance(value, dict):
        return "a map"
    if isinstance(value, list):
        return "a list"
    return repr(str(value)[:80])


def _expected(detail: Any) -> str:
    if detail["type"] == "too_short":
        return f"a list of at least {detail['ctx']['min_length']}"
    if detail["type"] == "too_long":
        return f"a list of at most {detail['ctx']['max_length']}"
    if detail["type"].endswith(("_type", "_parsing", "_number", "_float")):
        return _EXPECTED.get(detail["type"].split("_")[0], detail["msg"])
    return re.sub(r"^\w+ should (be )?", "", detail["msg"])


def _keys_at(model: type[BaseModel], path: tuple[Any, ...]) -> list[str]:
    models = [model]
    for step in path:
        nested = [inner for outer in models for inner in _models_in(keys_of(outer).get(step))]
        if nested:  # a list's index or a map's key leads to no new model
            models = nested
    return [key for inner in models for key in keys_of(inner)]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
