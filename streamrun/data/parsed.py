"""Large columns of text as numbers, parsed once for both fitting and encoding."""

import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import IO

import numpy as np
import pyarrow as pa

from streamrun.data import cache

BLOCK_ROWS = 2**15

Parse = Callable[[pa.Array], np.ndarray]


class Parsed:
    """Blocks of numbers, kept in a file without a name, which goes when the process does."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self._offsets: dict[tuple[str, int], int] = {}
        self._lock, self._owner = threading.Lock(), os.getpid()

    def take(self, column: str, rows: np.ndarray, parse: Parse) -> np.ndarray:
        """Whole blocks are parsed, so `parse` also sees cells of other rows."""
        blocks = range(rows[0] // BLOCK_ROWS, rows[-1] // BLOCK_ROWS + 1)
        values = np.concatenate([self._block(column, block, parse) for block in blocks])
        return values.take(rows - blocks[0] * BLOCK_ROWS)

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=cache.folder())

    def _block(self, column: str, block: int, parse: Parse) -> np.ndarray:
        cells = self.table.column(column).slice(block * BLOCK_ROWS, BLOCK_ROWS)
        may_use_file = os.getpid() == self._owner  # a fork would share its position
        if may_use_file and (offset := self._offsets.get((column, block))) is not None:
            with self._lock:
                self._file.seek(offset)
                return np.frombuffer(self._file.read(8 * len(cells)), np.float64)
        values = np.concatenate([parse(chunk) for chunk in cells.chunks], dtype=np.float64)
        if may_use_file:
            with self._lock, suppress(OSError):  # without room, it is only parsed again
                offset = self._file.seek(0, os.SEEK_END)
                self._file.write(values.data)
                self._file.flush()
                self._offsets[column, block] = offset
        return values
