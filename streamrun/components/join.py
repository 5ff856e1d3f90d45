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
