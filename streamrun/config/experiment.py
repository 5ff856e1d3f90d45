"""A whole config: its layers stacked, its parameters put in, and the sections that need no torch typed."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from streamrun.config.checking import check
from streamrun.config.layers import COMMAND_LINE, Override, Overrides, apply_override, parse_overrides, stack_files
from streamrun.config.parameters import Substitution
from streamrun.config.training import Training
from streamrun.config.tree import Map, place_of
from streamrun.config.values import Section, read_untyped
from streamrun.errors import Problems

SECTIONS = ("parameters", "data", "pipeline", "training")
TYPED_BY_TORCH = ("optimizer", "schedule", "trackers")
_OF_THE_OPTIMIZER = {"lr": "lr", "learning_rate": "lr", "weight_decay": "weight_decay", "momentum": "momentum"}


def _folder_name(name: str) -> str:
    if name in ("", ".", "..") or re.search(r"[/\\\0]", name):
        raise ValueError(f"'{name}' cannot be the name of a folder")
    return name


class Heading(Section):
    """The keys at the top of a config, outside any section."""

    name: Annotated[str, AfterValidator(_folder_name)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None


@dataclass
class Experiment:
    name: str
    seed: int
    parameters: dict[str, Any]
    data: Map
    pipeline: Map
    training: Training
    tree: Map  # all of it as written, for the place of any key
    folders: list[Path]  # where a user's own modules may lie
    overrides: list[Override]

    def place(self, key: str) -> str:
        return place_of(self.tree, *key.split("."))


def read_experiment(source: Path | Mapping[str, Any], overrides: Overrides, problems: Problems) -> Experiment:
    """Mistakes that leave the rest readable go to `problems`, and defaults stand in for what they spoilt."""
    tree, folders = stack_files(source, problems)
    parsed = parse_overrides(overrides, problems)
    for override in parsed:
        with problems.collect(COMMAND_LINE, override.key):
            tree = apply_override(tree, override)
    substitution = Substitution(_section(tree, "parameters", problems), problems)
    tree = substitution.apply(tree.without(["parameters"]))
    unused = substitution.parameters.keys() - substitution.used
    for key, _ in parsed:
        section, _, rest = key.partition(".")
        name = rest.partition(".")[0]
        if section == "parameters" and name in unused:
            problems.add(f"has no effect: nothing in the config uses ${name}.", COMMAND_LINE, key)

    heading, training = Heading(), Training()
    with problems.collect():
        heading = check(Heading, tree.without(SECTIONS), "", also=[*SECTIONS, "extends"])
    with problems.collect():
        training = _read_training(tree, problems)
    data = _named_entries(tree, "data", problems)
    pipeline = _named_entries(tree, "pipeline", problems)
    if not tree.get("data"):
        problems.add("a config needs a 'data' section with at least one data set.", place_of(tree, "data"))
    for key, message in training.mistakes(data):
        problems.add(message, place_of(tree, "training", *key.split(".")), f"training.{key}")
    return Experiment(
        name=heading.name or (source.stem if isinstance(source, Path) else "experiment"),
        seed=secrets.randbelow(2**31) if heading.seed is None else heading.seed,
        parameters=read_untyped(substitution.apply(substitution.parameters)),
        data=data,
        pipeline=pipeline,
        training=training,
        tree=tree,
        folders=folders,
        overrides=parsed,
    )


def _read_training(tree: Map, problems: Problems) -> Training:
    written = _section(tree, "training", problems).without(TYPED_BY_TORCH)
    for key, optimizer_key in _OF_THE_OPTIMIZER.items():
        if key in written:
            message = f"belongs to the optimizer: training.optimizer.{optimizer_key}."
            problems.add(message, place_of(written, key), f"training.{key}")
    return check(Training, written.without(_OF_THE_OPTIMIZER), "training", also=TYPED_BY_TORCH)


def _section(tree: Map, name: str, problems: Problems) -> Map:
    section = tree.get(name)
    if isinstance(section, Map):
        return section
    if section is not None:
        problems.add("should be a map.", place_of(tree, name), name)
    return Map([], tree.origin)


def _named_entries(tree: Map, section: str, problems: Problems) -> Map:
    entries = _section(tree, section, problems)
    kept = []
    for name, entry in entries.items():
        place, key = place_of(entries, name), f"{section}.{name}"
        if entry is None:
            continue
        if not re.fullmatch(r"\w[\w -]*", name):
            problems.add("a name is made of letters, digits, spaces, '_' and '-'.", place, key)
        elif not isinstance(entry, Map):
            example = "{train: rows.csv}" if section == "data" else "{type: mlp, inputs: features}"
            problems.add(f"should be a map, such as {example}.", place, key)
        else:
            kept.append(name)
    return entries.only(kept)
