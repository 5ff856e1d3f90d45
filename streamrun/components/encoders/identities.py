"""Ids for labels that need not occur in training, as in metric learning."""

import hashlib

import numpy as np

from streamrun.data.cells import tidy_cells
from streamrun.graph import MISSING, Column, Mistake

__all__ = ["Identities"]


class Identities:
    """A number for each label, equal only where the labels are. Unlike `labels`, it needs none to occur in training."""

    def encode(self, column: Column) -> np.ndarray:
        if column.shape:
            raise Mistake(f"needs one label for each row, and '{column.name}' holds several.")
        coded = tidy_cells(column.text()).dictionary_encode()
        ids = [_hash_of(label) for label in coded.dictionary.to_pylist()]
        column.note(coded.null_count, "missing, and left out of losses and metrics")
        indices = coded.indices.fill_null(len(ids)).to_numpy()
        return np.array([*ids, MISSING], np.int64)[indices]


def _hash_of(label: str) -> int:
    """63 bits, since a negative id stands for a missing or unknown label."""
    return int.from_bytes(hashlib.blake2b(label.encode(), digest_size=8).digest()) >> 1
