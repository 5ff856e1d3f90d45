"""Image files as upright Pillow images of one mode and size."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps

from streamrun.errors import reason_of
from streamrun.files.parallel import in_order, workers

T = TypeVar("T")
File = str | bytes  # a path, or the content
Resize = Literal["stretch", "crop", "pad"]

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
FLOAT = "F"  # one channel that keeps more than 8 bits

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # some of Pillow's others start outside programs
_DEEP = ("I", "F")  # the first letters of Pillow's modes with more than 8 bits


class Unreadable(Exception):
    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index


class Header(NamedTuple):
    height: int
    width: int
    mode: str  # L, RGB or FLOAT: the least that holds it


class Frame(NamedTuple):
    """The size that images are brought to, and how."""

    height: int
    width: int
    resize: Resize = "stretch"
    centre: float = 1.0  # the share of each side that is kept

    def around(self, image: Image.Image) -> Image.Image:
        """The image at this size."""
        size = (self.width, self.height)
        if image.size == size and self.centre == 1:
            return image
        scales = [wanted / (side * self.centre) for wanted, side in zip(size, image.size, strict=True)]
        kept = [side * self.centre for side in image.size]
        if self.resize == "crop":
            kept = [min(side, wanted / max(scales)) for wanted, side in zip(size, kept, strict=True)]
        elif self.resize == "pad":
            size = (max(1, round(kept[0] * min(scales))), max(1, round(kept[1] * min(scales))))
        left, top = (image.width - kept[0]) / 2, (image.height - kept[1]) / 2
        image = image.resize(size, Image.Resampling.BILINEAR, (left, top, image.width - left, image.height - top))
        left, top = (size[0] - self.width) // 2, (size[1] - self.height) // 2
        return image.crop((left, top, left + self.width, top + self.height)) if left or top else image

    def around_arrays(self, pixels: np.ndarray) -> np.ndarray:
        """Any number of channels, of bytes or floats, with height and width last."""
        planes = [np.asarray(self.around(Image.fromarray(plane))) for plane in pixels.reshape(-1, *pixels.shape[-2:])]
        return np.reshape(planes, (*pixels.shape[:-2], self.height, self.width))


def header(file: File) -> Header:
    with _opened(file) as image:
        # A PNG may hold its EXIF block after the pixels, and asking for it would decode them.
        has_exif = image.format != "PNG" or "exif" in image.info
        is_turned = has_exif and image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        height, width = (image.width, image.height) if is_turned else (image.height, image.width)
        if image.mode[0] in _DEEP:
            return Header(height, width, FLOAT)
        return Header(height, width, "L" if image.mode[0] in "1L" else "RGB")


def decode(file: File, mode: str, at_least: int | None = None, max_value: float | None = None) -> Image.Image:
    """With `at_least`, a JPEG may come back smaller, down to that many pixels a side, which is far quicker.

    `max_value` is the value that becomes 1 in the mode FLOAT.
    """
    with _opened(file) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _converted(image, mode, max_value if mode == FLOAT else None)


def in_mode(pixels: np.ndarray, mode: str) -> np.ndarray:
    """Converts bytes shaped (channels, height, width) to the channels of another mode."""
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    return channels_first(_converted(image, mode))


def channels_first(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def read_all(function: Callable[[File], T], files: Sequence[File]) -> list[T]:
    """Applies a function to each file, on every core."""

    def run(start: int) -> list[T]:
        results = []
        for index, file in enumerate(files[start : start + step], start):
            try:
                results.append(function(file))
            except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
                raise Unreadable(index, _reason(error)) from None
        return results

    step = max(1, min(32, len(files) // workers()))
    with warnings.catch_warnings(action="ignore"):
        return [result for results in in_order(run, range(0, len(files), step)) for result in results]


@contextmanager
def _opened(file: File) -> Iterator[Image.Image]:
    with open(file, "rb") if isinstance(file, str) else io.BytesIO(file) as stream:
        yield Image.open(stream, formats=_FORMATS)


def _converted(image: Image.Image, mode: str, max_value: float | None = None) -> Image.Image:
    if image.mode[0] in _DEEP:
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        values = np.asarray(image, np.float32) / (max_value or (1 if image.mode == FLOAT else 65535))
        if not np.isfinite(values).all():
            raise ValueError("it holds a missing or infinite value")
        image = Image.fromarray(values if mode == FLOAT else (values.clip(0, 1) * 255).round().astype(np.uint8))
    elif mode == FLOAT:
        return Image.fromarray(np.asarray(_converted(image, "L"), np.float32) / (max_value or 255))
    elif image.has_transparency_data and mode != "RGBA":
        # The colour under a transparent pixel is arbitrary, and often that of the drawing itself.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _reason(error: Exception) -> str:
    if isinstance(error, Image.UnidentifiedImageError):
        return f"it is not an image in one of the formats {', '.join(_FORMATS)}"
    if isinstance(error, Image.DecompressionBombError):
        return f"it has more than the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels"
    return reason_of(error)
