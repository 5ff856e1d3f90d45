"""A stream's batch as plain arrays that need no pickle. Each has the batch's rows on its first axis."""

import hashlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from streamrun.data.dense import layout, spread
from streamrun.formats.arrow import leaves, shape_of
from streamrun.graph.spec import Spec
from streamrun.graph.values import Loss, Padded, Score, Value, tensor_of

# values: the elements, with zeros as padding
# lengths, lengths2, ...: the lengths of the lists on each uneven axis
# missing: which elements have no value
# zeros: how many zero bytes end each text, since NumPy drops them
# total, count: of a loss or a metric
# digest: stands for all the others
Parts = dict[str, np.ndarray]


def of_column(cells: pa.Array) -> Parts:
    index, lengths = layout(cells)
    elements = leaves(cells)
    if pa.types.is_dictionary(elements.type):
        elements = elements.dictionary_decode()
    uneven = [own for own, size in zip(lengths, shape_of(cells.type)[0], strict=True) if size is None]
    parts = {f"lengths{number if number > 1 else ''}": own for number, own in enumerate(uneven, 1)}
    return parts | {name: spread(values, index) for name, values in _elements(elements).items()}


def of_value(value: Value | Loss | Score, spec: Spec, keep_padding: bool) -> Parts:
    if isinstance(value, Loss | Score):
        return {"total": _numpy(value.total)[None], "count": _numpy(value.count)[None]}
    values = _numpy(tensor_of(value))
    if spec.element == "text":
        words = spec.vocabulary or ()
        values = np.array([words[i] if i >= 0 else "" for i in values.flat], np.str_).reshape(values.shape)
    if not isinstance(value, Padded):
        return {"values": values}
    if not keep_padding:  # what lies past a row's length is arbitrary
        values[~_numpy(value.mask)] = np.zeros((), values.dtype)
    return {"lengths": _numpy(value.lengths), "values": values}


def digested(parts: Parts) -> Parts:
    """A SHA-256 over dtypes, shapes and elements, the same on any byte order. A loss or metric stays as it is."""
    if "values" not in parts:
        return parts
    digest = hashlib.sha256()
    for name, array in sorted(parts.items()):
        if array.dtype.kind == "f":  # equal numbers get equal bits
            array = np.where(np.isnan(array), array.dtype.type(np.nan), array + 0)
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)
        digest.update(f"{name} {array.dtype.str} {array.shape}\n".encode() + array.tobytes())
    return {"digest": np.array(f"{kind_of(parts['values'])}{list(parts['values'].shape)} {digest.hexdigest()}")}


def kind_of(array: np.ndarray) -> str:
    return {"U": "text", "S": "bytes"}.get(array.dtype.kind, array.dtype.name)


def is_image(parts: Parts) -> bool:
    """Bytes or floats with height and width, and perhaps up to four channels before or after those."""
    if parts.keys() != {"values"}:
        return False
    values = parts["values"]
    if values.dtype != np.uint8 and values.dtype.kind != "f":
        return False
    return values.ndim == 3 or (values.ndim == 4 and min(values.shape[1], values.shape[3]) <= 4)


def intensities(images: np.ndarray) -> np.ndarray:
    return images / 255 if images.dtype == np.uint8 else images.astype(np.float64)


def _elements(elements: pa.Array) -> Parts:
    kind = elements.type
    parts = {"missing": elements.is_null().to_numpy(zero_copy_only=False)} if elements.null_count else {}
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        filled = elements.fill_null(pa.scalar(0).cast(kind)) if elements.null_count else elements
        return parts | {"values": filled.to_numpy(zero_copy_only=False)}
    if pa.types.is_nested(kind):
        elements = pa.array([json.dumps(cell, default=repr) for cell in elements.to_pylist()], pa.string())
    is_bytes = "binary" in str(elements.type)
    elements = elements.cast(pa.large_binary() if is_bytes else pa.large_string()).fill_null("")
    parts["values"] = np.array(elements.to_pylist(), bytes if is_bytes else str)
    lengths = pc.binary_length(elements) if is_bytes else pc.utf8_length(elements)
    zeros = lengths.to_numpy() - np.char.str_len(parts["values"])
    if zeros.any():
        parts["zeros"] = zeros
    return parts


def _numpy(value: object) -> np.ndarray:
    tensor = torch.as_tensor(value).cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()
