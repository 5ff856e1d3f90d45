"""Typed parameters from a signature: the one declaration behind checking, the reference and the schema."""

import inspect
import math
import re
import types
import typing
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from streamrun.config.checking import check, plain
from streamrun.config.tree import Map, Text
from streamrun.config.values import FilePath, Untyped, Whole, read_untyped

Argument = inspect.Parameter

# The order in which a union's members try to read a value. Text comes last, since it would take anything.
_UNION_ORDER = {int: 0, float: 1, bool: 2, str: 4}
_OTHER_TYPES = 3
_CONTAINERS = {abc.Sequence: list, abc.Iterable: list, abc.Collection: list, abc.Mapping: dict}


def arguments_of(function: Callable[..., Any]) -> list[Argument]:
    """The arguments after `self`, with their annotations evaluated."""
    own = list(inspect.signature(function).parameters.values())
    only_variadic = len(own) > 1 and all(is_variadic(argument) for argument in own[1:])
    if only_variadic and typing.get_overloads(function):
        function = typing.get_overloads(function)[0]  # torch's recurrent layers name their arguments only there
        own = list(inspect.signature(function).parameters.values())
    return [
        argument.replace(annotation=evaluated(argument.annotation, function))
        for argument in own
        if argument.name != "self"
    ]


def constructor_arguments(target: type) -> list[Argument]:
    constructor = target.__init__  # type: ignore[misc]
    if constructor is object.__init__ or constructor.__qualname__ == "Module.__init__":
        return []
    return arguments_of(constructor)


def evaluated(annotation: Any, function: Callable[..., Any]) -> Any:
    """An annotation that was written as a string, as the type that it names in the function's module."""
    if isinstance(annotation, str):
        with suppress(Exception):  # a name that is imported only for type checkers leaves the value untyped
            holder = types.SimpleNamespace(__annotations__={"value": annotation})
            return typing.get_type_hints(holder, inspect.unwrap(function).__globals__, include_extras=True)["value"]
    return annotation


def is_variadic(argument: Argument) -> bool:
    return argument.kind in (Argument.VAR_POSITIONAL, Argument.VAR_KEYWORD)


class Parameters:
    """What a config may set on a class or function. A docstring line `name: text` describes that parameter."""

    def __init__(self, owner: str, arguments: Iterable[Argument], doc: str = "") -> None:
        arguments = list(arguments)
        self.owner = owner
        self.arguments = {argument.name: argument for argument in arguments if not is_variadic(argument)}
        self.open_ended = any(argument.kind is Argument.VAR_KEYWORD for argument in arguments)
        self.notes: dict[str, str] = {}
        prose = []
        for block in re.split(r"\n(?!  )", inspect.cleandoc(doc)):
            name, _, text = block.partition(": ")
            if name in self.arguments:
                self.notes[name] = " ".join(text.split())
            else:
                prose.append(block)
        self.description = "\n".join(prose).strip()

    @cached_property
    def model(self) -> type[BaseModel]:
        # Fields go by alias, since a parameter may well be called `schema` or `copy`.
        fields: dict[str, Any] = {}
        for index, (name, argument) in enumerate(self.arguments.items()):
            default = ... if argument.default is Argument.empty else argument.default
            fields[f"p{index}"] = _readable(_declared_type(argument)), Field(default, alias=name)
        config = ConfigDict(extra="allow" if self.open_ended else "forbid", allow_inf_nan=False)
        return create_model(self.owner, __config__=config, **fields)

    def read(self, tree: Map, key: str, also: Iterable[str] = (), later: Iterable[str] = ()) -> dict[str, Any]:
        """The typed values, defaults included. Parameters named in `later` may be left for the caller to fill."""
        left = {name for name in later if name in self.arguments and name not in tree}
        if left:
            rest = Parameters(self.owner, [self.arguments[name] for name in self.arguments if name not in left])
            rest.open_ended = self.open_ended
            return rest.read(tree, key, [*also, *left])
        typed = check(self.model, tree, key, self.owner, also)
        values = {name: getattr(typed, f"p{index}") for index, name in enumerate(self.arguments)}
        for name, argument in self.arguments.items():
            if isinstance(argument.default, tuple) and isinstance(values[name], list):
                values[name] = tuple(values[name])  # a config has no tuples, and the saved default must read back
        for name, value in (typed.model_extra or {}).items():
            if name not in tree.stale:
                values[str(name)] = read_untyped(value)
        return values

    def saved(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values that a config can spell. The rest are defaults that only Python can, such as a function."""
        return {name: plain(value) for name, value in values.items() if self._can_spell(name, value)}

    def _can_spell(self, name: str, value: Any) -> bool:
        if name not in self.arguments:
            return True
        if value is None:  # `size: int = None` is common, and null would not read back
            declared = _declared_type(self.arguments[name])
            return declared is Any or type(None) in get_args(declared)
        return _is_plain(plain(value))


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list):
        return all(map(_is_plain, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, str | int)


def _declared_type(argument: Argument) -> Any:
    if argument.annotation is not Argument.empty:
        return argument.annotation
    return type(argument.default) if isinstance(argument.default, bool | float | str) else Any


def _readable(annotation: Any) -> Any:
    """The annotation as a type that reads text: unions try numbers first, and drop what no config can spell."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        inner = arguments[0] if arguments[0] in (int, Path) else _readable(arguments[0])
        return Annotated[inner, *arguments[1:]]
    if origin in (Union, types.UnionType):
        return _readable_union(arguments)
    container = _CONTAINERS.get(origin, origin)
    if container in (list, tuple, dict, set) and arguments:
        return container[*(item if item is ... else _readable(item) for item in arguments)]
    if origin is Literal:
        is_text = all(isinstance(choice, str) for choice in arguments)
        return annotation if is_text else Annotated[annotation, BeforeValidator(read_untyped)]
    if annotation in (float, bool, str) or (isinstance(annotation, type) and issubclass(annotation, BaseModel | Enum)):
        return annotation
    if annotation is int:
        return Whole
    if annotation is Path:
        return FilePath
    return Untyped


def _readable_union(members: tuple[Any, ...]) -> Any:
    ordered = sorted(members, key=lambda member: _UNION_ORDER.get(_bare(member), _OTHER_TYPES))
    readable = [_readable(member) for member in ordered if member is not type(None)]
    usable = [member for member in readable if member is not Untyped]
    if not usable:
        return Untyped
    union = usable[0] if len(usable) == 1 else Annotated[Union[*usable], Field(union_mode="left_to_right")]
    if type(None) in members:
        return Annotated[union | None, BeforeValidator(_null)]
    return union


def _bare(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def _null(value: Any) -> Any:
    return None if isinstance(value, Text) and value.is_null else value
