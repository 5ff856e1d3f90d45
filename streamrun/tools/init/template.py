"""Writes the config for what was found: short, commented, and with a recipe that suits the size of the data."""

import math
import os
import re
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from streamrun.components.encoders.tabular import Labels
from streamrun.data.column import Column
from streamrun.errors import Mistake
from streamrun.formats.arrow import leaves
from streamrun.tools.init.column_types import Kind, is_regression, kind_of
from streamrun.tools.init.inspection import Found

SCHEMA_FILE = ".streamrun-schema.json"

Components = dict[str, dict[str, Any]]  # entries of the pipeline, by name

_TABULAR = (Kind.NUMBER, Kind.CATEGORY, Kind.DATE)  # each is a port of the encoder `tabular`
_USED = (*_TABULAR, Kind.TEXT, Kind.IMAGE)
# A column with a component's name would be hidden by it.
_NAMES = (
    r"(features|joined|target|logits|estimate|loss|accuracy|rmse|predictions?"
    r"|(words|embedded|pooled|pixels|maps|flat)(_\d+)?)(\..*)?|data\..*"
)


class Draft:
    """The decisions about a file: its task, and what each column is used as."""

    def __init__(self, found: Found, task: str | None) -> None:
        self.found, self.target = found, found.columns[found.target]
        self.kinds = {
            name: kind_of(column, self.target) for name, column in found.columns.items() if name != found.target
        }
        self.regression = task == "regression" if task else is_regression(self.target)
        if not any(kind in _USED for kind in self.kinds.values()):
            raise Mistake(f"there is no column to predict '{found.target}' from. {' '.join(self._left_out())}".strip())
        if found.rows < 10:
            raise Mistake(f"there are only {found.rows} rows, which is too few to split.")
        self.classes = []
        if self.regression:
            self.target.numbers()  # raises at a cell that is no number
        else:
            self.classes = Labels(lookalikes=None if self.target.shape else "merge").fit(self.target)
            if len(self.classes) < 2:
                raise Mistake(f"column '{found.target}' has only one value, so there is nothing to learn.")
        if not self.target.shape and len(self.classes) > max(20, len(self.target) // 2):
            raise Mistake(
                f"column '{found.target}' has {len(self.classes):,} different values in {len(self.target):,} rows, "
                "which is too many for classes."
            )

    def summary(self) -> list[str]:
        """What was decided, in sentences."""
        if self.regression:
            task = "a number (regression). For classes, use --task classification"
        else:
            examples = ", ".join(self.classes[:4])
            if len(self.classes) > 4:
                examples += ", ..."
            task = f"one of {len(self.classes):,} classes ({examples})"
        used = [f"{len(self._columns(kind))} {kind}" for kind in _USED if self._columns(kind)]
        return [f"Predicts '{self.found.target}' as {task}.", f"Columns used: {', '.join(used)}.", *self._left_out()]

    def text(self, folder: Path) -> str:
        """`folder` is where the config will lie."""
        files = self.found.files
        if Path(files).exists() or "*" in files:
            relative = os.path.relpath(Path(files).resolve(), folder.resolve())
            files = relative if relative.count("..") < 3 else str(Path(files).resolve())
        data = self.found.options | {"train": files, "validation": "10%", "test": "10%"}
        if not self.regression and not self.target.shape:
            data["stratify"] = self.found.target
        comments = [f"# {' '.join(line.split())}" for line in self.summary()]
        lines = [f"# yaml-language-server: $schema={SCHEMA_FILE}", *comments, "seed: 1", "", "data:", "  rows:"]
        lines += [_entry(key, value, 4) for key, value in data.items()]
        lines += ["", "pipeline:", *(_entry(name, entry, 2) for name, entry in self._pipeline().items())]
        batch_size = min(256, max(16, 2 ** round(math.log2(self.found.rows / 150))))
        patience = 10 if self.found.rows < 20_000 else 4
        lines += [
            "",
            "training:",
            "  epochs: 100  # at most",
            f"  early_stopping: {patience}  # validations without a better loss",
            f"  batch_size: {batch_size}",
            "  optimizer: {type: adamw, lr: 2e-3}",
        ]
        return "\n".join(lines) + "\n"

    def _columns(self, kind: Kind) -> list[str]:
        return [name for name, own in self.kinds.items() if own is kind]

    def _left_out(self) -> list[str]:
        return [f"Left out '{name}': {kind}." for name, kind in self.kinds.items() if kind not in _USED]

    def _pipeline(self) -> Components:
        branches = self._branches()
        pipeline: Components = {}
        for branch in branches:
            pipeline |= branch
        vectors = [list(branch)[-1] for branch in branches]
        if len(vectors) > 1:
            pipeline["joined"] = {"type": "concat", "inputs": vectors}
        target = _stream(self.found.target)
        head = {
            "type": "mlp",
            "inputs": list(pipeline)[-1],
            "hidden": [128, 128] if "features" in pipeline else [128],
            "dropout": 0.2,
            "size": "target",
        }
        if self.regression:
            pipeline["target"] = {"type": "numbers", "inputs": target}
            pipeline["estimate"] = head
            pipeline["loss"] = {"type": "mse", "inputs": ["estimate", "target"]}
            pipeline["rmse"] = {"type": "rmse", "inputs": ["estimate", "target"]}
        else:
            pipeline["target"] = {"type": "labels", "inputs": target} | self._label_options()
            pipeline["logits"] = head
            pipeline["loss"] = {"type": "cross_entropy", "inputs": ["logits", "target"]}
            pipeline["accuracy"] = {"type": "accuracy", "inputs": ["logits", "target"]}
            pipeline["prediction"] = {"type": "decode", "inputs": "logits"}
        ids = [_stream(name) for name in self._columns(Kind.ID)]
        answer = "estimate" if self.regression else "prediction"
        pipeline["predictions"] = {"type": "export", "inputs": [*ids, target, answer]}
        return pipeline

    def _branches(self) -> list[Components]:
        """Chains of components from columns to a vector: one for the tabular columns, one for each text or image."""
        branches: list[Components] = []
        ports = {str(kind): [_stream(name) for name in self._columns(kind)] for kind in _TABULAR if self._columns(kind)}
        if ports:
            categories = (self.found.columns[name] for name in self._columns(Kind.CATEGORY))
            branches.append({"features": {"type": "tabular", "inputs": ports} | _lookalikes(*categories)})
        for suffix, name in _numbered(self._columns(Kind.TEXT)):
            branches.append(_text_branch(name, suffix))
        for suffix, name in _numbered(self._columns(Kind.IMAGE)):
            branches.append(_image_branch(self.found.columns[name], suffix))
        return branches

    def _label_options(self) -> dict[str, Any]:
        options = _lookalikes(self.target)
        if min(self.target.counts().values()) < 5:  # such a class may have no training row
            options["unknown"] = "wrong"
        return options


def _text_branch(column: str, suffix: str) -> Components:
    words, embedded = f"words{suffix}", f"embedded{suffix}"
    return {
        words: {"type": "tokens", "inputs": _stream(column), "lowercase": True, "min_count": 2, "max_length": 256},
        embedded: {"type": "embedding", "inputs": words, "size": 64},
        f"pooled{suffix}": {"type": "pool", "inputs": embedded, "mode": "mean"},
    }


def _image_branch(column: Column, suffix: str) -> Components:
    pixels, maps = f"pixels{suffix}", f"maps{suffix}"
    options, stages = _image_options(column)
    return {
        pixels: {"type": "image", "inputs": _stream(column.name)} | options,
        maps: {"type": "convnet", "inputs": pixels, "channels": [16, 32, 64, 64][:stages], "norm": "batch"},
        f"flat{suffix}": {"type": "flatten", "inputs": maps},
    }


def _stream(column: str) -> str:
    return f"data.{column}" if re.fullmatch(_NAMES, column) else column


def _numbered(columns: list[str]) -> list[tuple[str, str]]:
    """Each column, after the suffix that its components' names get."""
    return [(f"_{number}" if len(columns) > 1 else "", name) for number, name in enumerate(columns, 1)]


def _lookalikes(*columns: Column) -> dict[str, str]:
    """The option that merges values which differ only in case or a final dot, if a column has such values."""
    for column in columns:
        spellings = {value.strip() for value in column.counts() if value}
        if len({value.casefold().removesuffix(".") for value in spellings}) < len(spellings):
            return {"lookalikes": "merge"}
    return {}


def _image_options(column: Column) -> tuple[dict[str, Any], int]:
    """The encoder's options, and how many stages bring the images down to a few cells a side."""
    if not column.shape:
        return {"shape": 48}, 4
    side = min(sorted(size for size in column.shape if size)[-2:])
    pixels = leaves(next(column.chunks()).raw()).to_numpy(zero_copy_only=False)
    brightest = np.nanmax(pixels).item()
    is_usual = 128 <= brightest <= 255 if pixels.dtype.kind != "f" else brightest <= 1
    options = {} if is_usual or brightest <= 0 else {"max_value": brightest}
    return options, max(1, min(4, int(math.log2(side)) - 1))


def _entry(key: str, value: Any, indent: int) -> str:
    """On one line where that fits, and otherwise a line for each key."""
    line = f"{' ' * indent}{key}: {_flow(value)}"
    if len(line) <= 120:
        return line
    if isinstance(value, dict):
        return "\n".join([f"{' ' * indent}{key}:", *(_entry(inner, item, indent + 2) for inner, item in value.items())])
    if not isinstance(value, list):
        return line
    # Spaces within a name are hidden meanwhile, so that lines break only between names.
    items = ", ".join(_flow(item).replace(" ", "\0") for item in value)
    wrapper = textwrap.TextWrapper(120, f"{' ' * indent}{key}: ", " " * (indent + len(key) + 3))
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.fill(f"[{items}]").replace("\0", " ")


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    if isinstance(value, str):
        value = value.replace("$", "$$")
    # Inside a list, YAML quotes a scalar as flow style needs. The brackets then come off.
    listed = yaml.safe_dump([value], default_flow_style=True, default_style=style, allow_unicode=True, width=2**30)
    return listed.strip()[1:-1]
