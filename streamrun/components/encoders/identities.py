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
        digests = (hashlib.blake2b(label.encode(), digest_size=8).digest() for label in coded.dictionary.to_pylist())
        ids = [int.from_bytes(digest) >> 1 for digest in digests]
        column.note(coded.null_count, "missing, and left out of losses and metrics")
        return np.array([*ids, MISSING], np.int64)[coded.indices.fill_null(len(ids)).to_numpy()]
