"""The type and shape that a feature is read with: declared, from MindSpore's schema, or inferred."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.errors import Mistake, Problem, reason_of, shown, suggest
from streamrun.formats.arrow import as_sequences
from streamrun.formats.readers.tfrecord.examples import Feature
from streamrun.formats.readers.tfrecord.frames import Places

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_READABLE_AS = {"int64": _INTEGERS, "float32": ["float32", "float64"], "bytes": ["string", "bytes", "uint8", "int8"]}
_TYPES = list(dict.fromkeys(name for names in _READABLE_AS.values() for name in names))
_MAX_ELEMENTS = 2**28  # of a block's column, once gaps and padding are filled in


class Form(NamedTuple):
    """The type and shape of a feature's column."""

    type: str
    shape: tuple[int, ...] | None  # -1 is an axis of any length. None is a vector, as long as the records make it.


@dataclass
class Survey:
    """What the records of a file have shown of a feature."""

    kind: str
    counts: set[int] = field(default_factory=set)  # the least and the most of each block
    sizes: set[int] = field(default_factory=set)  # the same for a record's bytes
    is_text: bool = True

    def add(self, feature: Feature) -> None:
        self.counts |= {int(feature.counts.min()), int(feature.counts.max())}
        if feature.kind == "bytes":
            sizes = feature.counts * _longest(feature)
            self.sizes |= {int(sizes.min()), int(sizes.max())}
            self.is_text = self.is_text and _is_text(feature.values)

    def form(self, declared: Form | None) -> Form:
        if declared is None and self.kind == "bytes" and self.sizes != {1}:
            return Form("string" if self.is_text else "bytes", () if self.counts <= {0, 1} else (-1,))
        if declared:
            name = declared.type
        elif self.kind == "bytes":
            name = "uint8"
        else:
            name = self.kind
        lengths = self.sizes if self.kind == "bytes" and name in _INTEGERS else self.counts
        is_fixed = len(lengths) == 1 and max(lengths) > 0
        return Form(name, (max(lengths),) if is_fixed else (-1,))


def written_form(name: str, text: str) -> Form:
    """The form that `int64` or `float32[-1, 4]` stands for."""
    match = re.fullmatch(r"(\w+) ?(?:\[((?: *-?\d{1,9} *,)* *-?\d{1,9} *)\])?", text)
    if not match:
        raise Mistake(f"feature '{name}' should be a type such as int64, or float32[-1, 4] with a shape, not '{text}'.")
    return _checked(name, match[1], [int(size) for size in match[2].split(",")] if match[2] else [])


def read_schema(file: Path) -> tuple[dict[str, Form], int | None]:
    """The columns of MindSpore's schema file, and its number of rows."""
    try:
        schema = json.loads(file.read_bytes())
        columns = schema.get("columns") if isinstance(schema, dict) else None
        if isinstance(columns, list) and all(isinstance(entry, dict) and "name" in entry for entry in columns):
            columns = {str(entry["name"]): entry for entry in columns}
        if not (columns and isinstance(columns, dict) and all(isinstance(entry, dict) for entry in columns.values())):
            raise Mistake("a schema needs 'columns', with a type and a rank for each.")
        rows = schema.get("numRows", 0)
        if not isinstance(rows, int):
            raise Mistake("'numRows' should be a whole number.")
        forms = {name: _schema_form(name, entry) for name, entry in columns.items()}
        return forms, (rows if rows > 0 else None)
    except json.JSONDecodeError as error:
        raise Mistake(Problem(f"this is not JSON: {error.msg}.", f"{shown(file)}:{error.lineno}")) from None
    except (OSError, ValueError, RecursionError) as error:
        raise Mistake(f"cannot read the schema {file}: {reason_of(error)}.") from None
    except Mistake as mistake:
        raise Mistake(Problem(str(mistake), shown(file))) from None


def column(name: str, form: Form, feature: Feature | None, places: Places) -> pa.Array:
    """A block's cells: null where a record lacks the feature."""
    shape = (-1,) if form.shape is None else form.shape
    rows = len(places.offsets) - 1
    size = abs(math.prod(shape))
    if size * rows > _MAX_ELEMENTS:
        raise places.mistake(0, f"the shape {list(shape)} of feature '{name}' is far too large for these records.")
    leaf = {"string": pa.large_string(), "bytes": pa.large_binary()}.get(form.type) or pa.type_for_alias(form.type)
    if feature is None:
        feature = Feature("", np.zeros(0, np.int64), np.zeros(0, np.int64), pa.array([], leaf))
    elif form.type not in _READABLE_AS[feature.kind]:
        raise places.mistake(feature.records[0], f"feature '{name}' holds {feature.kind}, and cannot be {form.type}.")
    elif feature.kind == "bytes" and form.type in _INTEGERS:
        feature = _as_octets(feature, form)
    counts, open_ended = feature.counts, -1 in shape
    misfits = counts % size != 0 if open_ended else (counts != size) & (counts > 0)
    if misfits.any():
        index = int(misfits.argmax())
        message = f"feature '{name}' has {counts[index]:,} values, which do not make the shape {list(shape)}."
        raise places.mistake(feature.records[index], message)
    try:
        array = feature.values.cast(leaf)
    except pa.ArrowInvalid:
        index = _first_unfit(feature.values, leaf)
        message = f"feature '{name}' holds {feature.values[index].as_py()!r:.60}, which does not fit {form.type}."
        raise places.mistake(feature.records[np.searchsorted(counts.cumsum(), index, side="right")], message) from None
    for axis in reversed(range(len(shape))):
        if shape[axis] == -1:
            array = as_sequences(array, (counts // size).repeat(math.prod(shape[:axis])))
        else:
            array = pa.FixedSizeListArray.from_arrays(array, shape[axis])
    if len(array) == rows:
        return array
    present = feature.records if open_ended else feature.records[counts > 0]
    sources = np.full(rows, -1)
    sources[present] = np.arange(len(array))
    return array.take(pa.array(sources, mask=sources < 0))


def _schema_form(name: str, entry: dict[str, Any]) -> Form:
    keys = ("name", "type", "rank", "shape", "t_impl")
    for key in entry:
        if key not in keys:
            raise Mistake(f"column '{name}' has an unknown attribute '{key}'.{suggest(key, keys)}")
    shape, rank = entry.get("shape"), entry.get("rank")
    if shape is None and rank not in (0, 1, None):
        raise Mistake(f"column '{name}' has rank {rank}, and needs a shape.")
    return _checked(name, str(entry.get("type")), [] if shape is None and rank == 0 else shape)


def _checked(name: str, kind: str, shape: Any) -> Form:
    if kind not in _TYPES:
        raise Mistake(f"feature '{name}' has the unknown type '{kind}'.{suggest(kind, _TYPES)}")
    if shape is None:
        return Form(kind, None)
    is_list = isinstance(shape, list) and len(shape) <= 16
    if not is_list or not all(type(n) is int and (n > 0 or n == -1) for n in shape) or shape.count(-1) > 1:
        raise Mistake(f"the shape of feature '{name}' should be a list of positive sizes, of which one may be -1.")
    return Form(kind, tuple(shape))


def _as_octets(feature: Feature, form: Form) -> Feature:
    """As in MindSpore, spaces fill each string: to a row of the shape [-1, ...], or else to its record's longest."""
    lengths = pc.binary_length(feature.values).to_numpy()
    if form.shape and len(form.shape) > 1 and form.shape[0] == -1:
        filled = np.maximum(lengths, math.prod(form.shape[1:]))
    else:
        filled = _longest(feature).repeat(feature.counts)
    octets = np.frombuffer(feature.values.buffers()[2] or b"", np.uint8, lengths.sum())
    if (filled > lengths).any():
        octets = np.insert(octets, lengths.cumsum().repeat(filled - lengths), ord(" "))
    counts = np.diff(np.append(0, filled.cumsum())[feature.counts.cumsum()], prepend=0)
    return feature._replace(counts=counts, values=pa.array(octets.view(form.type)))


def _longest(feature: Feature) -> np.ndarray:
    """The length of each record's longest string."""
    lengths = np.append(pc.binary_length(feature.values).to_numpy(), 0)
    return np.maximum.reduceat(lengths, feature.counts.cumsum() - feature.counts) * (feature.counts > 0)


def _is_text(values: pa.Array) -> bool:
    try:
        return not pc.any(pc.match_substring(values.cast(pa.large_string()), "\0")).as_py()
    except pa.ArrowInvalid:
        return False


def _first_unfit(values: pa.Array, kind: pa.DataType) -> int:
    """The first value that cannot be cast to a type, by bisection."""
    low, high = 0, len(values)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            values[low:middle].cast(kind)
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low
