"""From a column of images to tensors."""

import numpy as np
from torch import Tensor

from streamrun.data.arrow import leaves
from streamrun.graph import Column, Mistake, Positive

__all__ = ["Image"]


class Image:
    """Images as floats: channels, height, width. Whole numbers are scaled to between 0 and 1.

    max_value: The value that becomes 1. By default 255 for whole numbers, and 1 for floats.
    """

    def __init__(self, *, max_value: Positive | None = None) -> None:
        self.max_value = max_value

    def encode(self, column: Column) -> np.ndarray:
        shape = tuple(size for size in column.shape if size is not None)
        if len(shape) not in (2, 3) or shape != column.shape:
            raise Mistake(f"needs arrays of height and width, and column '{column.name}' holds {column.type}.")
        pixels = leaves(column.raw()).to_numpy(zero_copy_only=False).reshape(-1, *shape)
        if len(shape) == 2:
            pixels = pixels[:, None]
        elif shape[2] <= 4 < shape[0]:
            pixels = pixels.transpose(0, 3, 1, 2)
        if pixels.dtype == np.uint8:
            return pixels  # a quarter of the memory, until `expand`
        return pixels / (self.max_value or (1 if pixels.dtype.kind == "f" else 255))

    def expand(self, stored: Tensor) -> Tensor:
        return stored if stored.is_floating_point() else stored.float().div_(self.max_value or 255)
