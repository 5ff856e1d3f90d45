"""Refuses a model of the next token that can see it, and would report a score that is far too good."""

from collections.abc import Mapping
from typing import Any

import torch

from streamrun.errors import Mistake
from streamrun.graph import random_state
from streamrun.graph.declaration import ENCODER, MODEL
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.spec import Spec
from streamrun.graph.values import Padded

_FEWEST_STEPS, _FEWEST_WORDS = 16, 4  # fewer could agree by chance


def require_causal(graph: Graph, loss: Node, samples: Mapping[str, Any]) -> None:
    """`samples` holds a few real rows of each stream."""
    prediction, target = loss.sources[0], loss.sources[-1]
    nodes = graph.needed([prediction])
    models = [node for node in nodes if node.role == MODEL]
    if any(node.declaration.covers_any for node in models):
        return
    for name in (node.name for node in nodes if node.role == ENCODER):
        tokens, vocabulary = samples[name], graph.specs[name].vocabulary
        target_words = _words(samples[target], graph.specs[target])
        if not vocabulary or not _is_ahead(target_words, _words(tokens, graph.specs[name])):
            continue
        other = torch.cat([tokens.values[:, :1], (tokens.values[:, 1:] + 1) % len(vocabulary)], 1)
        before = _run(models, dict(samples))
        after = _run(models, {**samples, name: Padded(other, tokens.lengths)})
        if _first_step_differs(before[prediction], after[prediction]):
            culprit = next(n for n in models if any(_first_step_differs(before[s], after[s]) for s in n.outputs))
            message = f"lets a step see later ones of '{name}', and '{loss.name}' asks it for the next."
            raise Mistake(culprit.problem(f"{message} A transformer needs 'causal: true', and an rnn one direction."))


def _words(value: Any, spec: Spec) -> list[list[str]]:
    """Each row's tokens, which two vocabularies may number differently."""
    if not (isinstance(value, Padded) and value.values.ndim == 2 and spec.vocabulary and spec.element != "float"):
        return []
    rows = zip(value.values.tolist(), value.lengths.tolist(), strict=True)
    return [[spec.vocabulary[max(0, number)] for number in row[:length]] for row, length in rows]


def _is_ahead(targets: list[list[str]], tokens: list[list[str]]) -> bool:
    """Whether the targets are the tokens moved on by one step or, after a start token, by two."""

    def agree(shift: int) -> bool:
        pairs = [
            pair
            for ours, theirs in zip(targets, tokens, strict=False)
            for pair in zip(ours, theirs[shift:], strict=False)
        ]
        same = [word for word, other in pairs if word == other]
        return len(same) >= max(_FEWEST_STEPS, 0.7 * len(pairs)) and len(set(same)) >= _FEWEST_WORDS

    return not agree(0) and (agree(1) or agree(2))


@torch.no_grad()
def _run(models: list[Node], streams: dict[str, Any]) -> dict[str, Any]:
    with random_state.preserved():
        for node in models:
            streams.update(node.by_stream(node.call(*(streams[name] for name in node.sources))))
    return streams


def _first_step_differs(one: Any, other: Any) -> bool:
    return isinstance(one, Padded) and not torch.allclose(one.values[:, 0], other.values[:, 0], 1e-5, 1e-6, True)
