"""A picture of some rows: their images, with other streams as captions."""

import math
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from streamrun.components.exporters import Splits
from streamrun.files.atomic import replacing
from streamrun.formats.arrow import leaves
from streamrun.graph import Count, Mistake, Spec, Streams

__all__ = ["ImageGrid"]

# In pixels.
_TILE_SIDE = 160
_GAP = 8
_LINE_HEIGHT = 15


class ImageGrid:
    """Draws images with captions into a PNG in the run's `exports` folder.

    The first input holds the images, and each other one is a line of the caption. The rows are spread over the split.

    rows: How many are shown.
    mistakes: Shows only rows whose last two captions differ, such as the label and the prediction.
    splits: By default `test`, or `validation` where there is no test split.
    """

    def __init__(
        self, streams: list[Spec], *, rows: Count = 24, mistakes: bool = False, splits: Splits | None = None
    ) -> None:
        if rows > 1024:
            raise Mistake("'rows' is at most 1024. 'export' writes every row.")
        self.rows, self.mistakes, self.splits = rows, mistakes, splits
        first = streams[0]
        if first.element != "float" or first.is_sequence or len(first.shape) != 3 or first.shape[0] not in (1, 3, 4):
            raise Mistake(f"its first input should be images, as 'image' makes them, and is {first}.")
        if mistakes and len(streams) < 3:
            raise Mistake("'mistakes' compares the last two inputs after the images. Add the label and the prediction.")

    def file(self, name: str, split: str) -> str:
        return f"{name}.{split}.png"

    def write(self, streams: Streams) -> Path | None:
        images, *captions = streams.specs
        chosen = self._chosen(streams, captions)
        if chosen is None:
            streams.say(f"'{streams.name}' has no rows of {streams.split} to show.")
            return None
        pixels = leaves(chosen[images].combine_chunks()).to_numpy(zero_copy_only=False)
        pixels = pixels.reshape(-1, *streams.specs[images].item_shape)
        lines = []
        for row in chosen.select(["row", *captions]).to_pylist():
            lines.append([f"{name}: {_text(value)}" for name, value in row.items()])
        path = streams.folder / self.file(streams.name, streams.split)
        with replacing(path) as stream:
            _sheet(np.nan_to_num(pixels), lines).save(stream, "PNG")
        return path

    def _chosen(self, streams: Streams, captions: list[str]) -> pa.Table | None:
        """The rows with the lowest random keys: an even sample, in one pass and little memory."""
        random = np.random.default_rng(0)
        kept: list[tuple[float, pa.RecordBatch]] = []  # a key and a row each, in source order
        for batch in streams.batches():
            drawn = random.random(len(batch))
            if self.mistakes and len(captions) >= 2:
                drawn[~_differ(batch[captions[-2]], batch[captions[-1]])] = np.inf
            key_to_beat = max(key for key, _ in kept) if len(kept) == self.rows else np.inf
            for index in sorted(drawn.argsort()[: self.rows]):
                if drawn[index] < key_to_beat:
                    # A copy, since a slice would keep the whole batch alive.
                    kept.append((drawn[index], pa.concat_batches([batch.slice(index, 1)])))
            lowest = np.argsort([key for key, _ in kept])[: self.rows]
            kept = [kept[index] for index in sorted(lowest)]
        return pa.Table.from_batches([row for _, row in kept]) if kept else None


def _differ(first: pa.Array, second: pa.Array) -> np.ndarray:
    """True for the rows that have both captions, if these are not the same."""
    pairs = zip(map(_text, first.to_pylist()), map(_text, second.to_pylist()), strict=True)
    return np.array([bool(one and other and one != other) for one, other in pairs], bool)


def _text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, list):
        return " ".join(map(_text, value))
    if isinstance(value, float):
        return f"{value:.4g}"
    return " ".join(str(value).split())


def _wrapped(lines: list[str]) -> list[str]:
    return [part for line in lines for part in textwrap.wrap(line, 26, max_lines=3)]


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    """With the channels last, as Pillow takes them."""
    low, high = min(0.0, pixels.min()), max(1.0, pixels.max())  # normalised images lie outside 0 to 1
    return ((pixels - low) * (255 / (high - low))).round().astype(np.uint8).transpose(0, 2, 3, 1)


def _sheet(pixels: np.ndarray, captions: list[list[str]]) -> Any:
    from PIL import Image, ImageDraw, ImageFont

    count, channels, image_height, image_width = pixels.shape
    zoom = _TILE_SIDE / max(image_height, image_width)
    height, width = max(1, round(image_height * zoom)), max(1, round(image_width * zoom))
    captions = [_wrapped(lines) for lines in captions]
    cell_width = _TILE_SIDE + _GAP
    cell_height = height + _LINE_HEIGHT * max(map(len, captions)) + _GAP
    columns = math.ceil(math.sqrt(1.5 * count))
    rows = math.ceil(count / columns)
    sheet = Image.new("RGB", (columns * cell_width + _GAP, rows * cell_height + _GAP), "white")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(12)
    for index, (values, lines) in enumerate(zip(_as_bytes(pixels), captions, strict=True)):
        row, column = divmod(index, columns)
        left, top = _GAP + column * cell_width, _GAP + row * cell_height
        image = Image.fromarray(values[..., 0] if channels == 1 else values[..., :3])
        sheet.paste(image.resize((width, height), Image.Resampling.NEAREST if zoom > 1 else None), (left, top))
        draw.rectangle((left - 1, top - 1, left + width, top + height), outline="lightgray")
        for number, line in enumerate(lines):
            draw.text((left, top + height + 1 + number * _LINE_HEIGHT), line, "black", font)
    return sheet
