"""Where a run's best weights go wrong on a split: the classes that they confuse, and the rows with the highest loss.

The `confusion` metric holds a dense matrix, and so limits its classes. The counts here are sparse, which also suits the
vocabulary of a language model.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from streamrun.data.dataset import Rows
from streamrun.engine.evaluate import run_pass
from streamrun.engine.to_arrow import StreamTable
from streamrun.formats.arrow import leaves, whole
from streamrun.graph.declaration import ENCODER
from streamrun.graph.encoding import SplitRows
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.spec import MISSING, Spec
from streamrun.graph.values import Padded, tensor_of
from streamrun.graph.wiring import column_of
from streamrun.jobs.build import Setup
from streamrun.loader.encoded_split import EncodedSplit

MOST_ROWS_ONE_BY_ONE = 20_000
UNSEEN = "(not in training)"


class ClassScore(NamedTuple):
    name: str
    items: int
    precision: float | None
    recall: float | None
    f1: float


@dataclass
class Findings:
    """What the report shows for one loss."""

    measure: str  # what the rows are ranked by
    rows: int = 0  # how many were ranked
    classes: tuple[str, ...] = ()  # the last stands for labels that training never saw
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)  # by true and predicted class
    worst: list[dict[str, Any]] = field(default_factory=list)  # an image is an array: channels, height, width

    def class_scores(self) -> dict[int, ClassScore]:
        """The scores of the classes that occur or are predicted, the most frequent class first."""
        true: Counter[int] = Counter()
        predicted: Counter[int] = Counter()
        for (label, guess), count in self.confusion.items():
            true[label] += count
            predicted[guess] += count
        scores = {}
        for label in sorted(true.keys() | predicted.keys(), key=lambda label: (-true[label], label)):
            hits, items, guesses = self.confusion[label, label], true[label], predicted[label]
            precision = hits / guesses if guesses else None
            recall = hits / items if items else None
            scores[label] = ClassScore(self.classes[label], items, precision, recall, f1=2 * hits / (items + guesses))
        return scores


def examine(setup: Setup, loss: Node, rows: SplitRows, count: int) -> Findings:
    """Scores the rows, and keeps the `count` worst."""
    graph = setup.graph
    classes = _classes(graph, loss)
    if classes:
        data = EncodedSplit(graph, rows, [loss.name])
        findings = Findings("-log p(label)", classes=(*classes, UNSEEN))
        costs = _classify(setup, data, loss, findings)
    else:
        # Any other loss has to be called on each row alone, which is slow, so a large split is sampled.
        stride = math.ceil(sum(part.size for part in rows.values()) / MOST_ROWS_ONE_BY_ONE)
        sample = {name: part.taking(slice(None, None, stride)) for name, part in rows.items()}
        data = EncodedSplit(graph, sample, [loss.name])
        findings = Findings(loss.name)
        costs = _losses(setup, data, loss)
    scored = np.flatnonzero(~np.isnan(costs))
    findings.rows = len(scored)
    worst_first = scored[np.argsort(-costs[scored], kind="stable")[:count]]
    if len(worst_first):
        in_source_order = np.sort(worst_first)
        cells = dict(zip(in_source_order, _cells(setup, data, loss, in_source_order, classes), strict=True))
        findings.worst = [cells[position] | {findings.measure: costs[position]} for position in worst_first]
    return findings


def _classes(graph: Graph, loss: Node) -> tuple[str, ...]:
    """The class names, if the loss compares logits with one label for each row or step. Otherwise none."""
    if len(loss.sources) != 2:
        return ()
    scores, target = (graph.specs[stream] for stream in loss.sources)
    if target.element != "int" or target.item_shape or scores.element != "float" or len(scores.item_shape) > 1:
        return ()
    if scores.is_sequence != target.is_sequence:
        return ()
    count = max(2, scores.width)  # a single logit stands for two classes
    classes = target.vocabulary or tuple(map(str, range(count)))
    return classes if len(classes) == count else ()


def _classify(setup: Setup, data: EncodedSplit, loss: Node, findings: Findings) -> np.ndarray:
    """Fills in `findings.confusion`, and returns each row's mean -log p(label), or NaN where it has no label."""
    costs, size = np.full(data.size, np.nan), len(findings.classes)
    for batch, routes in run_pass(setup.model, data, [*loss.sources, *loss.cover.masks], setup.training):
        values = routes.shared_rows(loss.sources, loss.cover)
        if not values:
            continue
        scores, target = values
        labels = target.values.masked_fill(~target.mask, MISSING) if isinstance(target, Padded) else target[:, None]
        logits = tensor_of(scores).float().reshape(*labels.shape, -1)
        if logits.shape[-1] == 1:  # the log-odds of the second class
            logits = torch.cat([torch.zeros_like(logits), logits], -1)
        present = labels != MISSING
        cost = logits.logsumexp(-1) - logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        cost = cost.masked_fill(labels < 0, torch.inf)  # a label that training never saw has probability 0
        cost = cost.masked_fill(~present, 0).sum(1) / present.sum(1)
        costs[batch.positions[routes.chosen(loss.cover).cpu().numpy()]] = cost.cpu().numpy()
        true = labels.masked_fill(labels < 0, size - 1)
        pairs, counts = (true * size + logits.argmax(-1))[present].unique(return_counts=True)
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
            findings.confusion[divmod(pair, size)] += count
    return costs


def _losses(setup: Setup, data: EncodedSplit, loss: Node) -> np.ndarray:
    """The loss of each row alone, or NaN where it has none."""
    costs = np.full(data.size, np.nan)
    table = StreamTable(setup.model, data, [loss.name], setup.training)
    for batch in table.batches():
        if batch.num_rows:
            name = batch["dataset"][0].as_py() if "dataset" in table.keys else data.graph.datasets[0]
            places = np.searchsorted(data.rows[name].numbers, batch["row"].to_numpy())
            start = data.starts[data.graph.datasets.index(name)]
            costs[start + places] = batch.columns[-1].to_numpy(zero_copy_only=False)
    return costs


def _cells(
    setup: Setup, data: EncodedSplit, loss: Node, positions: np.ndarray, classes: tuple[str, ...]
) -> list[dict[str, Any]]:
    """For these rows in source order: what the model read, the target and the prediction."""
    graph = data.graph
    rows: dict[str, Rows] = {}
    for index, name in enumerate(graph.datasets):
        own = positions[(positions >= data.starts[index]) & (positions < data.starts[index + 1])]
        if len(own):
            rows[name] = data.rows[name].taking(own - data.starts[index])
    encoders = [node for node in graph.needed(loss.sources) if node.role == ENCODER]
    images = [node.name for node in encoders if _is_image(graph.specs[node.name].shape)]
    # The target's columns go last, beside the prediction.
    encoders.sort(key=lambda node: node.name in loss.sources[1:])
    columns = [
        stream for node in encoders for stream in node.sources if column_of(stream) and _is_readable(graph, stream)
    ]
    streams = list(dict.fromkeys([*images, *columns, loss.sources[0]]))
    table = StreamTable(setup.model, EncodedSplit(graph, rows, [loss.name]), streams, setup.training, loss.cover)
    found = pa.Table.from_batches(table.batches())
    prediction = table.headers[loss.sources[0]]
    pictures = [table.headers[stream] for stream in images]
    cells: list[dict[str, Any]] = found.drop_columns([prediction, *pictures]).to_pylist()
    for index, row in enumerate(cells):
        for stream, header in zip(images, pictures, strict=True):
            row[header] = _numbers(found[header], index).reshape(graph.specs[stream].item_shape)
        if classes:
            row["predicted"] = _decoded(_numbers(found[prediction], index), graph.specs[loss.sources[0]], classes)
        else:
            row["predicted"] = found[prediction][index].as_py()
    return cells


def _numbers(column: pa.ChunkedArray, row: int) -> np.ndarray:
    return np.asarray(leaves(whole(column.slice(row, 1))), np.float32)


def _decoded(scores: np.ndarray, spec: Spec, classes: tuple[str, ...]) -> str | list[str]:
    """The predicted class with its probability, or the class at each step of a sequence."""
    logits = scores.reshape(-1, spec.width)
    if spec.width == 1:  # the log-odds of the second class
        logits = np.hstack([np.zeros_like(logits), logits])
    names = [classes[best] for best in logits.argmax(1)]
    if spec.is_sequence:
        return names
    probability = 1 / np.exp(logits - logits.max()).sum()
    return f"{names[0]} ({probability:.1%})"


def _is_image(shape: tuple[int | None, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3, 4)


def _is_readable(graph: Graph, column: str) -> bool:
    spec = graph.column_spec(column)
    return spec.element in ("text", "int", "float", "bool") and len(spec.shape) < 2
