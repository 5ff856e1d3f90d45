"""Components that join two kinds of input, such as an image and a question about it."""

import functools
import itertools
import operator
from typing import Annotated, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from streamrun.graph import Count, Features, Floats, Mistake, OneOrMore, Padded, Port, Probability, Spec

__all__ = ["Attend", "Bilinear", "Combine", "Relation"]

Vector = Annotated[Tensor, Port("float", "width", matched=False)]
Items = Annotated[Tensor | Padded, Port("float", "time? width ...", matched=False)]


class Combine(nn.Module):
    """The sum or the product of streams, element by element. Beside a sequence, a vector counts at every step.

    size: Maps each input to this width first, by a linear layer of its own.
    """

    def __init__(self, x: list[Spec], *, mode: Literal["sum", "product"] = "sum", size: Count | None = None) -> None:
        super().__init__()
        if len(x) < 2:
            raise Mistake("needs two streams or more.")
        shapes = {spec.item_shape[:-1] if size else spec.item_shape for spec in x}
        if len(shapes) > 1:
            hint = "" if size else " Set 'size' to map them to one width."
            raise Mistake(f"needs streams of one shape, and gets {', '.join(map(str, x))}.{hint}")
        has_sequence = any(spec.is_sequence for spec in x)
        self.needs_time_axis = [has_sequence and not spec.is_sequence for spec in x]
        self.join = operator.add if mode == "sum" else operator.mul
        self.projections = nn.ModuleList(nn.Linear(spec.width, size) if size else nn.Identity() for spec in x)

    def forward(self, x: list[Annotated[Tensor, Port("float", matched="time")]]) -> Floats:
        parts = []
        for part, projection, needs_time_axis in zip(x, self.projections, self.needs_time_axis, strict=True):
            projected = projection(part)
            parts.append(projected[:, None] if needs_time_axis else projected)
        return functools.reduce(self.join, parts)


class Bilinear(nn.Module):
    """Pools the products of all pairs of elements of two vectors, without forming them.

    mode: `low_rank` multiplies two projections, after tanh. `factorized` sums `factors` such products for each element.
        `compact` has no weights: it convolves two random count sketches. The last two end with a signed square root
        and a norm of 1.
    factors: With `factorized`, 2 by default.
    dropout: Applied to the products.
    """

    def __init__(
        self,
        a: Spec,
        b: Spec,
        *,
        size: Count,
        mode: Literal["low_rank", "factorized", "compact"] = "low_rank",
        factors: Count | None = None,
        dropout: Probability = 0.0,
    ) -> None:
        super().__init__()
        if factors and mode != "factorized":
            raise Mistake("'factors' belongs to mode: factorized.")
        self.mode, self.size = mode, size
        self.dropout = nn.Dropout(dropout)
        width = size * (factors or 2) if mode == "factorized" else size
        projection = _CountSketch if mode == "compact" else nn.Linear
        self.a = projection(a.width, width)
        self.b = projection(b.width, width)

    def forward(self, a: Vector, b: Vector) -> Features:
        a, b = self.a(a), self.b(b)
        if self.mode == "low_rank":
            return self.dropout(a.tanh() * b.tanh())
        if self.mode == "compact":
            spectrum = torch.fft.rfft(a.float()) * torch.fft.rfft(b.float())
            pooled = self.dropout(torch.fft.irfft(spectrum, self.size))
        else:
            pooled = self.dropout(a * b).unflatten(1, (self.size, -1)).sum(2)
        # A signed square root whose slope stays finite at 0.
        return normalize(pooled * (pooled.abs() + 1e-4).rsqrt())


class _CountSketch(nn.Module):
    """Adds each element, with a random sign, to one random place."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.places = nn.Buffer(torch.randint(size, (width,)))
        self.signs = nn.Buffer(torch.randint(2, (width,)) * 2.0 - 1)

    def forward(self, x: Tensor) -> Tensor:
        signed = x * self.signs
        return signed.new_zeros(x.shape[0], self.size).index_add(1, self.places, signed)


class Attended(NamedTuple):
    glimpses: Tensor
    weights: Tensor


class Attend(nn.Module):
    """Weighted sums of the places of maps, or the steps of a sequence, with weights that a query decides.

    `glimpses` has the sums side by side. `weights` has a map for each head, or the heads' weights for each step.

    hidden: The width of the layer that combines an item with the query.
    heads: How many sums are made.
    """

    def __init__(self, items: Spec, query: Spec, *, hidden: Count = 128, heads: Count = 2) -> None:
        super().__init__()
        self.item = nn.Linear(_item_width(items), hidden, bias=False)
        self.query = nn.Linear(query.width, hidden)
        self.scorer = nn.Linear(hidden, heads, bias=False)

    def forward(self, items: Items, query: Vector) -> Attended:
        values = _as_items(items)
        scores = self.scorer((self.item(values) + self.query(query)[:, None]).relu_())
        if isinstance(items, Padded):
            real = items.mask[..., None]
            weights = scores.masked_fill(~real, torch.finfo(scores.dtype).min).softmax(1) * real
            return Attended((weights.mT @ values).flatten(1), weights)
        weights = scores.mT.softmax(2)
        return Attended((weights @ values).flatten(1), weights.unflatten(2, items.shape[2:]))


class Relation(nn.Module):
    """A relation network: an MLP on every ordered pair of places or steps, with the query, averaged over the pairs.

    Each place of a map also gets its two coordinates. Time and memory grow with the square of the places.

    hidden: The widths of the MLP's layers, each followed by ReLU. The last is that of the output.
    """

    MOST_PLACES = 1024

    def __init__(self, items: Spec, query: Spec | None, *, hidden: OneOrMore[Count] = [128, 128]) -> None:  # noqa: B006
        super().__init__()
        if not hidden:
            raise Mistake("'hidden' needs at least one width.")
        width = _item_width(items)
        if not items.is_sequence:
            places = torch.cartesian_prod(*(torch.linspace(-1, 1, side) for side in items.item_shape[1:]))
            if len(places) > self.MOST_PLACES:
                raise Mistake(f"gets {len(places):,} places, and takes at most {self.MOST_PLACES:,}. Pool the maps.")
            self.places = nn.Buffer(places, persistent=False)
            width += 2
        # The first layer is linear, so each item goes through it once, and not once for each pair.
        self.first = nn.Linear(width, hidden[0])
        self.second = nn.Linear(width, hidden[0], bias=False)
        self.query = nn.Linear(query.width, hidden[0], bias=False) if query else None
        self.layers = nn.ModuleList(nn.Linear(before, after) for before, after in itertools.pairwise(hidden))

    def forward(
        self, items: Items, query: Annotated[Tensor | None, Port("float", "width", matched=False)] = None
    ) -> Features:
        values = _as_items(items)
        if not isinstance(items, Padded):
            values = torch.cat([values, self.places.expand(values.shape[0], -1, -1)], 2)
        first = self.first(values)
        if self.query is not None:
            first = first + self.query(query)[:, None]
        pairs = (first[:, :, None] + self.second(values)[:, None]).relu_().flatten(1, 2)
        for layer in self.layers:
            pairs = layer(pairs).relu()
        if not isinstance(items, Padded):
            return pairs.mean(1)
        real = (items.mask[:, :, None] & items.mask[:, None]).flatten(1)[..., None]
        return (pairs * real).sum(1) / real.sum(1).clamp(min=1)


def _item_width(items: Spec) -> int:
    if len(items.item_shape) != (1 if items.is_sequence else 3):
        raise Mistake(f"'items' takes maps, or a sequence of vectors, and gets {items}.")
    return items.item_shape[0]


def _as_items(items: Tensor | Padded) -> Tensor:
    """The steps or places as (rows, items, width). Channels-last maps need no copy for that."""
    return items.values if isinstance(items, Padded) else items.flatten(2).mT
