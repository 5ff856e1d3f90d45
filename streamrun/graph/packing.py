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
        self.layouts: dict[str, list[Any]] = {}  # the type and shape of each part
        self._parts: dict[str, IO[bytes]] = {}

    def add(self, chunk: Encoded) -> None:
        for part, tensor in chunk._asdict().items() if isinstance(chunk, Ragged) else [("values", chunk)]:
            dtype, (rows, *shape) = str(tensor.dtype).removeprefix("torch."), tensor.shape
            if part not in self._parts:
                self._parts[part], self.layouts[part] = self.open_part(f"{self.name}.{part}"), [dtype, 0, *shape]
            first, _, *usual = self.layouts[part]
            if (first, usual) != (dtype, shape):
                raise ValueError(f"it gave {first} {usual} for some rows, and {dtype} {shape} for others")
            self.layouts[part][1] += rows
            if tensor.numel():
                self._parts[part].write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)

    def add_all(self, chunks: Iterable[Encoded]) -> dict[str, list[Any]]:
        for chunk in chunks:
            self.add(chunk)
        return self.layouts


def unpacked(layouts: dict[str, list[Any]], parts: dict[str, np.ndarray], name: str = "stream") -> Encoded:
    tensors = {}
    with warnings.catch_warnings(action="ignore"):  # that a map is read-only
        for part, (dtype, *shape) in layouts.items():
            content, kind = parts[f"{name}.{part}"], getattr(torch, dtype)
            tensors[part] = (
                torch.from_numpy(content).view(kind).view(shape) if len(content) else torch.empty(shape, dtype=kind)
            )
    return Ragged(**tensors) if "lengths" in tensors else tensors["values"]
