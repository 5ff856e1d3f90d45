"""Puts the outputs for different rows of a batch back together."""

import numpy as np
import torch
from torch import Tensor, nn

from streamrun.graph import Mistake, Padded, Partial, Spec
from streamrun.graph.routing import padded_to
from streamrun.graph.values import Value, tensor_of

__all__ = ["Join"]


class Join(nn.Module):
    """One stream from several that cover different rows, in the batch's order. A row in two of them is an error.

    Streams with different classes give the class that each chose, as text, out of all their classes.
    Numbers keep their own units. Anything else must have one shape.
    """

    def __init__(self, parts: list[Spec]) -> None:
        super().__init__()
        if len(parts) < 2:
            raise Mistake("needs two streams or more.")
        self.parts, self.first = parts, parts[0]
        vocabularies = [part.vocabulary or () for part in parts]
        self.decodes = all(vocabularies) and len({(part.vocabulary, part.element) for part in parts}) > 1
        self._check_parts()

        names = [name for vocabulary in vocabularies for name in vocabulary]
        self.vocabulary = tuple(dict.fromkeys(names))
        joint_ids = {name: index for index, name in enumerate(self.vocabulary)}
        # The joint id of every class of every input. Those of an input begin at its entry in `starts`.
        translation = torch.tensor([joint_ids[name] for name in names], dtype=torch.int64)
        self.translation = nn.Buffer(translation, persistent=False)
        self.starts = np.cumsum([0, *map(len, vocabularies)]).tolist()

        if self.first.scale:
            means, stds = torch.tensor([part.scale for part in parts], dtype=torch.float64).unbind(1)
            self.factors = nn.Buffer((stds / stds[0]).float(), persistent=False)
            self.shifts = nn.Buffer(((means - means[0]) / stds[0]).float(), persistent=False)

    def forward(self, parts: list[Partial]) -> Value:
        present = {index: part for index, part in enumerate(parts) if part is not None}
        rows = torch.cat([part.rows for part in present.values()])
        total = next(iter(present.values())).total
        if rows.shape[0] > total:
            raise Mistake("its inputs overlap: a row is in more than one. Keep them apart with 'only' or 'when'.")
        order = torch.empty_like(rows).scatter_(0, rows, torch.arange(total, device=rows.device))
        values = [self._converted(index, tensor_of(part.values)) for index, part in present.items()]
        lengths = [part.values.lengths for part in present.values() if isinstance(part.values, Padded)]
        if not lengths:
            return torch.cat(values).index_select(0, order)
        time = max(tensor.shape[1] for tensor in values)
        values = [padded_to(Padded(*sequences), time).values for sequences in zip(values, lengths, strict=True)]
        return Padded(torch.cat(values).index_select(0, order), torch.cat(lengths).index_select(0, order))

    def describe(self, spec: Spec) -> Spec:
        if self.decodes:
            return spec.but(element="text", vocabulary=self.vocabulary)
        names = self.first.names if all(part.names == self.first.names for part in self.parts) else None
        return spec.meaning_from(self.first).but(element=self.first.element, names=names)

    def _check_parts(self) -> None:
        kinds = set()
        for part in self.parts:
            shape = part.shape
            if self._takes_argmax(part):
                if part.item_shape != (part.size,):
                    raise Mistake(f"one of its inputs is {part}. Pass it through 'decode' first.")
                shape = shape[:-1]
            element = "text" if self.decodes else part.element
            kinds.add((shape, element, bool(part.vocabulary), bool(part.scale)))
        if len(kinds) > 1:
            raise Mistake(f"needs streams of one kind, and gets {' and '.join(map(_in_words, self.parts))}.")

    def _takes_argmax(self, part: Spec) -> bool:
        return self.decodes and part.element == "float"

    def _converted(self, index: int, values: Tensor) -> Tensor:
        """In the joint classes, or in the units of the first input."""
        if self.decodes:
            ids = values.argmax(-1) if self._takes_argmax(self.parts[index]) else values
            return torch.where(ids < 0, ids, self.translation[ids.clamp(min=0) + self.starts[index]])
        if self.parts[index].scale != self.first.scale:
            return values * self.factors[index] + self.shifts[index]
        return values


def _in_words(spec: Spec) -> str:
    text = str(spec)
    if spec.vocabulary:
        text += " of classes"
    if spec.scale:
        text += " in units"
    return text
