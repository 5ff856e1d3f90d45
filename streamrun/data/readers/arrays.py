"""Readers of numeric arrays, whose first axis is the row."""

import math
import struct
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from streamrun.config.tree import shown
from streamrun.data.arrow import from_numpy
from streamrun.data.files import open_bytes
from streamrun.errors import Mistake, Problem

__all__ = ["Idx", "Npz"]

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class Idx:
    """The format of MNIST. A file is one column: name it in `files`."""

    extensions = (".idx", "-ubyte")

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with open_bytes(file) as stream:
            content = stream.read()
        if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _IDX_TYPES or not 0 < content[3] <= 8:
            raise Mistake(Problem("this is not an IDX file: its first four bytes are wrong.", shown(file)))
        start = 4 + 4 * content[3]
        shape = struct.unpack(f">{content[3]}I", content[4:start].ljust(start - 4, b"\0"))
        dtype = np.dtype(_IDX_TYPES[content[2]])
        if len(content) != (size := start + math.prod(shape) * dtype.itemsize) or 0 in shape:
            raise Mistake(Problem(f"the header promises {size:,} bytes, and there are {len(content):,}.", shown(file)))
        values = np.frombuffer(content, dtype, offset=start).astype(dtype.newbyteorder("="), copy=False)
        yield pa.record_batch({"values": from_numpy(values.reshape(shape))})


class Npz:
    """NumPy's archive. Each array is a column."""

    extensions = (".npz",)

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        try:
            with np.load(file, allow_pickle=False) as archive:
                yield pa.record_batch({name: from_numpy(archive[name]) for name in archive.files})
        except (ValueError, zipfile.BadZipFile) as error:
            raise Mistake(Problem(f"cannot read this as npz: {error}", shown(file))) from None
