"""Metric learning: embeddings in which the rows of one identity lie close together."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from streamrun.graph import MISSING, UNKNOWN, Count, Gathered, Loss, Port

__all__ = ["RankK", "RetrievalMAP", "Triplet"]

Embeddings = Annotated[Tensor, Port("float", "width")]
Identity = Annotated[Tensor, Port("int", "")]
Flags = Annotated[Tensor, Port("bool", "")]
Distance = Literal["euclidean", "cosine"]

PAIRS_AT_ONCE = 2**22


def _placed(embeddings: Tensor, distance: Distance) -> Tensor:
    """Points whose Euclidean distances rank as `distance` does. Centring them keeps the squares precise."""
    points = normalize(embeddings.float(), dim=1) if distance == "cosine" else embeddings.float()
    return points - points.detach().mean(0)


class Triplet(nn.Module):
    """The batch-hard triplet loss: for each row, its farthest positive less its nearest negative, plus a margin.

    It compares the rows of a batch, so its value depends on the batch. Rows without both count for nothing:
    `training.rows_per_class` gives every row some.

    margin: Of the hinge, or `soft` for softplus in its place.
    distance: `cosine` is 1 less the cosine.
    """

    compares_rows = True

    def __init__(
        self, *, margin: Annotated[float, Field(ge=0)] | Literal["soft"] = 0.2, distance: Distance = "euclidean"
    ) -> None:
        super().__init__()
        self.margin, self.distance = margin, distance

    def forward(self, embeddings: Embeddings, identity: Identity) -> Loss:
        with torch.no_grad(), torch.autocast(embeddings.device.type, enabled=False):
            points = _placed(embeddings, self.distance)
            apart = torch.addmm(points.square().sum(1), points, points.T, alpha=-2)
            same, known = identity[:, None] == identity, identity >= 0
            positive, negative = (same & known).fill_diagonal_(False), ~same & known
            counted = positive.any(1) & negative.any(1)
            farthest = apart.masked_fill(~positive, -math.inf).argmax(1)
            nearest = apart.masked_fill(~negative, math.inf).argmin(1)
        # Only the chosen pairs are measured with gradients.
        points = _placed(embeddings, self.distance)
        far, near = (torch.linalg.vector_norm(points - points.index_select(0, i), dim=1) for i in (farthest, nearest))
        gap = (far.square() - near.square()) / 2 if self.distance == "cosine" else far - near
        losses = softplus(gap) if isinstance(self.margin, str) else (gap + self.margin).relu()
        return Loss((losses * counted).sum(), counted.sum())


class _Retrieval(nn.Module):
    higher_is_better = True

    def __init__(self, distance: Distance) -> None:
        super().__init__()
        self.distance = distance

    def forward(
        self, embeddings: Embeddings, identity: Identity, query: Flags | None = None, camera: Identity | None = None
    ) -> Gathered:
        everyone = torch.ones_like(identity, dtype=torch.bool)
        asks, answers = (everyone, everyone) if query is None else (query, ~query)
        cameras = torch.full_like(identity, MISSING) if camera is None else camera
        return Gathered((embeddings.float(), identity, asks, answers, cameras))

    def finish(
        self, embeddings: Tensor, identity: Tensor, asks: Tensor, answers: Tensor, cameras: Tensor
    ) -> float | None:
        if not embeddings.isfinite().all():
            return math.nan
        labelled = identity != MISSING
        queries, gallery = (asks & (identity >= 0)).nonzero()[:, 0], (answers & labelled).nonzero()[:, 0]
        total, count = 0.0, int((asks & (identity == UNKNOWN)).sum())
        for distances, matches in self._searches(embeddings, identity, cameras, queries, gallery):
            total, count = total + float(self.scores(distances, matches).sum()), count + len(distances)
        return total / count if count else None

    def scores(self, distances: Tensor, matches: Tensor) -> Tensor:
        raise NotImplementedError

    def _searches(
        self, embeddings: Tensor, identity: Tensor, cameras: Tensor, queries: Tensor, gallery: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For a few queries at a time: a distance to each row of the gallery, and which of those rows match."""
        points = _placed(embeddings, self.distance)
        searched, identities, has_cameras = points[gallery], identity[gallery], (cameras >= 0).any()
        squares = searched.square().sum(1)
        for rows in queries.split(max(1, PAIRS_AT_ONCE // max(1, len(gallery)))):
            same, hidden = identity[rows, None] == identities, rows[:, None] == gallery
            if has_cameras:
                hidden |= same & (cameras[rows, None] == cameras[gallery]) & (cameras[rows, None] >= 0)
            distances = torch.addmm(squares, points[rows], searched.T, alpha=-2).masked_fill_(hidden, math.inf)
            same &= ~hidden
            if (answerable := same.any(1)).any():
                yield (distances, same) if answerable.all() else (distances[answerable], same[answerable])


class RetrievalMAP(_Retrieval):
    """Mean average precision: each row searches the split's other rows for its own identity.

    With `query`, the rows where it is true search the rest. With `camera`, matches from the query's own are hidden.
    A query that has no match to find is left out.
    """

    def __init__(self, *, distance: Distance = "euclidean") -> None:
        super().__init__(distance)

    def scores(self, distances: Tensor, matches: Tensor) -> Tensor:
        counts = matches.sum(1)
        # NumPy sorts several times faster, since it keeps no indices.
        everything, right = (
            torch.from_numpy(np.sort(d.numpy())) for d in (distances, distances.where(matches, math.inf))
        )
        right = right[:, : int(counts.max())].contiguous()
        found, ranks = (torch.searchsorted(ranked, right, right=True) for ranked in (right, everything))
        return (found.double() / ranks * right.isfinite()).sum(1) / counts


class RankK(_Retrieval):
    """The share of queries with a match among their `k` nearest rows. It searches as `retrieval_map` does.

    k: A tie counts against the match.
    """

    def __init__(self, *, k: Count = 1, distance: Distance = "euclidean") -> None:
        super().__init__(distance)
        self.k = k

    def scores(self, distances: Tensor, matches: Tensor) -> Tensor:
        nearest = distances.where(matches, math.inf).amin(1, keepdim=True)
        return ((distances <= nearest) & ~matches).sum(1) < self.k
