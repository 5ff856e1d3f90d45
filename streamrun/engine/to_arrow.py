"""Streams as Arrow batches: text in place of its ids, numbers in their own units, null where no row is."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from streamrun.config.training import Training
from streamrun.data.dataset import Rows
from streamrun.data.tokenising import joined
from streamrun.engine.evaluate import run_pass
from streamrun.engine.metrics import MetricAccumulator
from streamrun.formats.arrow import as_sequences, from_numpy, shape_of
from streamrun.graph.declaration import ENCODER, LOSS, METRIC
from streamrun.graph.dry_run import blank_rows
from streamrun.graph.model import Model
from streamrun.graph.node import Node
from streamrun.graph.routing import Routes, RowSubset
from streamrun.graph.spec import MISSING, Spec
from streamrun.graph.values import Padded, Value, rows_at
from streamrun.graph.wiring import column_of
from streamrun.loader.encoded_split import EncodedSplit


class StreamTable:
    """Some streams of a split. It has every row that any of them covers, within `cover`."""

    def __init__(
        self,
        model: Model,
        data: EncodedSplit,
        streams: Sequence[str],
        training: Training,
        cover: RowSubset | None = None,
    ) -> None:
        self.model = model
        self.data = data
        self.graph = data.graph
        self.training = training
        self.cover = cover or self.graph.wiring.everywhere
        self.keys = ["dataset", "row"] if len(self.graph.datasets) > 1 else ["row"]
        self.headers = {stream: self._header(stream, streams) for stream in streams}
        self._vocabularies: dict[str, pa.Array] = {}
        types = {"dataset": pa.string(), "row": pa.int64()}
        key_fields = [pa.field(key, types[key]) for key in self.keys]
        self.schema = pa.schema(key_fields + [self._field(stream) for stream in self.headers])

    @property
    def specs(self) -> dict[str, Spec]:
        specs = {}
        for stream, header in self.headers.items():
            if column_of(stream):
                specs[header] = Spec.of_column(self.schema.field(header).type)
            else:
                specs[header] = self.graph.specs[stream]
        return specs

    def batches(self) -> Iterator[pa.RecordBatch]:
        computed = [stream for stream in self.headers if not column_of(stream)]
        empty = True
        for batch, routes in run_pass(self.model, self.data, [*computed, *self.cover.masks], self.training):
            dataset, rows = next(self.data.rows_in(batch))
            cells = {stream: self._cells(stream, rows, routes) for stream in self.headers}
            has_a_value = np.any([covered for _, covered in cells.values()], 0)
            kept = has_a_value & routes.chosen(self.cover).cpu().numpy()
            keys = {"dataset": pa.repeat(dataset, rows.size), "row": pa.array(rows.numbers)}
            arrays = [*(keys[key] for key in self.keys), *(array for array, _ in cells.values())]
            typed = [
                pa.nulls(rows.size, kind) if array is None else array.cast(kind)
                for array, kind in zip(arrays, self.schema.types, strict=True)
            ]
            result = pa.record_batch(typed, self.schema)
            if kept.any():
                empty = False
                yield result if kept.all() else result.filter(kept)
        if empty:
            yield pa.RecordBatch.from_pylist([], self.schema)

    def _header(self, stream: str, streams: Sequence[str]) -> str:
        """A stream's name in the table. It gets the prefix `pipeline.` or `data.` only where names would clash."""
        column = column_of(stream)
        if column is None:
            return f"pipeline.{stream}" if stream in self.keys else stream
        return stream if column in (*self.keys, *streams) else column

    def _field(self, stream: str) -> pa.Field:
        if column := column_of(stream):
            schemas = (rows.source.table.schema for rows in self.data.rows.values())
            kinds = {schema.field(column).type for schema in schemas if column in schema.names}
            kind = next(iter(kinds), pa.string())
            shape, _ = shape_of(kind)
            if len(kinds) > 1 and not shape:  # the data sets disagree on its type
                kind = pa.string()
            return pa.field(self.headers[stream], kind)
        spec = self.graph.specs[stream]
        names = spec.names or (spec.vocabulary if spec.element == "float" else None)
        metadata = {"names": json.dumps(names)} if names and spec.shape == (len(names),) else None
        return pa.field(self.headers[stream], self._to_arrow(stream, blank_rows(spec)).type, metadata=metadata)

    def _cells(self, stream: str, rows: Rows, routes: Routes) -> tuple[pa.Array | None, np.ndarray]:
        """A stream's cells for the whole batch, and which rows it covers."""
        if column := column_of(stream):
            if column not in rows.source.table.column_names:
                return None, np.zeros(rows.size, bool)
            return rows.source.table.take(column, rows.numbers), np.ones(rows.size, bool)
        if stream not in routes.streams:
            return None, np.zeros(rows.size, bool)
        node = self.graph.producers[stream]
        if node.role in (LOSS, METRIC):
            array = _row_scores(self.model, node, routes)
        else:
            array = self._to_arrow(stream, routes.streams[stream])
        if len(array) == rows.size:
            return array, np.ones(rows.size, bool)
        covered = routes.chosen(node.cover).cpu().numpy()
        return array.take(pa.array(covered.cumsum() - 1, mask=~covered)), covered

    def _to_arrow(self, stream: str, value: Value) -> pa.Array:
        spec = self.graph.specs[stream]
        tensor = value.values[value.mask] if isinstance(value, Padded) else value
        values: Any = (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()
        if spec.scale:
            values = (values * np.array(spec.scale.std) + np.array(spec.scale.mean)).astype(np.float32)
        if spec.element == "text":
            if stream not in self._vocabularies:
                self._vocabularies[stream] = pa.array(spec.vocabulary, pa.string())
            ids = values.reshape(-1)
            array = self._vocabularies[stream].take(pa.array(ids, mask=ids < 0))
            for size in reversed(values.shape[1:]):
                array = pa.FixedSizeListArray.from_arrays(array, size)
        elif self.graph.producers[stream].role == ENCODER and (spec.vocabulary or spec.element == "float"):
            missing = np.isnan(values) if spec.element == "float" else values == MISSING
            array = from_numpy(values, missing)
        else:
            array = from_numpy(values)
        if isinstance(value, Padded):
            array = as_sequences(array, value.lengths.cpu().numpy())
        return joined(array, spec.spacing) if spec.joined else array


@torch.no_grad()
def _row_scores(model: Model, node: Node, routes: Routes) -> pa.Array:
    """A loss or a metric as a stream: what it would be for each row alone."""
    values = routes.shared_rows(node.sources, node.cover)
    assert values
    scores = []
    for row in range(routes.size(node.cover)):
        accumulator = MetricAccumulator([node], routes.device)
        accumulator.add(node.name, model.run_component(node, [rows_at(value, slice(row, row + 1)) for value in values]))
        scores.append(accumulator.compute().values[node.name])
    return pa.array(scores, pa.float32())
