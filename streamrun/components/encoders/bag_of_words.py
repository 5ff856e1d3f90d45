"""From text to one vector of token weights."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from streamrun.components.encoders.tokens import Ngrams, Punctuation, Tokens
from streamrun.graph import Column, Count, FilePath, Padded, Ragged, Spec

__all__ = ["BagOfWords"]


class BagOfWords:
    """A vector with an element for each token of the vocabulary. Other tokens are left out.

    Text is split as `tokens` does it, by the parameters of the same names.

    weighting: `tfidf` is scikit-learn's: counts times the smoothed inverse document frequency, scaled to length 1.
    """

    def __init__(
        self,
        column: Spec,
        *,
        weighting: Literal["counts", "binary", "tfidf"] = "counts",
        unit: Literal["words", "characters"] = "words",
        ngrams: Ngrams = [1],  # noqa: B006
        lowercase: bool = False,
        strip_accents: bool = False,
        punctuation: Punctuation = "own",
        stop_words: list[str] | FilePath | None = None,
        min_count: Count = 1,
        max_vocabulary: Count | None = None,
        vocabulary: FilePath | None = None,
    ) -> None:
        self.weighting = weighting
        self.tokens = Tokens(
            column,
            unit=unit,
            ngrams=ngrams,
            lowercase=lowercase,
            strip_accents=strip_accents,
            punctuation=punctuation,
            stop_words=stop_words,
            min_count=min_count,
            max_vocabulary=max_vocabulary,
            vocabulary=vocabulary,
        )

    @property
    def fitted(self) -> dict[str, Any]:
        return self.tokens.fitted

    @fitted.setter
    def fitted(self, fitted: dict[str, Any]) -> None:
        self.tokens.fitted = fitted

    def fit(self, column: Column) -> dict[str, Any]:
        self.fitted = dict(self.tokens.fit(column))
        if self.weighting == "tfidf":
            document_counts = np.zeros(self._width, np.int64)
            for _, ids, _ in column.map(self._counted):
                document_counts += np.bincount(ids, minlength=self._width)
            self.fitted["idf"] = (np.log((1 + len(column)) / (1 + document_counts)) + 1).tolist()
        return self.fitted

    def encode(self, column: Column) -> Ragged:
        """Pairs of an id and the bits of its weight, since nearly all of a row is zero."""
        rows, ids, counts = self._counted(column)
        weights = np.ones(len(ids)) if self.weighting == "binary" else counts.astype(float)
        if self.weighting == "tfidf":
            weights *= np.array(self.fitted["idf"])[ids]
            weights /= np.sqrt(np.bincount(rows, weights**2))[rows]
        pairs = np.stack([ids.astype(np.int32), weights.astype(np.float32).view(np.int32)], 1)
        return Ragged(pairs, np.bincount(rows, minlength=len(column)))

    def expand(self, stored: Padded) -> Tensor:
        ids = stored.values[..., 0].long()
        weights = stored.values[..., 1].view(torch.float32) * stored.mask
        return weights.new_zeros(len(ids), self._width).scatter_add_(1, ids, weights)

    def describe(self, spec: Spec) -> Spec:
        return spec.but(names=tuple(self.fitted["tokens"]))

    @property
    def _width(self) -> int:
        return len(self.fitted["tokens"])

    def _counted(self, column: Column) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Row, id and count of each known token that a row holds."""
        ids, lengths = self.tokens.encode(column)
        rows = np.repeat(np.arange(len(lengths)), lengths)
        keys = rows * self._width + ids - 1  # the id 0 is `<unk>`, which has no element
        found, counts = np.unique(keys[ids > 0], return_counts=True)
        return found // self._width, found % self._width, counts
