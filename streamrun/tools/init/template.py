"""Writes the config for what was found: short, commented, and with a recipe that suits the size of the data."""

import math
import os
import re
import textwrap
from collections.abc import Iterator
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

_USED = (Kind.NUMBER, Kind.CATEGORY, Kind.DATE, Kind.TEXT, Kind.IMAGE)
# A column with a component's name would be hidden by it.
_NAMES = (
    r"(features|joined|target|logits|estimate|loss|accuracy|rmse|predictions?"
    r"|(words|embedded|pooled|pixels|maps|flat)(_\d+)?)(\..*)?|data\..*"
)


class Draft:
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
        if self.regression:
            self.target.numbers()  # raises at a cell that is no number
        self.classes = (
            [] if self.regression else Labels(lookalikes=None if self.target.shape else "merge").fit(self.target)
        )
        if not self.regression and len(self.classes) < 2:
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
            classes = self.classes
            task = f"one of {len(classes):,} classes ({', '.join(classes[:4])}{', ...' * (len(classes) > 4)})"
        used = [f"{len(names)} {kind}" for kind in _USED if (names := self._columns(kind))]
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
        lines += ["", "pipeline:", *(_entry(name, entry, 2) for name, entry in self._pipeline())]
        batch_size = min(256, max(16, 2 ** round(math.log2(self.found.rows / 150))))
        patience = 10 if self.found.rows < 20_000 else 4
        lines += [
            "",
            "training:",
            "  epochs: 100  # at most",
            f"  early_stopping: {patience}  # validations without a better loss",
        ]
        lines += [f"  batch_size: {batch_size}", "  optimizer: {type: adamw, lr: 2e-3}"]
        return "\n".join(lines) + "\n"

    def _columns(self, kind: Kind) -> list[str]:
        return [name for name, own in self.kinds.items() if own is kind]

    def _left_out(self) -> list[str]:
        return [f"Left out '{name}': {kind}." for name, kind in self.kinds.items() if kind not in _USED]

    def _pipeline(self) -> Iterator[tuple[str, dict[str, Any]]]:
        vectors = []
        ports = {str(kind): [*map(_stream, self._columns(kind))] for kind in _USED[:3] if self._columns(kind)}
        if ports:
            categories = (self.found.columns[name] for name in self._columns(Kind.CATEGORY))
            yield "features", {"type": "tabular", "inputs": ports} | _lookalikes(*categories)
            vectors.append("features")
        for end, name in _numbered(self._columns(Kind.TEXT)):
            yield (
                f"words{end}",
                {"type": "tokens", "inputs": _stream(name), "lowercase": True, "min_count": 2, "max_length": 256},
            )
            yield f"embedded{end}", {"type": "embedding", "inputs": f"words{end}", "size": 64}
            yield f"pooled{end}", {"type": "pool", "inputs": f"embedded{end}", "mode": "mean"}
            vectors.append(f"pooled{end}")
        for end, name in _numbered(self._columns(Kind.IMAGE)):
            options, stages = _image_options(self.found.columns[name])
            yield f"pixels{end}", {"type": "image", "inputs": _stream(name)} | options
            yield (
                f"maps{end}",
                {"type": "convnet", "inputs": f"pixels{end}", "channels": [16, 32, 64, 64][:stages], "norm": "batch"},
            )
            yield f"flat{end}", {"type": "flatten", "inputs": f"maps{end}"}
            vectors.append(f"flat{end}")
        if vectors[1:]:
            yield "joined", {"type": "concat", "inputs": vectors}
        model, target = "estimate" if self.regression else "logits", _stream(self.found.target)
        yield "target", {"type": "numbers" if self.regression else "labels", "inputs": target} | self._label_options()
        head = {
            "type": "mlp",
            "inputs": "joined" if vectors[1:] else vectors[0],
            "hidden": [128, 128] if ports else [128],
        }
        yield model, head | {"dropout": 0.2, "size": "target"}
        yield "loss", {"type": "mse" if self.regression else "cross_entropy", "inputs": [model, "target"]}
        yield (metric := "rmse" if self.regression else "accuracy"), {"type": metric, "inputs": [model, "target"]}
        if not self.regression:
            yield "prediction", {"type": "decode", "inputs": model}
        ids = [*map(_stream, self._columns(Kind.ID))]
        yield "predictions", {"type": "export", "inputs": [*ids, target, model if self.regression else "prediction"]}

    def _label_options(self) -> dict[str, Any]:
        if self.regression:
            return {}
        is_rare = min(self.target.counts().values()) < 5  # such a class may have no training row
        return _lookalikes(self.target) | ({"unknown": "wrong"} if is_rare else {})


def _stream(column: str) -> str:
    return f"data.{column}" if re.fullmatch(_NAMES, column) else column


def _numbered(columns: list[str]) -> list[tuple[str, str]]:
    return [(f"_{number}" if columns[1:] else "", name) for number, name in enumerate(columns, 1)]


def _lookalikes(*columns: Column) -> dict[str, str]:
    spellings = [{value.strip() for value in column.counts() if value} for column in columns]
    return (
        {"lookalikes": "merge"}
        if any(len({value.casefold().removesuffix(".") for value in own}) < len(own) for own in spellings)
        else {}
    )


def _image_options(column: Column) -> tuple[dict[str, Any], int]:
    """The encoder's options, and how many stages bring the images down to a few cells a side."""
    if not column.shape:
        return {"shape": 48}, 4
    side = min(sorted(size for size in column.shape if size)[-2:])
    pixels = leaves(next(column.chunks()).raw()).to_numpy(zero_copy_only=False)
    brightest = np.nanmax(pixels).item()
    is_usual = 128 <= brightest <= 255 if pixels.dtype.kind != "f" else brightest <= 1
    return {} if is_usual or brightest <= 0 else {"max_value": brightest}, max(1, min(4, int(math.log2(side)) - 1))


def _entry(key: str, value: Any, indent: int) -> str:
    """On one line where that fits, and otherwise a line for each key."""
    if len(line := f"{' ' * indent}{key}: {_flow(value)}") <= 120:
        return line
    if isinstance(value, dict):
        return "\n".join([f"{' ' * indent}{key}:", *(_entry(inner, item, indent + 2) for inner, item in value.items())])
    if not isinstance(value, list):
        return line
    # Lines break between names alone.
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
    value = value.replace("$", "$$") if isinstance(value, str) else value
    return yaml.safe_dump(
        [value], default_flow_style=True, default_style=style, allow_unicode=True, width=2**30
    ).strip()[1:-1]
