"""From one sequence to another: a decoder that trains on the right tokens, and a search that writes with it."""

from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from streamrun.components.models.layers import Dropout, FunctionalLinear, RealSteps
from streamrun.components.models.pooling import weights_over
from streamrun.components.models.recurrent import Cell, Vector, first_state, recurrent_layer
from streamrun.data.tokenising import END_TOKEN, START_TOKEN, UNKNOWN_TOKEN
from streamrun.graph import Component, Count, Mistake, Padded, Probability, Spec, Steps, Tokens

__all__ = ["Decoder", "Generate"]


class Memory(NamedTuple):
    """A source as attention reads it."""

    keys: Tensor
    source: Padded


class Decoder(nn.Module):
    """Scores each token of `target` from the right tokens before it. `generate` writes new text with it.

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
        self.widths = {"source": source and source.width, "initial": initial and initial.width}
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
        before = nn.functional.pad(target.values[:, :-1], (1, 0), value=self.end)
        outputs, _ = self.advance(before, self.begin(initial))
        steps = RealSteps(target)
        scores = self.score(steps.packed(self.attend(outputs, self.remember(source))))
        return Padded(steps.padded(scores), target.lengths)

    def describe(self, spec: Spec) -> Spec:
        return spec.meaning_from(self.target)

    def begin(self, initial: Tensor | None) -> list[Any]:
        """The first state of each layer."""
        if self.bridge is None:
            return [None] * len(self.layers)
        return [first_state(self.cell, hidden) for hidden in self.bridge(initial).tanh().split(self.size, 1)]

    def remember(self, source: Padded | None) -> Memory | None:
        return Memory(self.keys(source.values), source) if self.keys and source else None

    def advance(self, ids: Tensor, states: list[Any]) -> tuple[Tensor, list[Any]]:
        values, after = nn.functional.embedding(ids, self.embedding), []
        for layer, state in zip(self.layers, states, strict=True):
            values, state = layer(self.dropout(values), state)
            after.append(state)
        return values, after

    def attend(self, outputs: Tensor, memory: Memory | None) -> Tensor:
        """Attention comes after the recurrent layers, so that they take a whole target in one call."""
        if not (memory and self.combine):
            return outputs
        context = weights_over(outputs @ memory.keys.mT, memory.source.mask[:, None]) @ memory.source.values
        return self.combine(self.dropout(torch.cat([outputs, context], 2))).tanh()

    def score(self, outputs: Tensor) -> Tensor:
        weight = self.embedding if self.output is None else self.output
        return self.linear(self.dropout(outputs), weight, self.bias)


class Generate(nn.Module):
    """The text that a trained decoder writes, by beam search. It never writes `<unk>`.

    Its inputs are those of the decoder without the target, so it works on new rows.

    beam: How many texts are followed at once. With 1, each step takes the likeliest token.
    max_length: The most tokens in a text, `</s>` included.
    length_penalty: The texts of the beam are ranked by log-probability over their length to this power.
    """

    def __init__(
        self,
        source: Spec | None,
        initial: Spec | None,
        *,
        decoder: Component,
        beam: Annotated[Count, Field(le=1024)] = 1,
        max_length: Annotated[Count, Field(le=100_000)] = 100,
        length_penalty: Annotated[float, Field(ge=0)] = 1.0,
    ) -> None:
        super().__init__()
        if not isinstance(decoder, Decoder):
            raise Mistake("'decoder' should name a component of the type decoder.")
        if decoder.widths != {"source": source and source.width, "initial": initial and initial.width}:
            needed = " and ".join(f"'{port}' of width {width}" for port, width in decoder.widths.items() if width)
            raise Mistake(f"needs the inputs that its decoder has: {needed}.")
        if beam == 1 and length_penalty != 1:
            raise Mistake("'length_penalty' has no effect with a beam of 1.")
        self.borrowed = (decoder,)  # in a tuple, so that its weights stay its own
        self.beam, self.max_length, self.length_penalty = beam, max_length, length_penalty

    @torch.no_grad()
    def forward(self, source: Steps | None = None, initial: Vector | None = None) -> Padded:
        (decoder,), beam = self.borrowed, self.beam
        some = source.values if source else initial
        assert some is not None and decoder.target.vocabulary
        rows, device, end = torch.arange(len(some), device=some.device)[:, None], some.device, decoder.end
        if source:  # even the rounding that more padding brings could tip a tie
            source = Padded(source.values[:, : max(1, int(source.lengths.max()))], source.lengths)
        memory = decoder.remember(source)
        states = decoder.begin(None if initial is None else initial.repeat_interleave(beam, 0))
        texts = torch.full((len(some), beam, 1), end, device=device)
        totals = torch.full((len(some), beam), -torch.inf, device=device)
        totals[:, 0] = 0
        done = totals < 0
        for _ in range(self.max_length):
            outputs, states = decoder.advance(texts[..., -1].reshape(-1, 1), states)
            scores = decoder.score(decoder.attend(outputs.reshape(len(some), beam, -1), memory)).float().log_softmax(2)
            scores[..., decoder.target.vocabulary.index(UNKNOWN_TOKEN)] = -torch.inf
            # A text that has ended goes on with `</s>` at no cost, and so keeps its place in the beam.
            scores.masked_fill_(done[..., None], -torch.inf)[..., end].masked_fill_(done, 0.0)
            totals, chosen = (totals[..., None] + scores).flatten(1).topk(beam)
            parents, tokens = chosen // scores.shape[2], chosen % scores.shape[2]
            texts = torch.cat([texts[rows, parents], tokens[..., None]], 2)
            states = [_picked(state, (rows * beam + parents).flatten()) for state in states]
            if (done := (tokens == end) | totals.isneginf()).all():
                break
        lengths = (texts != end).sum(2)
        best = (totals / (lengths + done) ** self.length_penalty).argmax(1)
        return Padded(texts[rows[:, 0], best, 1:], lengths[rows[:, 0], best])

    def describe(self, spec: Spec) -> Spec:
        return spec.meaning_from(self.borrowed[0].target).but(element="text", joined=True)


def _picked(state: Any, index: Tensor) -> Any:
    return state[:, index] if isinstance(state, Tensor) else tuple(part[:, index] for part in state)
