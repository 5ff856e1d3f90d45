"""From a column of images to tensors."""

import math
import statistics
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from streamrun.data.image_column import File, ImageFiles, arrays_of, holds_arrays
from streamrun.graph import Column, Count, FilePath, Mistake, OneOrMore, Positive

if TYPE_CHECKING:
    from streamrun.data.pictures import Frame, Header

__all__ = ["Image"]

Side = Annotated[Count, Field(le=16384)]
Sides = Side | Annotated[list[Side], Field(min_length=2, max_length=2)]

LONGEST_FITTED_SIDE = 256
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
SAMPLE = 256  # so many training images decide the size, and the mean and deviation


def height_and_width(sides: int | list[int]) -> list[int]:
    return [sides, sides] if isinstance(sides, int) else sides


class Image:
    """Images as floats between 0 and 1: channels, height, width. The column holds arrays, paths, or files as bytes.

    shape: Height and width, or one number for both. By default arrays keep theirs, and files take the median of the
        training images, shrunk to at most 256 a side.
    channels: 1, 3 or 4. By default arrays keep theirs, and files have 3 if any training image is in colour.
    resize: For an image of other proportions: `stretch` it, `crop` it, or `pad` it with black.
    centre: The share of each side that is kept, around the centre, before resizing.
    normalize: Gives each channel a mean of 0 and a deviation of 1, by a sample of the training images.
    mean: Subtracted from the pixels: one number, or one for each channel.
    std: Divides the pixels, after `mean`.
    max_value: The value that becomes 1. By default 255 for whole numbers, 65535 for 16 bits, and 1 for floats.
    template: Makes a path of the cell, as in `images/{}.png`. `{:06}` pads the cell with zeros.
    folder: Where paths start. By default the folder of the file that holds the cell.
    """

    adjustable = ("template", "folder")

    def __init__(
        self,
        *,
        shape: Sides | None = None,
        channels: Annotated[Count, Field(le=4)] | None = None,
        resize: Literal["stretch", "crop", "pad"] = "stretch",
        centre: Annotated[float, Field(gt=0, le=1)] = 1.0,
        normalize: bool = False,
        mean: OneOrMore[float] | None = None,
        std: OneOrMore[Positive] | None = None,
        max_value: Positive | None = None,
        template: str | None = None,
        folder: FilePath | None = None,
    ) -> None:
        if normalize and (mean or std):
            raise Mistake("'normalize' finds the mean and the deviation itself. Give it, or 'mean' and 'std'.")
        if channels == 2:
            raise Mistake("'channels' is 1 for grey, 3 for colour, or 4 for colour and transparency.")
        self.shape, self.channels, self.resize, self.centre = shape, channels, resize, centre
        self.normalize, self.mean, self.std, self.max_value = normalize, mean, std, max_value
        self.images = ImageFiles(template, folder)
        self.fitted: dict[str, Any]

    def costly(self, column: Column) -> bool:
        return not holds_arrays(column)

    def files(self, column: Column) -> list[str]:
        return self.images.paths(column)

    def fit(self, column: Column) -> dict[str, Any]:
        sample = _spread_sample(column)
        self.fitted = self._fit_arrays(sample[0]) if holds_arrays(column) else self._fit_files(column, sample)
        channels = self.fitted["channels"]
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values and len(values) not in (1, channels):
                raise Mistake(f"'{name}' has {len(values)} values, and the images have {channels} channels.")
        if not self.normalize:
            return self.fitted | {"mean": self.mean or [0.0], "std": self.std or [1.0]}
        pixels = torch.cat([self._scaled(torch.tensor(self.encode(part))) for part in sample])
        std, mean = torch.std_mean(pixels, (0, 2, 3), correction=0)
        return self.fitted | {"mean": mean.tolist(), "std": torch.where(std > 0, std, 1.0).tolist()}

    def encode(self, column: Column) -> np.ndarray:
        """Bytes stay bytes, a quarter of the memory, until `expand`."""
        if not len(column):  # a mask left none
            dtype = np.uint8 if self.fitted["bytes"] else np.float32
            return np.empty((0, self.fitted["channels"], *self.fitted["shape"]), dtype)
        if not holds_arrays(column):
            return self.images.pixels(self._decoded, column)
        pixels = arrays_of(column)
        if pixels.dtype != np.uint8:
            pixels = np.divide(pixels, self.max_value or _default_max_value(pixels.dtype), dtype=np.float32)
        pixels = self._with_channels(pixels, column)
        if list(pixels.shape[2:]) != self.fitted["shape"] or self.centre < 1:
            pixels = self._frame().around_arrays(pixels)
        if pixels.dtype == np.uint8 and not self.fitted["bytes"]:
            return pixels / np.float32(self.max_value or 255)
        return pixels

    def expand(self, stored: Tensor) -> Tensor:
        pixels = self._scaled(stored)
        if not (self.normalize or self.mean or self.std):
            return pixels
        return (pixels - _per_channel(self.fitted["mean"], pixels)) / _per_channel(self.fitted["std"], pixels)

    def _scaled(self, stored: Tensor) -> Tensor:
        return stored if stored.is_floating_point() else stored.float().div_(self.max_value or 255)

    def _fit_arrays(self, column: Column) -> dict[str, Any]:
        self.images.paths(column)  # refuses options that are meant for paths
        pixels = arrays_of(column)
        shape = height_and_width(self.shape) if self.shape else list(pixels.shape[2:])
        return {"shape": shape, "channels": self.channels or pixels.shape[1], "bytes": bool(pixels.dtype == np.uint8)}

    def _fit_files(self, column: Column, sample: list[Column]) -> dict[str, Any]:
        from streamrun.data import pictures

        headers = [header for part in sample for header in self.images.each(pictures.header, part)]
        modes = {header.mode for header in headers}
        # One colour image anywhere among grey ones must stay in colour.
        if not self.channels and len(headers) < len(column):
            for chunk in column.chunks():
                if "RGB" in modes:
                    break
                modes |= {header.mode for header in self.images.each(pictures.header, chunk)}
        channels = self.channels or (3 if "RGB" in modes else 1)
        shape = height_and_width(self.shape) if self.shape else _typical_shape(headers)
        return {"shape": shape, "channels": channels, "bytes": channels > 1 or pictures.FLOAT not in modes}

    def _decoded(self, file: File) -> np.ndarray:
        from streamrun.data import pictures

        frame, channels = self._frame(), self.fitted["channels"]
        if channels not in pictures.MODES:
            raise ValueError(f"an image file cannot give the {channels} channels that the training arrays had")
        mode = pictures.MODES[channels] if self.fitted["bytes"] or channels > 1 else pictures.FLOAT
        smallest_side = round(2 * max(frame.height, frame.width) / self.centre)
        image = pictures.decode(file, mode, smallest_side, self.max_value)
        return pictures.channels_first(frame.around(image))

    def _with_channels(self, pixels: np.ndarray, column: Column) -> np.ndarray:
        found, wanted = pixels.shape[1], self.fitted["channels"]
        if (found, wanted) == (1, 3):
            return pixels.repeat(3, 1)
        if (found, wanted) == (3, 1):
            grey = np.einsum("rchw,c->rhw", pixels, _LUMA)[:, None]
            return grey.round().astype(np.uint8) if pixels.dtype == np.uint8 else grey
        if found != wanted:
            raise column.mistake(0, f"holds arrays of {found} channels, which cannot become {wanted}.")
        return pixels

    def _frame(self) -> "Frame":
        from streamrun.data.pictures import Frame

        height, width = self.fitted["shape"]
        return Frame(height, width, self.resize, self.centre)


def _default_max_value(dtype: np.dtype) -> int:
    if dtype.kind in "fb":
        return 1
    return 65535 if dtype == np.uint16 else 255


def _per_channel(values: list[float], like: Tensor) -> Tensor:
    """The values as (channels, 1, 1). They are filled in on the device: a CUDA graph cannot copy from the host."""
    return torch.stack([like.new_full((1, 1), value) for value in values])


def _typical_shape(headers: list["Header"]) -> list[int]:
    """The median height and width, shrunk in proportion if they are large."""
    height = statistics.median_low(header.height for header in headers)
    width = statistics.median_low(header.width for header in headers)
    shrink = min(1, LONGEST_FITTED_SIDE / max(height, width))
    return [max(1, round(height * shrink)), max(1, round(width * shrink))]


def _spread_sample(column: Column) -> list[Column]:
    """Rows from all over the column, since files are often sorted by class."""
    step = math.ceil(len(column) / SAMPLE)
    return [Column(name, [rows.taking(slice(None, None, step))]) for name, rows in column.parts if rows.size]
