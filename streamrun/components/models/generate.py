"""Beam search with a trained decoder."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from streamrun.components.models.decoder import Decoder, input_widths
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
        if decoder.input_widths != input_widths(source, initial):
            needed = " and ".join(f"'{port}' of width {width}" for port, width in decoder.input_widths.items())
            raise Mistake(f"needs the inputs that its decoder has: {needed}.")
        if beam == 1 and length_penalty != 1:
            raise Mistake("'length_penalty' has no effect with a beam of 1.")
        self.borrowed = (decoder,)  # in a tuple, so that its weights stay its own
        self.beam, self.max_length, self.length_penalty = beam, max_length, length_penalty

    @torch.no_grad()
    def forward(self, source: Steps | None = None, initial: Vector | None = None) -> Padded:
        (decoder,) = self.borrowed
        reference = initial if source is None else source.values
        assert reference is not None
        texts, log_probabilities, ended = self._search(len(reference), reference.device, source, initial)
        lengths = (texts != decoder.end).sum(2)
        best = (log_probabilities / (lengths + ended) ** self.length_penalty).argmax(1)
        rows = torch.arange(len(best), device=best.device)
        return Padded(texts[rows, best, 1:], lengths[rows, best])

    def describe(self, spec: Spec) -> Spec:
        (decoder,) = self.borrowed
        return spec.meaning_from(decoder.target).but(element="text", joined=True)

    def _search(
        self, batch_size: int, device: torch.device, source: Padded | None, initial: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The last beam: its texts as (rows, beam, time), their log-probabilities, and which of them have ended."""
        (decoder,) = self.borrowed
        if source is not None:  # even the rounding that more padding brings could tip a tie
            source = Padded(source.values[:, : max(1, int(source.lengths.max()))], source.lengths)
        if initial is not None:
            initial = initial.repeat_interleave(self.beam, 0)
        memory = decoder.memory_of(source)
        states = decoder.first_states(initial)
        rows = torch.arange(batch_size, device=device)[:, None]
        texts = torch.full((batch_size, self.beam, 1), decoder.end, device=device)
        # The search starts from one text. The other places of the beam are empty, and count as ended.
        log_probabilities = torch.full((batch_size, self.beam), -torch.inf, device=device)
        log_probabilities[:, 0] = 0
        ended = log_probabilities.isneginf()
        for _ in range(self.max_length):
            outputs, states = decoder.recur(texts[..., -1].reshape(-1, 1), states)
            attended = decoder.attend(outputs.reshape(batch_size, self.beam, -1), memory)
            candidates = log_probabilities[..., None] + self._next_token_scores(attended, ended)
            log_probabilities, chosen = candidates.flatten(1).topk(self.beam)
            parents, tokens = chosen // decoder.target.size, chosen % decoder.target.size
            texts = torch.cat([texts[rows, parents], tokens[..., None]], 2)
            states = [_select_rows(state, (rows * self.beam + parents).flatten()) for state in states]
            ended = (tokens == decoder.end) | log_probabilities.isneginf()
            if ended.all():
                break
        return texts, log_probabilities, ended

    def _next_token_scores(self, attended: Tensor, ended: Tensor) -> Tensor:
        """Log-probabilities as (rows, beam, tokens)."""
        (decoder,) = self.borrowed
        assert decoder.target.vocabulary
        scores = decoder.score(attended).float().log_softmax(2)
        scores[..., decoder.target.vocabulary.index(UNKNOWN_TOKEN)] = -torch.inf
        # A text that has ended goes on with `</s>` at no cost, and so keeps its place in the beam.
        scores.masked_fill_(ended[..., None], -torch.inf)
        scores[..., decoder.end].masked_fill_(ended, 0.0)
        return scores


def _select_rows(state: Any, index: Tensor) -> Any:
    """An LSTM's state is a pair of tensors, and that of other cells is one."""
    if isinstance(state, Tensor):
        return state[:, index]
    return tuple(part[:, index] for part in state)
