"""Encodes an experiment's splits, and words what is odd about their data."""

from streamrun.errors import Mistake, Problems, counted
from streamrun.graph.declaration import LOSS, METRIC
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.values import Gathered
from streamrun.jobs.build import Setup
from streamrun.jobs.exports import exporters_by_split, streams_for, unlabelled
from streamrun.loader.encoded_split import EncodedSplit


def encode_splits(setup: Setup) -> dict[str, EncodedSplit]:
    """Encodes every split for its losses, metrics and exporters, which finds bad cells before the first step."""
    graph, problems = setup.graph, Problems()
    exporters = exporters_by_split(setup)
    splits = {}
    for split in setup.splits:
        rows = setup.rows(split)
        exported = [stream for node in exporters.get(split, ()) for stream in streams_for(graph, node, rows)]
        scorers = graph.having(LOSS, METRIC)
        if split == "test" and exported:  # it may lack its labels, if it is only there to be exported
            scorers = [node for node in scorers if not unlabelled(graph, node.name, rows)]
        if split == "train":
            scorers = step_scorers(graph)
        with problems.collect():
            splits[split] = EncodedSplit(graph, rows, [*(node.name for node in scorers), *exported])
            _refuse_gaps_in_means(splits[split], split)
    problems.raise_any()
    return splits


def step_scorers(graph: Graph) -> list[Node]:
    """The losses and metrics that a training step computes. One that needs a whole split is left to validation."""
    return [node for node in graph.having(LOSS, METRIC) if node.declaration.returns is not Gathered]


def data_notes(splits: dict[str, EncodedSplit]) -> list[str]:
    sources = dict.fromkeys(rows.source for data in splits.values() for rows in data.rows.values())
    notes = [note for source in sources for note in source.notes]
    for split, data in splits.items():
        notes += [f"{split}: {counted(count, 'cell')} {what}." for what, count in data.notes.items()]
    for name in dict.fromkeys(name for data in splits.values() for name in data.computed_once):
        notes.append(f"'{name}' is frozen and its inputs are fixed, so it is computed once for each row.")
    return notes


def _refuse_gaps_in_means(data: EncodedSplit, split: str) -> None:
    """A mean over all rows cannot leave any out."""
    for node in data.graph.needed(data.wanted):
        if not node.is_mean or node.cover.masks:
            continue
        for name in node.sources:
            stored = data.stored.get(name)
            if stored is None or stored.expand:
                continue
            has_ids = data.graph.specs[name].vocabulary and not stored.values.is_floating_point()
            is_missing = stored.values < 0 if has_ids else stored.values.isnan()
            if gaps := int(is_missing.sum()):
                message = f"returns a mean over all its rows, and '{name}' lacks {gaps:,} of its values in {split}."
                hint = "Use a built-in loss or metric, return a total and a count, or pick the rows with 'when'."
                raise Mistake(node.problem(f"{message} {hint}"))
