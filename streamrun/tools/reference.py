"""The reference of components and formats, made from their declarations."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from streamrun.config.checking import plain
from streamrun.config.signature import Argument, Parameters
from streamrun.data.column import Column
from streamrun.data.dataset_config import reader_parameters
from streamrun.graph.declaration import ENCODER, FROM_UPSTREAM, Declaration, Input
from streamrun.jobs.build import component_catalog, reader_catalog
from streamrun.tools.schema import dereferenced

PORT_HEADER = ("port", "takes")
PARAMETER_HEADER = ("parameter", "type", "default", "meaning")
KINDS = {
    "encoder": "Encoders",
    "model": "Models and transforms",
    "loss": "Losses",
    "metric": "Metrics",
    "exporter": "Exporters",
    "format": "Formats",
}

_WORDS = {"integer": "whole number", "string": "text", "boolean": "true or false", "object": "map"}
_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


class Entry(NamedTuple):
    name: str
    kind: str
    description: str
    ports: list[tuple[str, str]]
    parameters: list[tuple[str, str, str, str]]

    @property
    def summary(self) -> str:
        return self.description.partition("\n")[0]


def entries(built_in_only: bool = False) -> list[Entry]:
    components, readers = component_catalog(), reader_catalog()
    component_names = components.built_in if built_in_only else components.names()
    format_names = readers.built_in if built_in_only else readers.names()
    found = [_component(name, components.find(name)) for name in component_names]
    found += [_format(name, readers.find(name)) for name in format_names]
    return sorted(found, key=lambda entry: (list(KINDS).index(entry.kind), entry.name))


def entry(name: str, folders: Sequence[Path]) -> Entry:
    components, readers = component_catalog(folders), reader_catalog()
    if name in readers.names() and name not in components.names():
        return _format(name, readers.find(name))
    return _component(name, components.find(name))


def as_markdown(found: Sequence[Entry]) -> str:
    lines = [
        "# Components and formats",
        "",
        "`streamrun components --markdown` writes this page, and `streamrun components TYPE` prints one entry.",
        "The keys that all components share are in [Config](config.md).",
    ]
    for kind, heading in KINDS.items():
        of_kind = [entry for entry in found if entry.kind == kind]
        if of_kind:
            lines += ["", f"## {heading}"]
        for entry in of_kind:
            lines += ["", f"### {entry.name}", "", entry.description]
            if entry.ports:
                lines += ["", *_markdown_table(PORT_HEADER, entry.ports)]
            if entry.parameters:
                lines += ["", *_markdown_table(PARAMETER_HEADER, entry.parameters)]
    return "\n".join(lines) + "\n"


def _markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    return [line(header), line(["---"] * len(header)), *(line([f"`{name}`", *rest]) for name, *rest in rows)]


def _component(name: str, target: Any) -> Entry:
    declaration = Declaration(name, target)
    ports = [(port.name, _takes(port, declaration)) for port in declaration.inputs.values()]
    description = declaration.parameters.description
    if declaration.outputs:
        first, *others = declaration.outputs
        description += f"\n\nOutputs: `NAME` ({first}), {', '.join(f'`NAME.{port}`' for port in others)}."
    special = dict.fromkeys(declaration.sizes, "whole number or stream")
    special |= dict.fromkeys(declaration.references, "component")
    kind = ENCODER if declaration.encodes else declaration.role
    return Entry(name, kind, description, ports, _parameters(declaration.parameters, special))


def _format(name: str, reader: type) -> Entry:
    parameters = reader_parameters(name, reader)
    extensions = ", ".join(f"`{extension}`" for extension in getattr(reader, "extensions", ()))
    description = parameters.description
    if extensions:
        description += f"\n\nThe default for: {extensions}."
    return Entry(name, "format", description, [], _parameters(parameters, {}))


def _takes(port: Input, declaration: Declaration) -> str:
    if declaration.exports:
        text = "any stream"
    elif port.takes == {Column}:
        text = "a column"
    else:
        text = str(port.port)
    if declaration.encodes and Column not in port.takes:
        text += " or a column"
    if port.many:
        text += ", one or more"
    if not port.required and not port.variadic:
        text += ", optional"
    return text


def _parameters(parameters: Parameters, special: dict[str, str]) -> list[tuple[str, str, str, str]]:
    """`special` describes the types that a JSON Schema cannot."""
    schema = parameters.model.model_json_schema()
    rows = []
    for name, argument in parameters.arguments.items():
        kind = special.get(name) or _type_words(schema["properties"][name], schema.get("$defs", {}))
        rows.append((name, kind, _default_words(name, argument), parameters.notes.get(name, "")))
    return rows


def _default_words(name: str, argument: Argument) -> str:
    if name in FROM_UPSTREAM:
        return "from upstream"
    if argument.default is Argument.empty:
        return "required"
    value = plain(argument.default)
    if value is None:
        return ""
    return json.dumps(value, default=lambda other: getattr(other, "__name__", "..."))


def _type_words(schema: dict[str, Any], definitions: dict[str, Any]) -> str:
    """A JSON Schema in words, as in "list of whole number > 0"."""
    schema = dereferenced(schema, definitions)
    if "anyOf" in schema:
        options = [_type_words(part, definitions) for part in schema["anyOf"] if part.get("type") != "null"]
        return " or ".join(dict.fromkeys(options))
    if "enum" in schema:
        return ", ".join(map(str, schema["enum"]))
    if "const" in schema:
        return str(schema["const"])
    kind = schema.get("type", "any")
    if kind == "array":
        item = schema.get("items") or schema.get("prefixItems", [{}])[0]
        return f"list of {_type_words(item, definitions)}"
    if schema.get("format") == "path":
        return "path"
    if schema.get("maxLength") == 1:
        return "character"
    bounds = " and ".join(f"{sign} {schema[key]:g}" for key, sign in _BOUNDS.items() if key in schema)
    return f"{_WORDS.get(kind, kind)} {bounds}".strip()
