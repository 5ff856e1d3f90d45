"""CSV and JSON Lines, formatted a column at a time on threads beside the model."""

import base64
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.files.parallel import in_order
from streamrun.formats.arrow import holds, is_sequence, leaves, shape_of, text_bytes
from streamrun.formats.formulas import guarded
from streamrun.formats.readers.headers import unique


class Dialect(NamedTuple):
    separator: str | None = None
    header: bool = True
    sep_line: bool = False
    guard_formulas: bool = True


def write_csv(stream: IO[bytes], blocks: Iterator[pa.RecordBatch], dialect: Dialect) -> int:
    """Returns how many cells were guarded from being read as formulas."""
    first = next(blocks)
    if dialect.sep_line:
        stream.write(f"sep={dialect.separator}\n".encode())
    names = unique(name for field in first.schema for name in _column_names(field))
    header = [pa.record_batch([[name] for name in names], names)] * dialect.header
    guards = 0
    for lines, count in in_order(lambda block: _csv_lines(block, dialect), itertools.chain(header, [first], blocks)):
        stream.write(lines)
        guards += count
    return guards


def write_json_lines(stream: IO[bytes], blocks: Iterator[pa.RecordBatch]) -> None:
    def lines(block: pa.RecordBatch) -> pa.Buffer:
        keys = (
            f"{', ' if i else '{'}{json.dumps(name, ensure_ascii=False)}: " for i, name in enumerate(block.schema.names)
        )
        parts = itertools.chain.from_iterable(zip(keys, map(as_json, block.columns), strict=True))
        return text_bytes(pc.binary_join_element_wise(*parts, "}\n", ""))

    for text in in_order(lines, blocks):
        stream.write(text)


def as_json(array: pa.Array) -> pa.Array:
    """Each cell as JSON text. Floats keep their bits, and what is missing or not finite is null."""
    kind = array.type
    if is_sequence(kind) or pa.types.is_fixed_size_list(kind):
        ends = np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy())
        items = pa.ListArray.from_arrays(np.concatenate([[0], ends]).astype(np.int32), as_json(array.flatten()))
        text = pc.if_else(
            array.is_valid(), pc.binary_join_element_wise("[", pc.binary_join(items, ", "), "]", ""), None
        )
    elif pa.types.is_floating(kind):
        text = pc.if_else(pc.is_finite(array), _as_text(array), None)
    elif pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        text = array.cast(pa.string())
    elif pa.types.is_nested(kind) or holds(text := _as_text(array), "".join(map(chr, range(32)))):
        cells = (array if pa.types.is_nested(kind) else text).to_pylist()
        text = pa.array([json.dumps(cell, ensure_ascii=False, default=str) for cell in cells], pa.string())
    else:
        for special in '\\"':
            text = pc.replace_substring(text, special, f"\\{special}") if holds(text, special) else text
        text = pc.binary_join_element_wise('"', text, '"', "")
    return text.fill_null("null")


def _column_names(field: pa.Field) -> list[str]:
    shape = shape_of(field.type)[0]
    if len(shape) != 1 or shape[0] is None:
        return [field.name]
    names = json.loads(field.metadata[b"names"]) if field.metadata else range(shape[0])
    return [f"{field.name}.{name}" for name in names] if shape[0] > 1 else [field.name]


def _csv_lines(block: pa.RecordBatch, dialect: Dialect) -> tuple[pa.Buffer, int]:
    columns, guards = [], 0
    for array in block.columns:
        shape = shape_of(array.type)[0]
        width = shape[0] if len(shape) == 1 else None
        if width:
            array = (
                pc.if_else(array.is_valid().take(np.arange(len(array) * width) // width), leaves(array), None)
                if array.null_count
                else leaves(array)
            )
        text = pc.if_else(array.is_valid(), as_json(array), None) if pa.types.is_nested(array.type) else _as_text(array)
        is_number = pa.types.is_floating(array.type) or pa.types.is_integer(array.type)
        if dialect.guard_formulas and not is_number:
            text, count = guarded(text)
            guards += count
        special = f'{dialect.separator}"\r\n'
        if (not is_number or re.search(r"[\w.+-]", special)) and holds(text, special):
            needs_quotes = pc.match_substring_regex(text, "[" + "".join(f"\\x{{{ord(c):x}}}" for c in special) + "]")
            text = pc.if_else(
                needs_quotes, pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', ""), text
            )
        text = text.fill_null("") if text.null_count else text
        if width and width > 1:
            text = pc.binary_join(
                pa.ListArray.from_arrays(np.arange(0, len(text) + 1, width, dtype=np.int32), text), dialect.separator
            )
        columns.append(text)
    columns[-1] = pc.binary_join_element_wise(columns[-1], "\n", "")
    return text_bytes(pc.binary_join_element_wise(*columns, dialect.separator)), guards


def _as_text(array: pa.Array) -> pa.Array:
    if pa.types.is_binary(array.type) or pa.types.is_large_binary(array.type):
        return pa.array([cell and base64.b64encode(cell).decode() for cell in array.to_pylist()], pa.string())
    if array.type in (pa.float32(), pa.float64()) and len(array):
        return _floats_as_text(array)
    return array.cast(pa.string())


def _floats_as_text(array: pa.Array) -> pa.Array:
    """The fewest digits that read back to the same bits. orjson finds them four times as fast as Arrow."""
    values = array.to_numpy(zero_copy_only=False)
    listed = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
    ends = np.flatnonzero(np.frombuffer(listed, np.uint8) == ord(","))
    offsets = np.concatenate([[0], ends - np.arange(1, len(values)), [len(listed) - len(values) - 1]], dtype=np.int32)
    text = pa.StringArray.from_buffers(len(values), pa.py_buffer(offsets), pa.py_buffer(listed.translate(None, b"[,]")))
    finite = np.isfinite(values)
    return text if finite.all() else pc.if_else(finite, text, array.cast(pa.string()))
