"""A JSON Schema of configs, for completion in editors. It is made from the declarations that check them."""

from typing import Any

import torch
from pydantic import BaseModel

from streamrun.config.checking import keys_of
from streamrun.config.experiment import Heading
from streamrun.config.signature import Parameters
from streamrun.config.training import Training
from streamrun.data import dataset_config as data
from streamrun.data.selection import SplitSettings
from streamrun.engine.factories import classes_in
from streamrun.graph.declaration import Declaration
from streamrun.graph.node import Common
from streamrun.jobs.build import component_catalog, reader_catalog
from streamrun.jobs.tracking import tracker_catalog

Schema = dict[str, Any]

# What an editor's YAML takes for text may be a parameter, a share or a number such as 1e-3.
_SPELLED = {"type": "string", "pattern": r"\$|^[-+.\d][\d.eE+-]* ?%?$"}
_SCALAR = ["string", "number", "boolean"]


def config_schema() -> Schema:
    components, readers = component_catalog(), reader_catalog()
    declared = {name: Declaration(name, components.find(name)).parameters for name in components.names()}
    formats = {name: data.reader_parameters(name, readers.find(name)) for name in readers.names()}
    shared: Schema = _properties(Common) | {"inputs": {}}
    dataset = {key: schema for model in (data.Cells, SplitSettings) for key, schema in _properties(model).items()}
    torch_parts = {
        "optimizer": _named(classes_in(torch.optim, torch.optim.Optimizer)),
        "schedule": _named(
            ["cosine", "linear", *classes_in(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler)]
        ),
    }
    tracker = _named(tracker_catalog().names())
    torch_parts["trackers"] = {"anyOf": [tracker, {"type": "array", "items": tracker}]}
    sections = {
        "extends": {"type": ["string", "array"]},
        "parameters": {"type": "object"},
        "data": _entries("format", formats, dataset | {split: {} for split in data.SPLITS}),
        "pipeline": _entries("type", declared, shared),
        "training": _closed(_properties(Training) | torch_parts),
    }
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "streamrun config"} | _closed(
        _properties(Heading) | sections
    )


def _closed(properties: Schema) -> Schema:
    """Nothing is required, since any key may come through `extends`."""
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _named(names: Any) -> Schema:
    name = {"type": "string", "examples": list(names)}
    return {"anyOf": [name, {"type": ["object", "null"], "properties": {"type": name}}]}


def _entries(key: str, kinds: dict[str, Parameters], shared: Schema) -> Schema:
    """A map of named entries, whose `key` decides which other keys they have."""
    choices = [{"const": name, "description": own.description.partition("\n")[0]} for name, own in kinds.items()]
    cases = [
        {
            "if": {"type": "object", "properties": {key: {"const": name}}, "required": [key]},
            "then": _closed({key: {} for key in shared} | _properties(own.model, own.notes))
            | {"additionalProperties": own.open_ended},
        }
        for name, own in kinds.items()
    ]
    properties = shared | {key: {"anyOf": [*choices, {"type": "string", "pattern": r"[.$]"}]}}
    return {
        "type": "object",
        "additionalProperties": {"type": ["object", "null"], "properties": properties, "allOf": cases},
    }


def _properties(model: type[BaseModel], notes: dict[str, str] | None = None) -> Schema:
    schema = model.model_json_schema()
    described = {key: {"description": note} for key, note in (notes or {}).items()}
    return {
        key: _as_written(schema["properties"][key], schema.get("$defs", {})) | described.get(key, {})
        for key in keys_of(model)
    }


def _as_written(schema: Schema, definitions: Schema) -> Schema:
    """A type's schema, widened to all the ways that a config may spell it."""
    default = {"default": schema["default"]} if schema.get("default") is not None else {}
    return {"anyOf": [*_forms(schema, definitions), _SPELLED, {"type": "null"}]} | default


def _forms(schema: Schema, definitions: Schema) -> list[Schema]:
    schema = definitions.get(schema.get("$ref", "").rpartition("/")[2], schema)
    if "anyOf" in schema:
        return [form for part in schema["anyOf"] for form in _forms(part, definitions)]
    if schema.get("type") == "array":
        item = _as_written(schema.get("items", {}), definitions)
        return [{"type": "array", "items": item}, item]
    if "properties" in schema:
        inner = {key: _as_written(part, definitions) for key, part in schema["properties"].items()}
        return [_closed(inner) | {"additionalProperties": schema.get("additionalProperties", True)}, {"type": _SCALAR}]
    if schema.get("type") == "object" or (schema.get("type") == "string" and not {"enum", "const"} & schema.keys()):
        return [{"type": "object" if schema["type"] == "object" else _SCALAR}]
    return [{key: value for key, value in schema.items() if key not in ("title", "default")}]
