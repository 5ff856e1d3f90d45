"""A recurrent decoder with attention, trained by teacher forcing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from streamrun.components.models.layers import Dropout, FunctionalLinear, RealSteps
from streamrun.components.models.pooling import masked_softmax
from streamrun.components.models.recurrent import Cell, Vector, first_state, recurrent_layer
from streamrun.data.tokenising import END_TOKEN, START_TOKEN
from streamrun.graph import Count, Mistake, Padded, Probability, Spec, Steps, Tokens

__all__ = ["Decoder"]


class Memory(NamedTuple):
    """A source as attention reads it."""

    keys: Tensor
    source: Padded


def input_widths(source: Spec | None, initial: Spec | None) -> dict[str, int]:
    """The width of each input that is wired, by port."""
    specs = {"source": source, "initial": initial}
    return {port: spec.width for port, spec in specs.items() if spec is not None}


class Decoder(nn.Module):
    """Scores each token of `target` from the true tokens before it (teacher forcing). `generate` writes text with it.

    It attends to the steps of `source`, starts from the vector `initial`, or both. `target` needs `end: true`.

    size: The width of the state and of its own embedding.
    tied: Scores the tokens with the embedding's weights.
    dropout: Applied to the embedding, to each layer's output, and before the scores.
    """

    def __init__(
        self,
        target: Spec,
        source: Spec | None,
        initial: Spec | None,
        *,
        size: Count,
        cell: Cell = "lstm",
        layers: Count = 1,
        tied: bool = True,
        dropout: Probability = 0.0,
    ) -> None:
        super().__init__()
        if not target.vocabulary or END_TOKEN not in target.vocabulary or START_TOKEN in target.vocabulary:
            raise Mistake("'target' should be tokens with 'end: true' and without 'start': a decoder has its own.")
        if not (source or initial):
            raise Mistake("needs 'source', 'initial' or both among its inputs.")
        self.target, self.size, self.cell = target, size, cell
        self.input_widths = input_widths(source, initial)
        self.end = target.vocabulary.index(END_TOKEN)  # also the first input
        self.embedding = nn.Parameter(torch.randn(target.size, size) * 0.1)
        self.layers = nn.ModuleList(recurrent_layer(cell, size, size) for _ in range(layers))
        self.bridge = nn.Linear(initial.width, layers * size) if initial else None
        self.keys = nn.Linear(source.width, size, bias=False) if source else None
        self.combine = nn.Linear(size + source.width, size) if source else None
        self.output = None if tied else nn.Parameter(torch.randn(target.size, size) * size**-0.5)
        self.bias = nn.Parameter(torch.zeros(target.size))
        self.linear = FunctionalLinear()
        self.dropout = Dropout(dropout)

    def forward(self, target: Tokens, source: Steps | None = None, initial: Vector | None = None) -> Padded:
        previous_ids = nn.functional.pad(target.values[:, :-1], (1, 0), value=self.end)
        outputs, _ = self.recur(previous_ids, self.first_states(initial))
        attended = self.attend(outputs, self.memory_of(source))
        steps = RealSteps(target)
        scores = self.score(steps.packed(attended))
        return Padded(steps.padded(scores), target.lengths)

    def describe(self, spec: Spec) -> Spec:
        return spec.meaning_from(self.target)

    def first_states(self, initial: Tensor | None) -> list[Any]:
        """The first state of each layer."""
        if self.bridge is None:
            return [None] * len(self.layers)
        return [first_state(self.cell, hidden) for hidden in self.bridge(initial).tanh().split(self.size, 1)]

    def memory_of(self, source: Padded | None) -> Memory | None:
        if self.keys is None or source is None:
            return None
        return Memory(self.keys(source.values), source)

    def recur(self, ids: Tensor, states: list[Any]) -> tuple[Tensor, list[Any]]:
        """The last layer's output at each step, and the state of each layer afterwards."""
        values = nn.functional.embedding(ids, self.embedding)
        next_states = []
        for layer, state in zip(self.layers, states, strict=True):
            values, next_state = layer(self.dropout(values), state)
            next_states.append(next_state)
        return values, next_states

    def attend(self, outputs: Tensor, memory: Memory | None) -> Tensor:
        """Attention comes after the recurrent layers, so that they take a whole target in one call."""
        if memory is None or self.combine is None:
            return outputs
        weights = masked_softmax(outputs @ memory.keys.mT, memory.source.mask[:, None])
        context = weights @ memory.source.values
        return self.combine(self.dropout(torch.cat([outputs, context], 2))).tanh()

    def score(self, outputs: Tensor) -> Tensor:
        weight = self.embedding if self.output is None else self.output
        return self.linear(self.dropout(outputs), weight, self.bias)
