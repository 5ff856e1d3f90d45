"""From ids to vectors, and back to scores."""

from typing import Annotated

import torch
from torch import Tensor, nn

from streamrun.components.models.layers import Dropout, FunctionalLinear, RealSteps
from streamrun.data.tokenising import UNKNOWN_TOKEN
from streamrun.data.word_lists import read_vectors
from streamrun.graph import (
    Component,
    Count,
    Features,
    FilePath,
    Floats,
    Ids,
    Mistake,
    Padded,
    Port,
    Positive,
    Probability,
    Spec,
)

__all__ = ["Embedding", "OneHot", "Spelling", "Unembed"]


def vocabulary_of(ids: Spec) -> tuple[str, ...]:
    if ids.vocabulary is None:
        raise Mistake("its input has no vocabulary. Make the ids with 'tokens' or 'labels'.")
    return ids.vocabulary


class Embedding(nn.Module):
    """A learned vector for each id. A missing or unknown label gives zeros.

    std: The standard deviation of the initial weights.
    vectors: A text file of GloVe, fastText or word2vec. The words in it start from their vectors there.
    dropout: Applied to the result.
    """

    def __init__(
        self,
        ids: Spec,
        *,
        size: Count,
        std: Positive = 0.1,
        vectors: FilePath | None = None,
        dropout: Probability = 0.0,
    ) -> None:
        super().__init__()
        self.vocabulary, self.spacing, self.file = vocabulary_of(ids), ids.spacing, vectors
        self.may_be_missing = self.vocabulary[0] != UNKNOWN_TOKEN
        self.weight = nn.Parameter(torch.randn(ids.size, size) * std)
        self.dropout = Dropout(dropout)

    def initialise(self) -> None:
        if self.file:
            ids, vectors = read_vectors(self.file, self.vocabulary, self.weight.shape[1])
            self.weight[ids] = torch.from_numpy(vectors)

    def forward(self, ids: Ids) -> Floats:
        if self.may_be_missing:
            vectors = nn.functional.embedding(ids.clamp(min=0), self.weight) * (ids >= 0)[..., None]
        else:
            vectors = nn.functional.embedding(ids, self.weight)
        return self.dropout(vectors)


class Unembed(nn.Module):
    """A score for each token: the product with its vector in an embedding, whose weights are thus tied.

    An input of another width than the embedding's is projected to it first.
    """

    def __init__(self, x: Spec, *, embedding: Component) -> None:
        super().__init__()
        if not isinstance(embedding, Embedding):
            raise Mistake("'embedding' should name a component of the type embedding.")
        self.tied = (embedding,)  # in a tuple, so that its weights are saved, frozen and loaded only under its own name
        tokens, width = embedding.weight.shape
        self.project = nn.Identity() if x.width == width else nn.Linear(x.width, width)
        self.bias = nn.Parameter(torch.zeros(tokens))
        self.linear = FunctionalLinear()

    def forward(self, x: Features) -> Features:
        (embedding,) = self.tied
        return self.linear(self.project(x), embedding.weight, self.bias)

    def describe(self, spec: Spec) -> Spec:
        (embedding,) = self.tied
        return spec.but(vocabulary=embedding.vocabulary, spacing=embedding.spacing)


class OneHot(nn.Module):
    """For each id, a vector with 1 at its place. A missing or unknown label gives zeros."""

    def __init__(self, ids: Spec) -> None:
        super().__init__()
        self.vocabulary = vocabulary_of(ids)

    def forward(self, ids: Ids) -> Floats:
        return (ids[..., None] == torch.arange(len(self.vocabulary), device=ids.device)).float()

    def describe(self, spec: Spec) -> Spec:
        return spec.but(names=self.vocabulary)


class Spelling(nn.Module):
    """A vector for each word from its characters: embedded, convolved, and pooled by the maximum.

    Its input is `tokens` with `spell`.

    embedding_size: The width of a character's vector.
    kernel: How many neighbouring characters a filter sees.
    dropout: Applied to the result.
    """

    def __init__(
        self, letters: Spec, *, size: Count, embedding_size: Count = 32, kernel: Count = 3, dropout: Probability = 0.0
    ) -> None:
        super().__init__()
        self.kernel = kernel
        self.embedding = nn.Embedding(len(vocabulary_of(letters)), embedding_size)
        self.filters = nn.Linear(kernel * embedding_size, size)
        self.dropout = Dropout(dropout)

    def forward(self, letters: Annotated[Padded, Port("int", "time letters")]) -> Padded:
        steps = RealSteps(letters)
        vectors: Tensor = self.embedding(steps.packed(letters.values))
        length = vectors.shape[1]
        padded = nn.functional.pad(vectors, (0, 0, self.kernel // 2, (self.kernel - 1) // 2))
        windows = torch.cat([padded[:, start : start + length] for start in range(self.kernel)], 2)
        pooled = self.filters(windows).max(1).values
        return Padded(steps.padded(self.dropout(pooled.relu())), letters.lengths)
