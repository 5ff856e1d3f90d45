"""Which rows of which files a run's weights have seen, so that a run that loads them holds none of those out."""

import base64
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from streamrun.data.dataset import Dataset, Rows

Entry = Sequence[Any]  # a file's fingerprint, its number of rows, and a bit for each


def entries_of(train: Iterable[Rows]) -> list[Entry]:
    return [
        (fingerprint, len(mask), _pack(mask)) for rows in train for fingerprint, mask in _by_file(rows) if mask.any()
    ]


def seen_rows(dataset: Dataset, entries: Iterable[Entry]) -> dict[str, int]:
    """For each held-out split that has any of the entries' rows, how many."""
    by_fingerprint = defaultdict(list)
    for fingerprint, size, bits in entries:
        by_fingerprint[fingerprint].append((size, bits))
    counts = {split: _seen(dataset.rows(split), by_fingerprint) for split in dataset.config.splits if split != "train"}
    return {split: count for split, count in counts.items() if count}


def _seen(rows: Rows, by_fingerprint: Mapping[str, list[tuple[int, str]]]) -> int:
    count = 0
    for fingerprint, mask in _by_file(rows):
        numbers = np.flatnonzero(mask)
        seen = np.zeros(len(numbers), bool)
        for size, bits in by_fingerprint.get(fingerprint, ()):
            trained = _unpack(bits)
            # A file that was cut into other rows, such as windows of another size, is compared by place.
            middles = (2 * numbers + 1) * size // (2 * len(mask))
            seen |= trained[middles] > 0
        count += int(seen.sum())
    if not count:
        return 0
    return max(1, count // len(rows.source.files))  # aligned files hold each row several times


def _pack(mask: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.packbits(mask).data, 1)).decode()


def _unpack(bits: str) -> np.ndarray:
    return np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(bits)), np.uint8))


def _by_file(rows: Rows) -> Iterator[tuple[str, np.ndarray]]:
    """Each file's fingerprint, and a mask over its rows that is true at these."""
    source = rows.source
    for fingerprint, (file, (start, stop)) in zip(source.fingerprints.values(), source.spans.items(), strict=True):
        mask = np.zeros(stop - start, bool)
        mask[rows.within(file)] = True
        yield fingerprint, mask
