"""Picks the rows that a component runs on, and puts the outputs for different rows back together."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from torch import Tensor, nn

from streamrun.components.encoders.spellings import Lookalikes, Lookup, loose, merged
from streamrun.errors import suggest
from streamrun.graph import MISSING, UNKNOWN, Column, Mistake, OneOrMore, Padded, Partial, Port, Spec
from streamrun.graph.routing import padded_to
from streamrun.graph.values import Value, tensor_of

__all__ = ["Join", "Mask"]


class Mask(nn.Module):
    """True or false for each row, from a column or a prediction. `when` takes it. A missing value gives false.

    values: True where the cell, the label or the class with the highest score is one of these.
    at_least: True where the number, in its own units, is this or more.
    below: True where the number is less than this.
    invert: True where the value is there and the rest does not hold. Alone, it turns another mask round.
    lookalikes: For cells that differ from one of the `values` only in letter case or a final period. Unless this is
      set, two such spellings in the training rows are an error.
    """

    fitted: list[str]
    wanted: Tensor

    def __init__(
        self,
        x: Spec,
        *,
        values: OneOrMore[str] | None = None,
        at_least: float | None = None,
        below: float | None = None,
        invert: bool = False,
        lookalikes: Lookalikes = None,
    ) -> None:
        super().__init__()
        self.spec, self.values, self.invert, self.lookalikes = x, values, invert, lookalikes
        self.low, self.high = -math.inf if at_least is None else at_least, math.inf if below is None else below
        self.bounded = at_least is not None or below is not None
        self.from_scores = x.element == "float" and x.vocabulary is not None and x.shape == (x.size,)
        if bool(values) + self.bounded + (x.element == "bool" and not values) != 1:
            raise Mistake("needs either 'values', or a range with 'at_least' and 'below'. A mask needs neither.")
        if lookalikes and (not values or x.vocabulary is not None):
            raise Mistake("'lookalikes' has no effect without 'values' and a column to find them in.")
        if self.low >= self.high:
            raise Mistake("no number lies in this range: 'at_least' should be less than 'below'.")
        if x.shape not in ((), (1,)) and not (self.from_scores and values):
            raise Mistake(f"needs one value for each row, or 'values' and class scores, and its input is {x}.")
        if x.vocabulary is not None:
            if not values:
                raise Mistake("its input holds classes. Name some with 'values'.")
            for value in (value for value in values if value not in x.vocabulary):
                raise _absent(value, "a class of its input", x.vocabulary)
        wanted = [name in (values or ()) for name in x.vocabulary or ()]
        self.register_buffer("wanted", torch.tensor([*wanted, False]), persistent=False)

    def fit(self, x: Column) -> list[str]:
        """The training rows' spellings of the values, and of their lookalikes. For a range, a decimal comma."""
        if self.bounded:
            return [","] * x.has_decimal_commas
        if not self.values:
            return ["true"]
        counts, sought = {text: count for text, count in x.counts().items() if text}, set(map(loose, self.values))
        found = list(merged({text: counts[text] for text in counts if loose(text) in sought}, self.lookalikes, x.name))
        for value, index in zip(self.values, Lookup(found, self.lookalikes, {}).of(self.values), strict=True):
            if index < 0:
                raise _absent(value, f"in the training rows of '{x.name}'", list(counts))
        return found

    def encode(self, x: Column) -> np.ndarray:
        if self.bounded:
            numbers = x.numbers(trained_on_commas=bool(self.fitted)).reshape(-1)
            present, holds = ~np.isnan(numbers), (numbers >= self.low) & (numbers < self.high)
        else:
            ids = (lookup := Lookup(self.fitted, self.lookalikes, {}))(x)
            present, holds = ids != MISSING, np.isin(ids, lookup.of(self.values or self.fitted))
        x.note((~present).sum(), "missing, and false in a mask")
        return present & (holds != self.invert)

    def forward(self, x: Annotated[Tensor, Port("any", "...")]) -> Tensor:
        x = x.argmax(1) if self.from_scores else x.reshape(x.shape[0])
        if self.bounded:
            if scale := self.spec.scale:
                x = x.float() * scale.std[0] + scale.mean[0]
            return (x == x) & (((x >= self.low) & (x < self.high)) != self.invert)
        if not self.values:
            return x != self.invert
        if self.spec.vocabulary is None:
            raise Mistake("its input has no classes for 'values' to name. For numbers, give 'at_least' or 'below'.")
        return (x != MISSING) & (self.wanted[x.clamp(min=UNKNOWN)] != self.invert)


def _absent(value: str, what: str, known: Sequence[str]) -> Mistake:
    return Mistake(f"'values' names '{value}', which is not {what}.{suggest(value, known[:10_000])}")


class Join(nn.Module):
    """One stream from several that cover different rows, in the batch's order. A row in two of them is an error.

    Streams with different classes give the class that each chose, as text, out of all their classes.
    Numbers keep their own units. Anything else must have one shape.
    """

    translation: Tensor

    def __init__(self, parts: list[Spec]) -> None:
        super().__init__()
        self.parts, self.first = parts, parts[0]
        if not parts[1:]:
            raise Mistake("needs two streams or more.")
        vocabularies = [part.vocabulary or () for part in parts]
        self.decodes = all(vocabularies) and len({(part.vocabulary, part.element) for part in parts}) > 1
        self.vocabulary = tuple(dict.fromkeys(name for own in vocabularies for name in own))
        self.scored = [self.decodes and part.element == "float" for part in parts]
        for part, scored in zip(parts, self.scored, strict=True):
            if scored and part.item_shape != (part.size,):
                raise Mistake(f"one of its inputs is {part}. Pass it through 'decode' first.")
        kinds = {
            (
                part.shape[:-1] if scored else part.shape,
                self.decodes or part.element,
                not part.vocabulary,
                not part.scale,
            )
            for part, scored in zip(parts, self.scored, strict=True)
        }
        if len(kinds) > 1:
            found = (f"{part}{' of classes' * bool(part.vocabulary)}{' in units' * bool(part.scale)}" for part in parts)
            raise Mistake(f"needs streams of one kind, and gets {' and '.join(found)}.")
        places = {name: index for index, name in enumerate(self.vocabulary)}
        self.starts = np.cumsum([0, *map(len, vocabularies)]).tolist()
        translation = [places[name] for own in vocabularies for name in own]
        self.register_buffer("translation", torch.tensor(translation, dtype=torch.int64), persistent=False)
        if self.first.scale:
            means, stds = torch.tensor([part.scale for part in parts], dtype=torch.float64).unbind(1)
            self.register_buffer("factors", (stds / stds[0]).float(), persistent=False)
            self.register_buffer("shifts", ((means - means[0]) / stds[0]).float(), persistent=False)

    def forward(self, parts: list[Partial]) -> Value:
        present = [(index, part) for index, part in enumerate(parts) if part is not None]
        rows, total = torch.cat([part.rows for _, part in present]), present[0][1].total
        if rows.shape[0] > total:
            raise Mistake("its inputs overlap: a row is in more than one. Keep them apart with 'only' or 'when'.")
        order = torch.empty_like(rows).scatter_(0, rows, torch.arange(total, device=rows.device))
        values = [self._converted(index, tensor_of(part.values)) for index, part in present]
        lengths = [part.values.lengths for _, part in present if isinstance(part.values, Padded)]
        if not lengths:
            return torch.cat(values).index_select(0, order)
        time = max(own.shape[1] for own in values)
        values = [padded_to(Padded(*own), time).values for own in zip(values, lengths, strict=True)]
        return Padded(torch.cat(values).index_select(0, order), torch.cat(lengths).index_select(0, order))

    def describe(self, spec: Spec) -> Spec:
        if self.decodes:
            return spec.but(element="text", vocabulary=self.vocabulary)
        names = self.first.names if all(part.names == self.first.names for part in self.parts) else None
        return spec.meaning_from(self.first).but(element=self.first.element, names=names)

    def _converted(self, index: int, values: Tensor) -> Tensor:
        """In the joint classes, or in the units of the first input."""
        if self.decodes:
            ids = values.argmax(-1) if self.scored[index] else values
            return torch.where(ids < 0, ids, self.translation[ids.clamp(min=0) + self.starts[index]])
        if self.parts[index].scale != self.first.scale:
            return values * self.get_buffer("factors")[index] + self.get_buffer("shifts")[index]
        return values
