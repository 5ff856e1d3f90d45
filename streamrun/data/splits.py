"""Decides which of a source's rows belong to each split."""

import zlib

import numpy as np

from streamrun.data.declaration import DatasetConfig
from streamrun.data.source import Source


def generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """Random numbers that depend on the seed and the purpose alone."""
    return np.random.default_rng([seed, *(zlib.crc32(p.encode()) if isinstance(p, str) else p for p in purpose)])


def rows_of(config: DatasetConfig, split: str, source: Source, seed: int) -> np.ndarray:
    """The split's row numbers in ascending order. Train and the splits taken out of it partition their source."""
    size = len(source.table)
    shares = {name: other.selection.share for name, other in config.splits.items() if other.selection.share}
    if not shares or (split != "train" and split not in shares):
        return np.arange(size)
    order = generator(seed, "split", config.name).permutation(size)
    taken = {name: max(1, round(share * size)) for name, share in shares.items()}
    # Test comes from one end and validation from the other, so that changing one share leaves the other's rows alone.
    first, last = taken.get("test", 0), max(taken.get("test", 0), size - taken.get("validation", 0))
    return np.sort({"test": order[:first], "train": order[first:last], "validation": order[last:]}[split])
