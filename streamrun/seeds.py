"""Random numbers that are a function of the seed."""

import zlib

import numpy as np


def generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """Random numbers that depend on the seed and the purpose alone."""
    numbers = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in purpose]
    return np.random.default_rng([seed, *numbers])
