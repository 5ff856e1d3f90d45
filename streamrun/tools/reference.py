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
    found = [
        describe(name, catalog.find(name))
        for catalog, describe in ((components, _component), (readers, _format))
        for name in (catalog.built_in if built_in_only else catalog.names())
    ]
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
        own = [entry for entry in found if entry.kind == kind]
        lines += ["", f"## {heading}"] * bool(own)
        for entry in own:
            lines += ["", f"### {entry.name}", "", entry.description]
            for header, rows in (PORT_HEADER, entry.ports), (PARAMETER_HEADER, entry.parameters):
                table = [header, ["---"] * len(header), *((f"`{name}`", *rest) for name, *rest in rows)]
                lines += [
                    "",
                    *("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in table),
                ] * bool(rows)
    return "\n".join(lines) + "\n"


def _component(name: str, target: Any) -> Entry:
    declaration = Declaration(name, target)
    ports = [(port.name, _takes(port, declaration)) for port in declaration.inputs.values()]
    description = declaration.parameters.description
    if outputs := declaration.outputs:
        description += f"\n\nOutputs: `NAME` ({outputs[0]}), {', '.join(f'`NAME.{port}`' for port in outputs[1:])}."
    special = dict.fromkeys(declaration.sizes, "whole number or stream") | dict.fromkeys(
        declaration.references, "component"
    )
    kind = ENCODER if declaration.encodes else declaration.role
    return Entry(name, kind, description, ports, _parameters(declaration.parameters, special))


def _format(name: str, reader: type) -> Entry:
    parameters = reader_parameters(name, reader)
    extensions = ", ".join(f"`{extension}`" for extension in getattr(reader, "extensions", ()))
    description = parameters.description + f"\n\nThe default for: {extensions}." * bool(extensions)
    return Entry(name, "format", description, [], _parameters(parameters, {}))


def _takes(port: Input, declaration: Declaration) -> str:
    one = "any stream" if declaration.exports else "a column" if port.takes == {Column} else str(port.port)
    one += " or a column" * (declaration.encodes and Column not in port.takes)
    return one + ", one or more" * port.many + ", optional" * (not port.required and not port.variadic)


def _parameters(parameters: Parameters, special: dict[str, str]) -> list[tuple[str, str, str, str]]:
    schema = parameters.model.model_json_schema()
    rows = []
    for name, argument in parameters.arguments.items():
        default = "from upstream" if name in FROM_UPSTREAM else "required"
        if argument.default is not Argument.empty and name not in FROM_UPSTREAM:
            value = plain(argument.default)
            default = (
                "" if value is None else json.dumps(value, default=lambda other: getattr(other, "__name__", "..."))
            )
        kind = special.get(name) or _type_words(schema["properties"][name], schema.get("$defs", {}))
        rows.append((name, kind, default, parameters.notes.get(name, "")))
    return rows


def _type_words(schema: dict[str, Any], definitions: dict[str, Any]) -> str:
    schema = definitions.get(schema.get("$ref", "").rpartition("/")[2], schema)
    if "anyOf" in schema:
        return " or ".join(
            dict.fromkeys(_type_words(part, definitions) for part in schema["anyOf"] if part.get("type") != "null")
        )
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return ", ".join(map(str, choices))
    if schema.get("type") == "array":
        return f"list of {_type_words(schema.get('items') or schema.get('prefixItems', [{}])[0], definitions)}"
    if schema.get("format") == "path" or schema.get("maxLength") == 1:
        return schema.get("format", "character")
    bounds = " and ".join(f"{sign} {schema[key]:g}" for key, sign in _BOUNDS.items() if key in schema)
    return f"{_WORDS.get(kind := schema.get('type', 'any'), kind)} {bounds}".strip()
