"""Corpus BLEU."""

from typing import Literal

import pyarrow as pa
from torch import nn

from streamrun.data.tokenising import joined
from streamrun.errors import import_extra
from streamrun.formats.arrow import as_sequences
from streamrun.graph import Gathered, Mistake, Padded, Spec, Tokens

__all__ = ["BLEU"]


class BLEU(nn.Module):
    """sacrebleu's score of a whole split, from 0 to 100. It needs the extra `bleu`.

    Each reference is `tokens` with `unit: bytes`, so that no word of it is unknown. A row without one is left out.

    lowercase: Compares without regard to case.
    tokenize: How sacrebleu splits both texts.
    """

    higher_is_better = True

    def __init__(
        self,
        text: Spec,
        references: list[Spec],
        *,
        lowercase: bool = False,
        tokenize: Literal["13a", "intl", "zh", "char", "none"] = "13a",
    ) -> None:
        super().__init__()
        if not text.spacing:
            raise Mistake("its first input should be text, as 'generate' writes it.")
        if not references or any(reference.spacing != "bytes" for reference in references):
            raise Mistake("needs each reference exactly as it is written: {type: tokens, inputs: ..., unit: bytes}.")
        specs = [text, *references]
        self.vocabularies = [pa.array(spec.vocabulary) for spec in specs]
        self.spacings = [spec.spacing for spec in specs]
        self.metric = import_extra("sacrebleu", "bleu").BLEU(lowercase=lowercase, tokenize=tokenize, force=True)

    def forward(self, text: Tokens, references: list[Tokens]) -> Gathered:
        return Gathered(tuple(map(_texts, [text, *references], self.vocabularies, self.spacings)))

    def finish(self, texts: list[str], *references: list[str]) -> float | None:
        rows = [row for row, given in enumerate(zip(*references, strict=True)) if any(given)]
        if not rows:
            return None
        expected = [[reference[row] or None for row in rows] for reference in references]
        return self.metric.corpus_score([texts[row] for row in rows], expected).score


def _texts(ids: Padded, vocabulary: pa.Array, spacing: str | None) -> list[str]:
    tokens = vocabulary.take(ids.values[ids.mask].cpu().numpy())
    return joined(as_sequences(tokens, ids.lengths.cpu().numpy()), spacing).to_pylist()
