"""Augmentation for text."""

import torch
from torch import Tensor, nn

from streamrun.data.tokenising import MARKS, UNKNOWN_TOKEN
from streamrun.errors import suggest
from streamrun.graph import Mistake, Padded, Probability, Spec, Tokens

__all__ = ["WordNoise"]

_UNKNOWN_ID = 0


class WordNoise(nn.Module):
    """Changes tokens at random, in training only. Lengths stay, and so do `<s>` and `</s>`.

    dropout: The share of tokens that become `<unk>`.
    among: The only tokens that `dropout` applies to, such as stop words.
    swap: The share of rows in which two neighbours change places. Labels for each token do not move with them.
    """

    adjustable = ()

    def __init__(
        self, ids: Spec, *, dropout: Probability = 0.0, among: list[str] | None = None, swap: Probability = 0.0
    ) -> None:
        super().__init__()
        if not ids.vocabulary or ids.vocabulary[_UNKNOWN_ID] != UNKNOWN_TOKEN:
            raise Mistake("its input should come from 'tokens'.")
        if among and not dropout:
            raise Mistake("'among' needs 'dropout'.")
        if not dropout and not swap:
            raise Mistake("has no effect without 'dropout' or 'swap'.")
        chosen = set(among or ids.vocabulary) - set(MARKS)
        if among and chosen.isdisjoint(ids.vocabulary):
            raise Mistake(f"no token of 'among' is in the vocabulary.{suggest(among[0], ids.vocabulary)}")
        self.dropout, self.swap = dropout, swap
        self.first_word = sum(token in MARKS for token in ids.vocabulary)
        self.droppable = nn.Buffer(torch.tensor([token in chosen for token in ids.vocabulary]), persistent=False)

    def forward(self, ids: Tokens) -> Padded:
        if not self.training:
            return ids
        values = ids.values
        if self.swap and values.shape[1] > 1:
            values = self._swapped(ids)
        if self.dropout:
            drawn = torch.rand(values.shape, device=values.device) < self.dropout
            values = values.masked_fill(drawn & self.droppable[values], _UNKNOWN_ID)
        return Padded(values, ids.lengths)

    def _swapped(self, ids: Padded) -> Tensor:
        values = ids.values
        movable = ids.mask & ((values == _UNKNOWN_ID) | (values >= self.first_word))
        # Each pair of movable neighbours draws a number, and the pair with the highest is the row's candidate.
        draws = torch.rand(values.shape, device=values.device)[:, 1:] * movable[:, 1:] * movable[:, :-1]
        highest, left = draws.max(1, keepdim=True)
        is_swapped = (highest > 0) & (torch.rand_like(highest) < self.swap)
        steps = torch.arange(values.shape[1], device=values.device)
        moves = (steps == left).long() - (steps == left + 1).long()
        return values.gather(1, steps + is_swapped * moves)
