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

# An editor's YAML parser reads `$name`, `10%` and `1e-3` as text, so every type has to accept those.
_SPELLED = {"type": "string", "pattern": r"\$|^[-+.\d][\d.eE+-]* ?%?$"}
_SCALAR = ["string", "number", "boolean"]


def config_schema() -> Schema:
    components, readers = component_catalog(), reader_catalog()
    declared = {name: Declaration(name, components.find(name)).parameters for name in components.names()}
    formats = {name: data.reader_parameters(name, readers.find(name)) for name in readers.names()}
    shared: Schema = _properties(Common) | {"inputs": {}}
    dataset: Schema = _properties(data.Cells) | _properties(SplitSettings) | {split: {} for split in data.SPLITS}
    optimizers = classes_in(torch.optim, torch.optim.Optimizer)
    schedulers = classes_in(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler)
    tracker = _named(tracker_catalog().names())
    training = _properties(Training) | {
        "optimizer": _named(optimizers),
        "schedule": _named(["cosine", "linear", *schedulers]),
        "trackers": {"anyOf": [tracker, {"type": "array", "items": tracker}]},
    }
    sections = {
        "extends": {"type": ["string", "array"]},
        "parameters": {"type": "object"},
        "data": _entries("format", formats, dataset),
        "pipeline": _entries("type", declared, shared),
        "training": _closed(training),
    }
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "streamrun config"}
    return header | _closed(_properties(Heading) | sections)


def dereferenced(schema: Schema, definitions: Schema) -> Schema:
    """The definition that `$ref` points to, or the schema itself if it has none."""
    return definitions.get(schema.get("$ref", "").rpartition("/")[2], schema)


def _closed(properties: Schema) -> Schema:
    """A map with only these keys. None is required, since any key may come through `extends`."""
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _named(names: Any) -> Schema:
    """A name, or a map with that name as its `type`."""
    name = {"type": "string", "examples": list(names)}
    return {"anyOf": [name, {"type": ["object", "null"], "properties": {"type": name}}]}


def _entries(key: str, kinds: dict[str, Parameters], shared: Schema) -> Schema:
    """A map of named entries, whose `key` decides which other keys they have."""
    choices, cases = [], []
    for name, parameters in kinds.items():
        choices.append({"const": name, "description": parameters.description.partition("\n")[0]})
        is_this_kind = {"type": "object", "properties": {key: {"const": name}}, "required": [key]}
        keys: Schema = {shared_key: {} for shared_key in shared} | _properties(parameters.model, parameters.notes)
        cases.append({"if": is_this_kind, "then": _closed(keys) | {"additionalProperties": parameters.open_ended}})
    properties = shared | {key: {"anyOf": [*choices, {"type": "string", "pattern": r"[.$]"}]}}
    return {
        "type": "object",
        "additionalProperties": {"type": ["object", "null"], "properties": properties, "allOf": cases},
    }


def _properties(model: type[BaseModel], notes: dict[str, str] | None = None) -> Schema:
    schema = model.model_json_schema()
    properties = {}
    for key in keys_of(model):
        properties[key] = _as_written(schema["properties"][key], schema.get("$defs", {}))
        if notes and key in notes:
            properties[key]["description"] = notes[key]
    return properties


def _as_written(schema: Schema, definitions: Schema) -> Schema:
    """A type's schema, widened to all the ways that a config may spell it."""
    default = {"default": schema["default"]} if schema.get("default") is not None else {}
    return {"anyOf": [*_forms(schema, definitions), _SPELLED, {"type": "null"}]} | default


def _forms(schema: Schema, definitions: Schema) -> list[Schema]:
    """A list may be written as its only item, a section as its short form, and text as any scalar."""
    schema = dereferenced(schema, definitions)
    if "anyOf" in schema:
        return [form for part in schema["anyOf"] for form in _forms(part, definitions)]
    if schema.get("type") == "array":
        item = _as_written(schema.get("items", {}), definitions)
        return [{"type": "array", "items": item}, item]
    if "properties" in schema:
        inner = {key: _as_written(part, definitions) for key, part in schema["properties"].items()}
        return [_closed(inner) | {"additionalProperties": schema.get("additionalProperties", True)}, {"type": _SCALAR}]
    if schema.get("type") == "object":
        return [{"type": "object"}]
    if schema.get("type") == "string" and "enum" not in schema and "const" not in schema:
        return [{"type": _SCALAR}]
    return [{key: value for key, value in schema.items() if key not in ("title", "default")}]
