"""Augmentation for text."""

import torch
from torch import nn

from streamrun.data.tokenising import MARKS, UNKNOWN_TOKEN
from streamrun.errors import suggest
from streamrun.graph import Mistake, Padded, Probability, Spec, Tokens

__all__ = ["WordNoise"]


class WordNoise(nn.Module):
    """Changes tokens at random, in training only. Lengths stay, and so do `<s>` and `</s>`.

    dropout: The share of tokens that become `<unk>`.
    among: The only tokens that `dropout` applies to, such as stop words.
    swap: The share of rows in which two neighbours change places. Labels for each token do not move with them.
    """

    adjustable = ()
    droppable: torch.Tensor

    def __init__(
        self, ids: Spec, *, dropout: Probability = 0.0, among: list[str] | None = None, swap: Probability = 0.0
    ) -> None:
        super().__init__()
        if not ids.vocabulary or ids.vocabulary[0] != UNKNOWN_TOKEN:
            raise Mistake("its input should come from 'tokens'.")
        if not dropout and (among or not swap):
            raise Mistake("'among' needs 'dropout'." if among else "has no effect without 'dropout' or 'swap'.")
        chosen = set(among or ids.vocabulary) - set(MARKS)
        if among and chosen.isdisjoint(ids.vocabulary):
            raise Mistake(f"no token of 'among' is in the vocabulary.{suggest(among[0], ids.vocabulary)}")
        self.dropout, self.swap = dropout, swap
        self.first_word = sum(token in MARKS for token in ids.vocabulary)
        self.register_buffer("droppable", torch.tensor([token in chosen for token in ids.vocabulary]), persistent=False)

    def forward(self, ids: Tokens) -> Padded:
        values = ids.values
        if not self.training:
            return ids
        if self.swap and values.shape[1] > 1:
            movable = ids.mask & ((values == 0) | (values >= self.first_word))
            draws, left = (
                torch.rand(values.shape, device=values.device)[:, 1:] * movable[:, 1:] * movable[:, :-1]
            ).max(1)
            swapped = ((draws > 0) & (torch.rand_like(draws) < self.swap))[:, None]
            steps, left = torch.arange(values.shape[1], device=values.device), left[:, None]
            values = values.gather(1, steps + swapped * ((steps == left).long() - (steps == left + 1).long()))
        if self.dropout:
            drawn = torch.rand(values.shape, device=values.device) < self.dropout
            values = values.masked_fill(drawn & self.droppable[values], 0)
        return Padded(values, ids.lengths)
