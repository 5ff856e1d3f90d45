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

_CONTROL_CHARACTERS = "".join(map(chr, range(32)))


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
    header = [pa.record_batch([[name] for name in names], names)] if dialect.header else []
    guards = 0
    for lines, count in in_order(lambda block: _csv_lines(block, dialect), itertools.chain(header, [first], blocks)):
        stream.write(lines)
        guards += count
    return guards


def write_json_lines(stream: IO[bytes], blocks: Iterator[pa.RecordBatch]) -> None:
    def lines(block: pa.RecordBatch) -> pa.Buffer:
        parts: list[str | pa.Array] = []
        for name, cells in zip(block.schema.names, block.columns, strict=True):
            before = ", " if parts else "{"
            parts += [f"{before}{json.dumps(name, ensure_ascii=False)}: ", as_json(cells)]
        return text_bytes(pc.binary_join_element_wise(*parts, "}\n", ""))

    for text in in_order(lines, blocks):
        stream.write(text)


def as_json(array: pa.Array) -> pa.Array:
    """Each cell as JSON text. Floats keep their bits, and what is missing or not finite is null."""
    kind = array.type
    if is_sequence(kind) or pa.types.is_fixed_size_list(kind):
        ends = np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy())
        items = pa.ListArray.from_arrays(np.concatenate([[0], ends]).astype(np.int32), as_json(array.flatten()))
        bracketed = pc.binary_join_element_wise("[", pc.binary_join(items, ", "), "]", "")
        text = pc.if_else(array.is_valid(), bracketed, None)
    elif pa.types.is_floating(kind):
        text = pc.if_else(pc.is_finite(array), _as_text(array), None)
    elif pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        text = array.cast(pa.string())
    elif pa.types.is_nested(kind):
        text = _dumped(array)
    else:
        text = _json_strings(_as_text(array))
    return text.fill_null("null")


def _json_strings(text: pa.Array) -> pa.Array:
    if holds(text, _CONTROL_CHARACTERS):
        return _dumped(text)
    for special in ("\\", '"'):
        if holds(text, special):
            text = pc.replace_substring(text, special, f"\\{special}")
    return pc.binary_join_element_wise('"', text, '"', "")


def _dumped(array: pa.Array) -> pa.Array:
    """The slow way, a cell at a time."""
    return pa.array([json.dumps(cell, ensure_ascii=False, default=str) for cell in array.to_pylist()], pa.string())


def _vector_width(kind: pa.DataType) -> int | None:
    """The length of a fixed vector, whose elements each get a column of a CSV."""
    shape, _ = shape_of(kind)
    return shape[0] if len(shape) == 1 else None


def _column_names(field: pa.Field) -> list[str]:
    width = _vector_width(field.type)
    if width is None or width <= 1:
        return [field.name]
    names = json.loads(field.metadata[b"names"]) if field.metadata else range(width)
    return [f"{field.name}.{name}" for name in names]


def _csv_lines(block: pa.RecordBatch, dialect: Dialect) -> tuple[pa.Buffer, int]:
    """The block's text, and how many cells were guarded."""
    columns, guards = [], 0
    for array in block.columns:
        width = _vector_width(array.type)
        text, count = _csv_cells(_elements(array, width) if width else array, dialect)
        guards += count
        if width and width > 1:
            vectors = pa.ListArray.from_arrays(np.arange(0, len(text) + 1, width, dtype=np.int32), text)
            text = pc.binary_join(vectors, dialect.separator)
        columns.append(text)
    columns[-1] = pc.binary_join_element_wise(columns[-1], "\n", "")
    return text_bytes(pc.binary_join_element_wise(*columns, dialect.separator)), guards


def _elements(vectors: pa.Array, width: int) -> pa.Array:
    """The elements of all vectors, null where their vector is."""
    if not vectors.null_count:
        return leaves(vectors)
    is_valid = vectors.is_valid().take(np.arange(len(vectors)).repeat(width))
    return pc.if_else(is_valid, leaves(vectors), None)


def _csv_cells(array: pa.Array, dialect: Dialect) -> tuple[pa.Array, int]:
    """Each cell as it is written, and how many were guarded."""
    text = pc.if_else(array.is_valid(), as_json(array), None) if pa.types.is_nested(array.type) else _as_text(array)
    is_number = pa.types.is_floating(array.type) or pa.types.is_integer(array.type)
    guards = 0
    if dialect.guard_formulas and not is_number:
        text, guards = guarded(text)
    special = f'{dialect.separator}"\r\n'
    may_hold_special = not is_number or re.search(r"[\w.+-]", special)  # a separator could be part of a number
    if may_hold_special and holds(text, special):
        escaped = "".join(f"\\x{{{ord(character):x}}}" for character in special)
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        text = pc.if_else(pc.match_substring_regex(text, f"[{escaped}]"), quoted, text)
    if text.null_count:
        text = text.fill_null("")
    return text, guards


def _as_text(array: pa.Array) -> pa.Array:
    if pa.types.is_binary(array.type) or pa.types.is_large_binary(array.type):
        encoded = [None if cell is None else base64.b64encode(cell).decode() for cell in array.to_pylist()]
        return pa.array(encoded, pa.string())
    if array.type in (pa.float32(), pa.float64()) and len(array):
        return _floats_as_text(array)
    return array.cast(pa.string())


def _floats_as_text(array: pa.Array) -> pa.Array:
    """The fewest digits that read back to the same bits. orjson is faster than Arrow, and keeps 1.0 a float."""
    values = array.to_numpy(zero_copy_only=False)
    listed = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
    ends = np.flatnonzero(np.frombuffer(listed, np.uint8) == ord(","))
    offsets = np.concatenate([[0], ends - np.arange(1, len(values)), [len(listed) - len(values) - 1]], dtype=np.int32)
    text = pa.StringArray.from_buffers(len(values), pa.py_buffer(offsets), pa.py_buffer(listed.translate(None, b"[,]")))
    finite = np.isfinite(values)
    return text if finite.all() else pc.if_else(finite, text, array.cast(pa.string()))
