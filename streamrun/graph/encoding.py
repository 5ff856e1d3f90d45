"""Runs encoders: fitted on the training rows, and applied once to a whole split."""

import functools
import json
import math
import operator
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamrun.data.column import CHUNK_BYTES, CHUNK_ROWS, Column, chunks_of
from streamrun.data.dataset import Rows
from streamrun.errors import Mistake
from streamrun.files import progress
from streamrun.files.cache import key_of
from streamrun.files.cached_arrays import LARGE_BYTES, Open, cached_arrays
from streamrun.files.fingerprints import fingerprint_all
from streamrun.files.parallel import in_order
from streamrun.formats.arrow import leaves
from streamrun.graph.cache_keys import component_key
from streamrun.graph.calling import arrange, blamed_on
from streamrun.graph.declaration import ENCODER
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.packing import Encoded, Packer, unpacked
from streamrun.graph.values import Ragged
from streamrun.graph.wiring import column_of

COSTLY_CHUNK_ROWS = 256  # so that even a small split keeps every core busy

SplitRows = Mapping[str, Rows]  # by data set. One that lacks the split is absent.


class AsTensor:
    """A numeric column that is wired straight to a tensor port."""

    def encode(self, column: Column) -> np.ndarray | Ragged:
        elements = leaves(column.raw())
        values = elements.to_numpy(zero_copy_only=False)
        if elements.null_count or (values.dtype.kind == "f" and not np.isfinite(values).all()):
            index = int(np.argmax(~np.isfinite(values.astype(float))))
            message = "holds a missing or infinite value. 'tabular' and 'numbers' can handle missing ones."
            raise column.mistake(index, message, of_element=True)
        if values.dtype in (np.float64, np.uint64):
            largest = np.finfo(np.float32).max if values.dtype == np.float64 else np.iinfo(np.int64).max
            too_large = np.abs(values) > largest
            if too_large.any():
                index = int(too_large.argmax())
                raise column.mistake(index, f"holds {values[index]}, which is too large for a tensor.", of_element=True)
        values = values.astype({"f": np.float32, "b": np.bool_}.get(values.dtype.kind, np.int64))
        values = values.reshape(-1, *(size for size in column.shape if size is not None))
        lengths = column.lengths()
        return values if lengths is None else Ragged(values, lengths)


def columns_read(node: Node) -> list[str]:
    return [column for column in map(column_of, node.sources) if column]


def covered(graph: Graph, node: Node, rows: SplitRows) -> list[Rows]:
    """The rows of the data sets that a component runs on."""
    return [rows[name] for index, name in enumerate(graph.datasets) if index in node.cover.datasets and name in rows]


def fit(graph: Graph, node: Node, train: SplitRows) -> None:
    """Components that are `like` this one add their columns, and so share its vocabulary."""
    if not node.hooks.fit:
        return
    sharing = [other for other in graph.wiring.nodes.values() if other.valid and other.common.like == node.name]
    by_user = [_columns(graph, user, covered(graph, user, train)) for user in (node, *sharing)]
    by_user = [own for own in by_user if own]
    columns = [functools.reduce(operator.add, same_port) for same_port in zip(*by_user, strict=False)]

    def make(_: Open | None = None) -> str:
        with blamed_on(node), progress.task(f"Fitting '{node.name}'", None, shown=_is_large(columns)):
            return json.dumps(node.instance.fit(*arrange(node, columns)))

    def fit_key() -> str:
        read = [[(name, rows.key()) for name, rows in column.parts] for column in columns]
        return key_of(component_key(graph, node, with_state=False), read, [_file_digests(node, own) for own in by_user])

    # Through JSON at once, so that a fresh encoder and a loaded one cannot differ.
    if node.hooks.refit:
        node.instance.fitted = json.loads(make())
    else:
        large = _is_large(columns) or any(_is_costly(node, own) for own in by_user)
        node.instance.fitted = json.loads(cached_arrays("fitted", fit_key, make, large).facts)


def encode(graph: Graph, node: Node, parts: list[Rows]) -> Encoded:
    """A few rows of one data set."""
    (rows,) = parts
    return _encode_chunk(graph, node, rows)[0]


def encode_split(graph: Graph, node: Node, parts: list[Rows], notes: Counter[str]) -> Encoded:
    """Chunk by chunk on every core, and through the cache."""
    columns = [Column(name, parts) for name in columns_read(node)]
    size = sum(part.size for part in parts)
    costly = _is_costly(node, columns)
    row_bytes = _row_bytes(graph, node, parts)
    large = costly or _is_large(columns) or size * row_bytes >= 4 * LARGE_BYTES
    row_limit = COSTLY_CHUNK_ROWS if costly else CHUNK_ROWS
    chunk_rows = max(1, min(row_limit, int(CHUNK_BYTES / row_bytes)))

    def make(open_part: Open) -> dict[str, Any]:
        packer, all_notes = Packer(open_part), Counter[str]()
        chunks = (chunk for part in parts for chunk in chunks_of(part, columns_read(node), chunk_rows))
        title = f"Encoding '{node.name}' for {size:,} rows"
        with progress.task(title, size, shown=large and size > chunk_rows) as advance:
            for encoded, chunk_notes in in_order(functools.partial(_encode_chunk, graph, node), chunks):
                try:
                    packer.add(encoded)
                except ValueError as error:
                    raise Mistake(node.problem(f"needs to give every row the same type and shape: {error}.")) from None
                all_notes.update(chunk_notes)
                advance(_row_count(encoded))
        return {"layouts": packer.layouts, "notes": all_notes}

    from_files = all(part.source.files for part in parts)  # rows that Python hands over have no fingerprint
    cache_key = functools.partial(key, graph, node, parts) if from_files else None
    facts, content = cached_arrays("encoded", cache_key, make, large)
    notes.update(facts["notes"])
    return unpacked(facts["layouts"], content)


def key(graph: Graph, node: Node, parts: list[Rows]) -> str:
    """All that an encoder's result on these rows depends on."""
    mask = _mask_encoder(graph, node)
    mask_key = key(graph, mask, parts) if mask else None
    files = _file_digests(node, _columns(graph, node, parts))
    return key_of(component_key(graph, node), [part.key() for part in parts], mask_key, files)


def named_files(graph: Graph, node: Node, rows: SplitRows) -> list[str]:
    """Digests of the files that these rows' cells name, such as images."""
    if not node.hooks.files:
        return []
    read = set(columns_read(node))
    parts = [part for part in covered(graph, node, rows) if read <= set(part.source.table.column_names)]
    digests = _file_digests(node, _columns(graph, node, parts)) if parts else []
    return [digest for digest in digests if digest != fingerprint_all([])]


def _columns(graph: Graph, node: Node, parts: list[Rows]) -> list[Column]:
    """The cells that the encoder is given."""
    if node.mask:
        parts = [part.taking(_selected(graph, node, part)) for part in parts]
    return [Column(name, parts) for name in columns_read(node)]


def _file_digests(node: Node, columns: list[Column]) -> list[str]:
    """Digests of the files that an encoder says it reads for these cells."""
    if not node.hooks.files:
        return []
    digests = []
    with blamed_on(node):
        for same_part in zip(*(column.parts for column in columns), strict=True):
            names = [name for name, _ in same_part]
            _, rows = same_part[0]
            for chunk in chunks_of(rows, names):
                files = node.hooks.files(*arrange(node, [Column(name, [chunk]) for name in names]))
                digests.append(fingerprint_all(dict.fromkeys(files)))
    return digests


def _is_large(columns: list[Column]) -> bool:
    return any(rows.source.is_large for column in columns for _, rows in column.parts)


def _is_costly(node: Node, columns: list[Column]) -> bool:
    costly = node.hooks.costly
    with blamed_on(node):
        return bool(costly(*arrange(node, columns)) if callable(costly) else costly)


def _row_bytes(graph: Graph, node: Node, parts: list[Rows]) -> float:
    """About what a row takes once encoded. A path of ten bytes may become an image."""
    expanded = 4 * math.prod(graph.specs[node.name].item_shape) or 1
    if expanded * sum(part.size for part in parts) <= CHUNK_BYTES:
        return expanded
    sample = parts[0].taking(slice(4))
    encoded = encode(graph, node, [sample])
    values = encoded.values if isinstance(encoded, Ragged) else encoded
    return max(1, values.nbytes / sample.size)


def _row_count(encoded: Any) -> int:
    return len(encoded.lengths if isinstance(encoded, Ragged) else encoded)


def _encode_chunk(graph: Graph, node: Node, rows: Rows) -> tuple[Encoded, Counter[str]]:
    selected, notes = _selected(graph, node, rows), Counter[str]()
    with blamed_on(node), torch.no_grad():
        chosen = rows.taking(selected)
        result = node.instance.encode(*arrange(node, [Column(name, [chosen], notes) for name in columns_read(node)]))
        given = _row_count(result)
        if given != chosen.size:
            raise Mistake(f"should give one row for each of the {chosen.size:,} that it gets, and gave {given:,}.")
        if isinstance(result, Ragged):
            return Ragged(_tensor(result.values), _spread(_tensor(result.lengths).long(), selected)), notes
        return _spread(_tensor(result), selected), notes


def _mask_encoder(graph: Graph, node: Node) -> Node | None:
    """The encoder that makes a component's `when` mask, where that comes straight from a column."""
    producer = graph.producers.get(node.mask) if node.mask else None
    return producer if producer and producer.role == ENCODER else None


def _selected(graph: Graph, node: Node, rows: Rows) -> np.ndarray | slice:
    """The rows that pass an encoder's `when`, or all if that is only known during the step."""
    mask = _mask_encoder(graph, node)
    if mask is None:
        return slice(None)
    return np.concatenate([encode(graph, mask, [chunk]) for chunk in chunks_of(rows, columns_read(mask))])


def _spread(values: Tensor, selected: np.ndarray | slice) -> Tensor:
    """Puts the values at the selected rows, and zeros at the others."""
    if isinstance(selected, slice):
        return values
    full = values.new_zeros(len(selected), *values.shape[1:])
    full[torch.from_numpy(selected)] = values
    return full


def _tensor(values: Any) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.require(values, requirements=["C", "W"]))
    return tensor.float() if tensor.dtype == torch.float64 else tensor
