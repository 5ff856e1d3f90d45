"""From ids to vectors."""

import torch
from torch import nn

from streamrun.graph import Count, Floats, Ids, Mistake, Positive, Spec

__all__ = ["Embedding"]


class Embedding(nn.Module):
    """A learned vector for each id.

    std: The deviation of the first weights.
    """

    def __init__(self, ids: Spec, *, size: Count, std: Positive = 0.1) -> None:
        super().__init__()
        if ids.vocabulary is None:
            raise Mistake("its input has no vocabulary. Make the ids with 'tokens' or 'labels'.")
        self.weight = nn.Parameter(torch.randn(ids.size, size) * std)

    def forward(self, ids: Ids) -> Floats:
        return nn.functional.embedding(ids.clamp(min=0), self.weight)
