"""A component built into a small experiment, with ways to run it on any of the rows."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from streamrun.engine.evaluate import forward
from streamrun.engine.metrics import MetricAccumulator
from streamrun.graph import encoding
from streamrun.graph.declaration import ENCODER, MODEL
from streamrun.graph.encoded_stream import EncodedStream
from streamrun.graph.values import Padded, Partial, Value, map_rows, rows_at, tensor_of
from streamrun.jobs.build import prepare_model
from streamrun.loader.encoded_split import EncodedSplit

NAME = "component"


class Trial:
    def __init__(self, config: Mapping[str, Any], folder: Path, fitted: Mapping[str, Any] | None = None) -> None:
        self.config, self.folder = config, folder
        self.setup = prepare_model(config, fitted=fitted, read_data=fitted is None)
        self.graph = self.setup.graph
        self.rows = self.setup.rows("train")
        self.node = self.graph.nodes[NAME]
        # A component with `Partial` inputs, such as `join`, gets all its rows from the first.
        self.sources = self.node.sources[:1] if self.node.declaration.covers_any else self.node.sources

    @cached_property
    def size(self) -> int:
        """The number of rows that the component runs on."""
        if self.node.role == ENCODER:
            return sum(part.size for part in self.rows.values())
        return len(tensor_of(self.inputs()[0]))

    def reopened(self) -> "Trial":
        """Built from what a run saves. Another seed shows whatever was drawn and not saved."""
        fitted = json.loads(json.dumps(self.graph.fitted()))
        weights = {name: weight.contiguous().clone() for name, weight in self.setup.model.state_dict().items()}
        other = Trial({**self.config, "seed": self.config["seed"] + 1}, self.folder, fitted)
        other.setup.model.load_weights(safetensors.torch.load(safetensors.torch.save(weights)))
        return other

    def inputs(self, rows: slice = slice(None)) -> list[Value]:
        """Fresh copies, padded no further than these rows need."""
        cover = self.graph.covers[self.sources[0]] if self.node.declaration.covers_any else self.node.cover
        needed = [*self.sources, *cover.masks]
        data = EncodedSplit(self.graph, self.rows, needed)
        batch = next(data.in_order(data.size))
        routes = forward(self.setup.model.eval(), data, batch, needed, self.setup.training)
        return [part_of(value, rows) for value in routes.shared_rows(self.sources, cover) or ()]

    def call(self, *values: Value) -> Any:
        if not self.node.declaration.covers_any:
            return self.node.call(*values)
        rows = len(tensor_of(values[0]))
        absent = [None] * (len(self.node.sources) - 1)
        return self.node.call(Partial(values[0], torch.arange(rows), rows), *absent)

    def outputs(self, values: Sequence[Value], training: bool = False) -> dict[str, Any]:
        self.setup.model.train(training)
        return self.node.by_stream(self.call(*values))

    @torch.no_grad()
    def results(self, *batches: Sequence[Value]) -> dict[str, list[Tensor]]:
        """By stream: each row without its padding or, for a loss or a metric, the score of all the batches."""
        batch_outputs = [self.outputs(values) for values in batches]
        if self.node.role == MODEL:
            rows: dict[str, list[Tensor]] = {name: [] for name in self.node.outputs}
            for outputs in batch_outputs:
                for name, output in outputs.items():
                    rows[name] += unpadded(output)
            return rows
        accumulator = MetricAccumulator([self.node], self.graph.device)
        for outputs in batch_outputs:
            accumulator.add_all(outputs)
        score = accumulator.compute().values[NAME]
        return {NAME: [torch.tensor(torch.nan if score is None else score)]}

    def encoded(self, *chunks: slice) -> dict[str, list[Tensor]]:
        """An encoder's rows, each chunk encoded by a call of its own."""
        (all_rows,) = self.rows.values()
        encoded_rows = []
        for chunk in chunks:
            rows = all_rows.taking(chunk)
            stored = EncodedStream(encoding.encode(self.graph, self.node, [rows]), self.node.hooks.expand)
            index = torch.arange(rows.size)
            batch = stored.gather(index, stored.longest(index.numpy()))
            encoded_rows += unpadded(stored.expanded(batch))
        return {NAME: encoded_rows}


def part_of(value: Value, rows: slice) -> Value:
    """A copy of some rows, padded no further than they need."""
    value = rows_at(value, rows)
    if isinstance(value, Padded):
        value = Padded(value.values[:, : max(1, int(value.lengths.max()))], value.lengths)
    return map_rows(lambda tensor: tensor.detach().clone(), value)


def unpadded(value: Value) -> list[Tensor]:
    if isinstance(value, Padded):
        return [row[:length] for row, length in zip(value.values, value.lengths.tolist(), strict=True)]
    return list(value)
