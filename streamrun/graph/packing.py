"""A stream's rows as cached arrays: written chunk by chunk, and read back as tensors without a copy."""

import warnings
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from streamrun.files.cached_arrays import Open
from streamrun.graph.values import Ragged

Encoded = Tensor | Ragged


class Packer:
    def __init__(self, open_part: Open, name: str = "stream") -> None:
        self.open_part, self.name = open_part, name
        self.layouts: dict[str, list[Any]] = {}  # [dtype, *shape] of each part
        self._parts: dict[str, IO[bytes]] = {}

    def add(self, chunk: Encoded) -> None:
        if isinstance(chunk, Ragged):
            self._append("values", chunk.values)
            self._append("lengths", chunk.lengths)
        else:
            self._append("values", chunk)

    def _append(self, part: str, tensor: Any) -> None:
        dtype = str(tensor.dtype).removeprefix("torch.")
        rows, *shape = tensor.shape
        if part not in self._parts:
            self._parts[part] = self.open_part(f"{self.name}.{part}")
            self.layouts[part] = [dtype, 0, *shape]
        first_dtype, rows_before, *first_shape = self.layouts[part]
        if (first_dtype, first_shape) != (dtype, shape):
            raise ValueError(f"it gave {first_dtype} {first_shape} for some rows, and {dtype} {shape} for others")
        self.layouts[part] = [dtype, rows_before + rows, *shape]
        if tensor.numel():
            self._parts[part].write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)

    def add_all(self, chunks: Iterable[Encoded]) -> dict[str, list[Any]]:
        for chunk in chunks:
            self.add(chunk)
        return self.layouts


def unpacked(layouts: dict[str, list[Any]], parts: dict[str, np.ndarray], name: str = "stream") -> Encoded:
    tensors = {}
    with warnings.catch_warnings(action="ignore"):  # that a map is read-only
        for part, (dtype_name, *shape) in layouts.items():
            content, dtype = parts[f"{name}.{part}"], getattr(torch, dtype_name)
            if len(content):
                tensors[part] = torch.from_numpy(content).view(dtype).view(shape)
            else:
                tensors[part] = torch.empty(shape, dtype=dtype)
    return Ragged(**tensors) if "lengths" in tensors else tensors["values"]
