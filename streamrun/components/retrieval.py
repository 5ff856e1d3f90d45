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


def _as_points(embeddings: Tensor, distance: Distance) -> Tensor:
    """Points whose Euclidean distances rank as `distance` does. Centring them keeps the squares precise."""
    points = normalize(embeddings.float(), dim=1) if distance == "cosine" else embeddings.float()
    return points - points.detach().mean(0)


class Triplet(nn.Module):
    """The batch-hard triplet loss: the distance to the farthest positive minus that to the nearest negative.

    It compares the rows of a batch, so its value depends on the batch. A row that lacks a positive or a negative
    is left out. `training.rows_per_class` gives every row both.

    margin: Added to that difference before the hinge. `soft` uses softplus in place of the hinge.
    distance: `cosine` is 1 minus the cosine similarity.
    """

    compares_rows = True

    def __init__(
        self, *, margin: Annotated[float, Field(ge=0)] | Literal["soft"] = 0.2, distance: Distance = "euclidean"
    ) -> None:
        super().__init__()
        self.margin, self.distance = margin, distance

    def forward(self, embeddings: Embeddings, identity: Identity) -> Loss:
        with torch.no_grad(), torch.autocast(embeddings.device.type, enabled=False):
            points = _as_points(embeddings, self.distance)
            # Squared distances, but for a term that is the same along each row.
            distances = torch.addmm(points.square().sum(1), points, points.T, alpha=-2)
            same = identity[:, None] == identity
            known = identity >= 0
            positive = (same & known).fill_diagonal_(False)
            negative = ~same & known
            counted = positive.any(1) & negative.any(1)
            farthest = distances.masked_fill(~positive, -math.inf).argmax(1)
            nearest = distances.masked_fill(~negative, math.inf).argmin(1)
        # Only the chosen pairs are measured with gradients.
        points = _as_points(embeddings, self.distance)
        far = torch.linalg.vector_norm(points - points.index_select(0, farthest), dim=1)
        near = torch.linalg.vector_norm(points - points.index_select(0, nearest), dim=1)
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
        if query is None:
            is_query = in_gallery = torch.ones_like(identity, dtype=torch.bool)
        else:
            is_query, in_gallery = query, ~query
        cameras = torch.full_like(identity, MISSING) if camera is None else camera
        return Gathered((embeddings.float(), identity, is_query, in_gallery, cameras))

    def finish(
        self, embeddings: Tensor, identity: Tensor, is_query: Tensor, in_gallery: Tensor, cameras: Tensor
    ) -> float | None:
        if not embeddings.isfinite().all():
            return math.nan
        queries = (is_query & (identity >= 0)).nonzero()[:, 0]
        gallery = (in_gallery & (identity != MISSING)).nonzero()[:, 0]
        total = 0.0
        count = int((is_query & (identity == UNKNOWN)).sum())  # these score 0
        for distances, matches in self._searches(embeddings, identity, cameras, queries, gallery):
            total += float(self.scores(distances, matches).sum())
            count += len(distances)
        return total / count if count else None

    def scores(self, distances: Tensor, matches: Tensor) -> Tensor:
        raise NotImplementedError

    def _searches(
        self, embeddings: Tensor, identity: Tensor, cameras: Tensor, queries: Tensor, gallery: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For a few queries at a time: a distance to each row of the gallery, and which of those rows match."""
        points = _as_points(embeddings, self.distance)
        gallery_points, gallery_identities = points[gallery], identity[gallery]
        squares = gallery_points.square().sum(1)
        has_cameras = (cameras >= 0).any()
        queries_at_once = max(1, PAIRS_AT_ONCE // max(1, len(gallery)))
        for rows in queries.split(queries_at_once):
            matches = identity[rows, None] == gallery_identities
            hidden = rows[:, None] == gallery
            if has_cameras:
                hidden |= matches & (cameras[rows, None] == cameras[gallery]) & (cameras[rows, None] >= 0)
            distances = torch.addmm(squares, points[rows], gallery_points.T, alpha=-2).masked_fill_(hidden, math.inf)
            matches &= ~hidden
            has_match = matches.any(1)
            if not has_match.all():
                distances, matches = distances[has_match], matches[has_match]
            if len(distances):
                yield distances, matches


class RetrievalMAP(_Retrieval):
    """Mean average precision: each row searches the split's other rows for its own identity.

    With `query`, the rows where it is true search the rest. With `camera`, matches from the same camera are hidden.
    A query that has no match to find is left out.
    """

    def __init__(self, *, distance: Distance = "euclidean") -> None:
        super().__init__(distance)

    def scores(self, distances: Tensor, matches: Tensor) -> Tensor:
        counts = matches.sum(1)
        all_distances = _sorted_rows(distances)
        match_distances = _sorted_rows(distances.where(matches, math.inf))[:, : int(counts.max())].contiguous()
        # The precision at each match: the share of matches among the rows that are at most as far away.
        hits = torch.searchsorted(match_distances, match_distances, right=True)
        ranks = torch.searchsorted(all_distances, match_distances, right=True)
        return (hits.double() / ranks * match_distances.isfinite()).sum(1) / counts


def _sorted_rows(values: Tensor) -> Tensor:
    """NumPy sorts several times faster than torch, since it keeps no indices."""
    return torch.from_numpy(np.sort(values.numpy()))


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
