"""Readers of plain text: a row for each line, or for each window of running text."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.config.values import Count
from streamrun.errors import shown
from streamrun.formats.arrow import as_sequences
from streamrun.formats.readers.text_blocks import Encoding, is_filled, lines_of, numbered_lines, unix_blocks

__all__ = ["Lines", "Windows"]

_BATCH_ITEMS = 2**20


class Lines:
    """A row for each line, with the columns `text` and `file`: the file's name without its extension.

    Blank lines are skipped. In aligned files they are rows with a missing value, so that the files stay in step.

    encoding: Such as `cp1252` or `utf-16`.
    """

    extensions = (".txt",)
    aligned = False

    def __init__(self, *, encoding: Encoding = "utf-8") -> None:
        self.encoding = encoding

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for text, _ in self._lines(file):
            yield pa.record_batch({"text": text, "file": _name(file, len(text))})

    def place(self, file: Path, row: int, wanted: Sequence[str]) -> str:
        for _, numbers in self._lines(file):
            if row < len(numbers):
                return f"{shown(file)}:{numbers[row]}"
            row -= len(numbers)
        return shown(file)

    def _lines(self, file: Path) -> Iterator[tuple[pa.Array, np.ndarray]]:
        for first, block in unix_blocks(file, self.encoding):
            lines = lines_of(block)
            numbers = np.arange(first, first + len(lines))
            filled = is_filled(lines)
            if filled.false_count and not self.aligned:
                lines, numbers = lines.filter(filled), numbers[filled.to_numpy(zero_copy_only=False)]
            yield lines, numbers


class Windows:
    """Running text, cut into rows for a language model.

    `text` is a list of characters or words, and `next` is the same list one item further on. `file` is the file's name
    without its extension. A file's last window may be shorter.

    size: The items in a window.
    stride: The items from one window's start to the next. By default `size`. With less, windows overlap, and are
      split by row range or by file, not at random.
    unit: Words are what lies between white space.
    encoding: Such as `cp1252` or `utf-16`.
    """

    extensions = ()

    def __init__(
        self,
        *,
        size: Count,
        stride: Count | None = None,
        unit: Literal["characters", "words"] = "characters",
        encoding: Encoding = "utf-8",
    ) -> None:
        self.size, self.stride, self.unit, self.encoding = size, stride or size, unit, encoding
        self.overlap = (size - 1) // self.stride

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        items = pa.array([], pa.string())
        start = covered = 0  # within `items`: where the next window starts, and where the last one ended
        for _, block in unix_blocks(file, self.encoding):
            done = min(start, len(items))
            items = pa.concat_arrays([items[done:], self._items(block)])
            start -= done
            covered -= done
            starts = np.arange(start, len(items) - self.size, self.stride)
            if len(starts):
                yield from self._windows(file, items, starts, self.size)
                start, covered = int(starts[-1]) + self.stride, int(starts[-1]) + self.size
        if max(start, covered) < len(items) - 1:
            yield from self._windows(file, items, np.array([start]), len(items) - 1 - start)

    def place(self, file: Path, row: int, wanted: Sequence[str]) -> str:
        item = row * self.stride
        for number, line in numbered_lines(file, self.encoding):
            item -= len(line) + 1 if self.unit == "characters" else len(line.split())
            if item < 0:
                return f"{shown(file)}:{number}"
        return shown(file)

    def _items(self, block: str) -> pa.Array:
        if self.unit == "words":
            words = pc.utf8_split_whitespace(pa.array([block])).flatten()
            return words.filter(pc.not_equal(words, ""))
        content = block.encode()
        # Every byte of UTF-8 that does not continue a character starts one.
        starts = np.flatnonzero(np.frombuffer(content + b"\0", np.uint8) & 0xC0 != 0x80).astype(np.int32)
        return pa.StringArray.from_buffers(len(block), pa.py_buffer(starts), pa.py_buffer(content))

    def _windows(self, file: Path, items: pa.Array, starts: np.ndarray, size: int) -> Iterator[pa.RecordBatch]:
        rows = max(1, _BATCH_ITEMS // size)
        for some in np.split(starts, range(rows, len(starts), rows)):
            places = (some[:, None] + np.arange(size)).reshape(-1)
            lengths = np.full(len(some), size)
            text = as_sequences(items.take(places), lengths)
            following = as_sequences(items.take(places + 1), lengths)
            yield pa.record_batch({"text": text, "next": following, "file": _name(file, len(some))})


def _name(file: Path, rows: int) -> pa.Array:
    return pa.repeat(Path(file.stem).stem if file.suffix.lower() == ".gz" else file.stem, rows)
