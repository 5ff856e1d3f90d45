"""A picture of some rows: their images, with other streams as captions."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from streamrun.components.exporters import Splits
from streamrun.files.atomic import replacing
from streamrun.formats.arrow import leaves
from streamrun.graph import Count, Mistake, Spec, Streams

__all__ = ["ImageGrid"]

_TILE, _GAP, _LINE = 160, 8, 15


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
        (images, spec), *others = streams.specs.items()
        captions = [name for name, _ in others]
        chosen = self._chosen(streams, captions)
        if chosen is None:
            streams.say(f"'{streams.name}' has no rows of {streams.split} to show.")
            return None
        pixels = leaves(chosen[images].combine_chunks()).to_numpy(zero_copy_only=False).reshape(-1, *spec.item_shape)
        lines = [
            [f"{name}: {_text(value)}" for name, value in row.items()]
            for row in chosen.select(["row", *captions]).to_pylist()
        ]
        path = streams.folder / self.file(streams.name, streams.split)
        with replacing(path) as stream:
            _sheet(np.nan_to_num(pixels), lines).save(stream, "PNG")
        return path

    def _chosen(self, streams: Streams, captions: list[str]) -> pa.Table | None:
        """The rows with the lowest random keys: an even sample, in one pass and little memory."""
        random, keys = np.random.default_rng(0), np.empty(0)
        kept: list[pa.RecordBatch] = []
        for batch in streams.batches():
            drawn = random.random(len(batch))
            if self.mistakes and captions[1:]:
                pairs = zip(*(batch[name].to_pylist() for name in captions[-2:]), strict=True)
                texts = [(_text(first), _text(second)) for first, second in pairs]
                drawn[[first == second or not (first and second) for first, second in texts]] = np.inf
            keys = np.concatenate([keys, drawn])
            best = sorted(index for index in keys.argsort()[: self.rows] if keys[index] < np.inf)
            kept = [kept[i] if i < len(kept) else pa.concat_batches([batch.slice(i - len(kept), 1)]) for i in best]
            keys = keys[best]
        return pa.Table.from_batches(kept) if kept else None


def _text(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_text, value))
    return f"{value:.4g}" if isinstance(value, float) else "" if value is None else " ".join(str(value).split())


def _sheet(pixels: np.ndarray, captions: list[list[str]]) -> Any:
    import textwrap

    from PIL import Image, ImageDraw, ImageFont

    low, high = min(0.0, pixels.min()), max(1.0, pixels.max())  # normalised images lie outside 0 to 1
    pixels = ((pixels - low) * (255 / (high - low))).round().astype(np.uint8).transpose(0, 2, 3, 1)
    zoom = _TILE / max(pixels.shape[1:3])
    height, width = (max(1, round(side * zoom)) for side in pixels.shape[1:3])
    wrapped = [[part for line in lines for part in textwrap.wrap(line, 26, max_lines=3)] for lines in captions]
    columns = math.ceil(math.sqrt(1.5 * len(pixels)))
    across, down = _TILE + _GAP, height + _LINE * max(map(len, wrapped)) + _GAP
    sheet = Image.new("RGB", (columns * across + _GAP, math.ceil(len(pixels) / columns) * down + _GAP), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for index, (values, lines) in enumerate(zip(pixels, wrapped, strict=True)):
        left, top = _GAP + index % columns * across, _GAP + index // columns * down
        image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values[..., :3])
        sheet.paste(image.resize((width, height), Image.Resampling.NEAREST if zoom > 1 else None), (left, top))
        draw.rectangle((left - 1, top - 1, left + width, top + height), outline="lightgray")
        for number, line in enumerate(lines):
            draw.text((left, top + height + 1 + number * _LINE), line, "black", font)
    return sheet
