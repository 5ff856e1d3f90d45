"""Masks, which select the rows that a component runs on."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from torch import Tensor, nn

from streamrun.components.encoders.spellings import Lookalikes, Lookup, loose, merged
from streamrun.errors import suggest
from streamrun.graph import MISSING, UNKNOWN, Column, Mistake, OneOrMore, Port, Spec

__all__ = ["Mask"]


class Mask(nn.Module):
    """True or false for each row, from a column or a prediction. `when` takes it. A missing value gives false.

    values: True where the cell, the label or the class with the highest score is one of these.
    at_least: True where the number, in its own units, is this or more.
    below: True where the number is less than this.
    invert: Negates the test, though a missing value stays false. Alone, it inverts another mask.
    lookalikes: For cells that differ from one of the `values` only in letter case or a final period. Unless this is
      set, two such spellings in the training rows are an error.
    """

    fitted: list[str]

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
        self.low = -math.inf if at_least is None else at_least
        self.high = math.inf if below is None else below
        self.bounded = at_least is not None or below is not None
        self.from_scores = x.element == "float" and x.vocabulary is not None and x.shape == (x.size,)
        takes_mask = x.element == "bool" and not values
        if [bool(values), self.bounded, takes_mask].count(True) != 1:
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
            for value in values:
                if value not in x.vocabulary:
                    raise _absent(value, "a class of its input", x.vocabulary)
        wanted = [name in (values or ()) for name in x.vocabulary or ()]
        self.wanted = nn.Buffer(torch.tensor([*wanted, False]), persistent=False)  # UNKNOWN indexes the last

    def fit(self, x: Column) -> list[str]:
        """The training rows' spellings of the values, and of their lookalikes. For a range, a decimal comma."""
        if self.bounded:
            return [","] if x.has_decimal_commas else []
        if not self.values:
            return ["true"]
        counts = {text: count for text, count in x.counts().items() if text}
        sought = {loose(value) for value in self.values}
        similar = {text: count for text, count in counts.items() if loose(text) in sought}
        found = list(merged(similar, self.lookalikes, x.name))
        ids = Lookup(found, self.lookalikes, {}).of(self.values)
        for value, index in zip(self.values, ids, strict=True):
            if index < 0:
                raise _absent(value, f"in the training rows of '{x.name}'", list(counts))
        return found

    def encode(self, x: Column) -> np.ndarray:
        if self.bounded:
            numbers = x.numbers(trained_on_commas=bool(self.fitted)).reshape(-1)
            present = ~np.isnan(numbers)
            holds = (numbers >= self.low) & (numbers < self.high)
        else:
            lookup = Lookup(self.fitted, self.lookalikes, {})
            ids = lookup(x)
            present = ids != MISSING
            holds = np.isin(ids, lookup.of(self.values or self.fitted))
        x.note((~present).sum(), "missing, and false in a mask")
        return present & (holds != self.invert)

    def forward(self, x: Annotated[Tensor, Port("any", "...")]) -> Tensor:
        x = x.argmax(1) if self.from_scores else x.reshape(x.shape[0])
        if self.bounded:
            if scale := self.spec.scale:
                x = x.float() * scale.std[0] + scale.mean[0]
            holds = (x >= self.low) & (x < self.high)
            return ~x.isnan() & (holds != self.invert)
        if not self.values:
            return x != self.invert
        if self.spec.vocabulary is None:
            raise Mistake("its input has no classes for 'values' to name. For numbers, give 'at_least' or 'below'.")
        return (x != MISSING) & (self.wanted[x.clamp(min=UNKNOWN)] != self.invert)


def _absent(value: str, what: str, known: Sequence[str]) -> Mistake:
    return Mistake(f"'values' names '{value}', which is not {what}.{suggest(value, known[:10_000])}")
