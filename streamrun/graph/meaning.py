"""Infers what a stream's numbers stand for: the classes that they score, or the units that they are in."""

import itertools

from streamrun.errors import Mistake
from streamrun.graph.declaration import MODEL
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.spec import Spec


def inherited(graph: Graph, node: Node, spec: Spec, is_view_of_input: bool) -> Spec:
    """An output's spec, with the classes or units that it gets from `size:` or keeps through a step without weights."""
    original = graph.nodes[node.common.like] if node.common.like else node
    for stream in original.sized_by.values():
        if graph.specs[stream].size in (spec.item_shape[:1] + spec.item_shape[-1:]):
            return spec.meaning_from(graph.specs[stream])
    source = graph.specs[node.sources[0]]
    keeps_type = (source.shape, source.element) == (spec.shape, spec.element)
    if keeps_type and not node.weights and len(node.sources) == 1:
        spec = spec.meaning_from(source).but(scale=None, prepared_for=source.prepared_for)
    if is_view_of_input:
        return spec.but(ending=source.ending, scale=source.scale if source.width == spec.width else None)
    return spec


def infer_from_target(graph: Graph, scorer: Node) -> None:
    """A prediction that was sized by number still scores its target's classes, or is in its target's units."""
    if scorer.hooks.compares_rows:
        return
    for stream, other in itertools.permutations(scorer.sources[:2], 2):
        prediction, target = graph.specs[stream], graph.specs[other]
        if lacks_meaning(graph, stream) and _has_size_for(prediction, target):
            graph.specs[stream] = prediction.meaning_from(target)
            return


def lacks_meaning(graph: Graph, stream: str) -> bool:
    """Whether a stream is a model's numbers, with neither classes nor units."""
    spec = graph.specs[stream]
    return graph.producers[stream].role == MODEL and spec.element == "float" and not (spec.vocabulary or spec.scale)


def _has_size_for(prediction: Spec, target: Spec) -> bool:
    is_one_score_for_two_classes = prediction.item_shape == (1,) and bool(target.vocabulary) and target.size == 2
    return prediction.width == target.size or is_one_score_for_two_classes


def check_ranges(graph: Graph, scorer: Node) -> None:
    """Refuses a prediction whose last function gives a range that its loss or metric cannot use."""
    for stream in scorer.sources:
        spec = graph.specs[stream]
        if spec.scale and (spec.is_probability or spec.ending in ("relu", "softplus")):
            raise Mistake(
                f"'{stream}' ends in a {spec.ending}, so it could never fall below the standardised target's mean. "
                "Leave that out, or set 'standardize: false' on the target."
            )
    if scorer.takes_scores:
        graph.specs[scorer.sources[0]].require_scores()
