"""Reads the rows of coming batches from disk ahead of the step that needs them."""

import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from streamrun.graph.encoded_stream import EncodedStream

FROM_BYTES = 2**28  # smaller maps are soon in memory whole
WINDOW_BYTES = 2**26
READERS = 4  # a disk answers several requests at once


class Prefetcher:
    """Calls `touch` with the positions of coming rows on threads, so that their pages are in memory in time."""

    def __init__(self, touch: Callable[[np.ndarray], None], row_bytes: float) -> None:
        self.touch = touch
        self.window = max(1, int(WINDOW_BYTES / (row_bytes + mmap.PAGESIZE)))  # in rows
        self.pending: Sequence[Future[None]] = ()
        self._pool = ThreadPoolExecutor(READERS, "prefetch")
        self._began = self._asked = 0

    def ahead(self, positions: np.ndarray, done: int) -> None:
        """Keeps one to two windows of rows on their way, past the `done` rows of `positions` that have been fed."""
        goes_on = done > 0 and self._began <= done < self._asked
        if goes_on and done < self._asked - self.window:
            return
        start = self._asked if goes_on else done
        self._began, self._asked = done, done + 2 * self.window
        for late in self.pending:
            late.cancel()
        self.pending = [
            self._pool.submit(self.touch, part) for part in np.array_split(positions[start : self._asked], READERS)
        ]


def touch_rows(stream: EncodedStream, index: np.ndarray) -> None:
    if stream.is_sequence:
        touch(stream.values, stream.starts.numpy()[index], stream.host_lengths[index])
    else:
        touch(stream.values, index, 1)


def touch(values: Tensor, first: np.ndarray, count: np.ndarray | int) -> None:
    """Reads a byte from each page of `count` rows from each `first` on. NumPy lets the step run meanwhile."""
    content = values.view(-1).view(torch.uint8).numpy()
    row_bytes = values.nbytes // len(values)
    start = first.astype(np.int64) * row_bytes
    last = np.minimum(start + np.maximum(count * row_bytes, 1), len(content)) - 1
    while len(start):
        content.take(np.minimum(start, last))
        unfinished = start < last
        start, last = start[unfinished] + mmap.PAGESIZE, last[unfinished]
