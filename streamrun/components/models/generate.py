"""Beam search with a trained decoder."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from streamrun.components.models.decoder import Decoder
from streamrun.components.models.recurrent import Vector
from streamrun.data.tokenising import UNKNOWN_TOKEN
from streamrun.graph import Component, Count, Mistake, Padded, Spec, Steps

__all__ = ["Generate"]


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
