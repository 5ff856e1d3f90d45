"""The TFRecord container: each record is its length, a checksum of that, its bytes, and a checksum of those."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

import google_crc32c
import numpy as np

from streamrun.errors import Mistake, Problem, shown
from streamrun.files.paths import open_bytes

BLOCK_BYTES = 2**21
FEW_RECORDS = 64  # a block costs a fixed time to decode, so one that had fewer is followed by a larger one
MAX_RECORD_BYTES = 2**31  # protobuf's own limit

_HEADER, _FOOTER = 12, 4


class Places(NamedTuple):
    """Where a block's records lie in their file. In a compressed file, bytes are counted after unpacking."""

    file: Path
    first: int
    offsets: np.ndarray

    def mistake(self, record: int, message: str) -> Mistake:
        place = f"{shown(self.file)} (record {self.first + record}, offset {self.offsets[record]})"
        return Mistake(Problem(message, place))


class Block(NamedTuple):
    """Whole records whose checksums are right."""

    content: bytes
    starts: np.ndarray
    ends: np.ndarray
    places: Places


def blocks(file: Path) -> Iterator[Block]:
    with _open(file) as stream:
        pieces, offset, first = [b""], 0, 0
        missing = 0  # the bytes that the record at the end of `pieces` still lacks
        size = BLOCK_BYTES
        while piece := stream.read(size):
            pieces.append(piece)
            missing -= len(piece)
            if missing > 0:
                continue
            block, used, missing = _whole_records(b"".join(pieces), file, first, offset)
            pieces = [block.content[used:]]
            offset += used
            first += len(block.starts)
            if len(block.starts) < FEW_RECORDS:
                size = 4 * BLOCK_BYTES
            if used:
                yield block
        if pieces[0]:
            raise Places(file, first, np.array([offset])).mistake(0, "the file ends within this record.")


def _open(file: Path) -> IO[bytes]:
    """TensorFlow does not mark a compressed file in its name."""
    with open_bytes(file) as stream:
        header = stream.read(_HEADER)
    if header[:3] == b"\x1f\x8b\x08" and _length(header) is None:
        return cast(IO[bytes], gzip.open(file))
    return open_bytes(file)


def _whole_records(content: bytes, file: Path, first: int, offset: int) -> tuple[Block, int, int]:
    """The records that `content` holds whole, the bytes that they take, and how many more the next one needs."""
    spans: dict[bytes, int] = {}  # by header, so that the checksum of a length is computed once
    edges, sums = [0], []
    at, size = 0, len(content)
    missing = 0
    fault = ""
    while at + _HEADER <= size:
        header = content[at : at + _HEADER]
        span = spans.get(header)
        if span is None:
            length = _length(header)
            if length is None or length > MAX_RECORD_BYTES:
                fault = "the checksum of its length is wrong" if length is None else f"it claims {length:,} bytes"
                break
            span = spans[header] = _HEADER + length + _FOOTER
        end = at + span
        if end > size:
            missing = end - size
            break
        sums.append(google_crc32c.value(content[at + _HEADER : end - _FOOTER]))
        edges.append(end)
        at = end
    bounds = np.array(edges)
    block = Block(content, bounds[:-1] + _HEADER, bounds[1:] - _FOOTER, Places(file, first, bounds + offset))
    stored = np.frombuffer(content, np.uint8)[block.ends[:, None] + np.arange(_FOOTER)].view("<u4")[:, 0]
    damaged = stored != _masked(np.array(sums, np.int64))
    if damaged.any():
        raise block.places.mistake(int(damaged.argmax()), "the record is damaged: the checksum of its data is wrong.")
    if fault:
        what = "the record is damaged" if offset + at else "this is not a TFRecord file, or it is damaged"
        raise block.places.mistake(len(sums), f"{what}: {fault}.")
    return block, at, missing


def _length(header: bytes) -> int | None:
    """The length that a header states, or None if its checksum is wrong."""
    is_right = _masked(google_crc32c.value(header[:8])) == int.from_bytes(header[8:], "little")
    return int.from_bytes(header[:8], "little") if is_right else None


def _masked(checksum: int | np.ndarray) -> int | np.ndarray:
    return (((checksum >> 15) | (checksum << 17)) + 0xA282EAD8) & 0xFFFFFFFF
