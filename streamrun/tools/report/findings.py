"""Where a run's best weights go wrong on a split: the classes that they confuse, and the rows that cost most."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from streamrun.config.training import Training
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
    """Of one loss."""

    measure: str  # what the rows are ranked by
    rows: int  # how many were ranked
    classes: tuple[str, ...] = ()  # the last stands for labels that training never saw
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)  # by true and predicted class
    worst: list[dict[str, Any]] = field(default_factory=list)  # an image is an array: channels, height, width

    def class_scores(self) -> dict[int, ClassScore]:
        """Of the classes that occur or are predicted, the most frequent first."""
        true: Counter[int] = Counter()
        predicted: Counter[int] = Counter()
        for (label, guess), count in self.confusion.items():
            true[label] += count
            predicted[guess] += count
        scores = {}
        for label in sorted(true.keys() | predicted.keys(), key=lambda label: (-true[label], label)):
            hits, items, guesses = self.confusion[label, label], true[label], predicted[label]
            shares = hits / guesses if guesses else None, hits / items if items else None
            scores[label] = ClassScore(self.classes[label], items, *shares, 2 * hits / (items + guesses))
        return scores


def examine(graph: Graph, loss: Node, rows: SplitRows, training: Training, count: int) -> Findings:
    classes = _classes(graph, loss)
    stride = 1 if classes else -(-sum(part.size for part in rows.values()) // MOST_ROWS_ONE_BY_ONE)
    rows = {name: part.taking(slice(None, None, stride)) for name, part in rows.items()}
    store = EncodedSplit(graph, rows, [loss.name])
    findings = Findings("-log p(label)" if classes else loss.name, 0, (*classes, UNSEEN) if classes else ())
    costs = _classify(store, loss, training, findings) if classes else _losses(store, loss, training)
    ranked = np.flatnonzero(~np.isnan(costs))
    findings.rows = len(ranked)
    worst = np.sort(ranked[np.argsort(-costs[ranked], kind="stable")[:count]])
    if len(worst):
        cells = _cells(store, loss, worst, training, classes)
        findings.worst = [
            cells[i] | {findings.measure: costs[worst[i]]} for i in np.argsort(-costs[worst], kind="stable")
        ]
    return findings


def _classes(graph: Graph, loss: Node) -> tuple[str, ...]:
    """The classes, if the loss compares scores for them with one label a row or a step."""
    if len(loss.sources) != 2:
        return ()
    scores, target = (graph.specs[stream] for stream in loss.sources)
    if target.element != "int" or target.item_shape or scores.element != "float" or len(scores.item_shape) > 1:
        return ()
    if scores.is_sequence != target.is_sequence:
        return ()
    classes = target.vocabulary or tuple(map(str, range(max(2, scores.width))))
    return classes if max(2, scores.width) == len(classes) else ()


def _classify(store: EncodedSplit, loss: Node, training: Training, findings: Findings) -> np.ndarray:
    """Fills in the confusion, and returns each row's mean cost: NaN where it has no label."""
    costs, size = np.full(store.size, np.nan), len(findings.classes)
    for batch, routes in run_pass(store, [*loss.sources, *loss.cover.masks], training):
        if not (values := routes.shared_rows(loss.sources, loss.cover)):
            continue
        scores, target = values
        labels = target.values.masked_fill(~target.mask, MISSING) if isinstance(target, Padded) else target[:, None]
        logits = tensor_of(scores).float().reshape(*labels.shape, -1)
        if logits.shape[-1] == 1:  # the log-odds of the second class
            logits = torch.cat([torch.zeros_like(logits), logits], -1)
        present = labels != MISSING
        cost = logits.logsumexp(-1) - logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        cost = cost.masked_fill(labels < 0, torch.inf).masked_fill(~present, 0).sum(1) / present.sum(1)
        costs[batch.positions[routes.chosen(loss.cover).cpu().numpy()]] = cost.cpu().numpy()
        pairs, counts = (labels % size * size + logits.argmax(-1))[present].unique(return_counts=True)
        findings.confusion.update({divmod(p, size): n for p, n in zip(pairs.tolist(), counts.tolist(), strict=True)})
    return costs


def _losses(store: EncodedSplit, loss: Node, training: Training) -> np.ndarray:
    costs = np.full(store.size, np.nan)
    table = StreamTable(store, [loss.name], training)
    for batch in table.batches():
        if batch.num_rows:
            name = batch["dataset"][0].as_py() if "dataset" in table.keys else store.graph.datasets[0]
            places = np.searchsorted(store.rows[name].numbers, batch["row"].to_numpy())
            start = store.starts[store.graph.datasets.index(name)]
            costs[start + places] = batch.columns[-1].to_numpy(zero_copy_only=False)
    return costs


def _cells(
    store: EncodedSplit, loss: Node, positions: np.ndarray, training: Training, classes: tuple[str, ...]
) -> list[dict[str, Any]]:
    """For these rows in source order: what the model read, the target and the prediction."""
    graph = store.graph
    rows: dict[str, Rows] = {}
    for index, name in enumerate(graph.datasets):
        own = positions[(positions >= store.starts[index]) & (positions < store.starts[index + 1])]
        rows |= {name: store.rows[name].taking(own - store.starts[index])} if len(own) else {}
    encoders = [node for node in graph.needed(loss.sources) if node.role == ENCODER]
    images = [node.name for node in encoders if _is_image(graph.specs[node.name].shape)]
    # The target's columns go last, beside the prediction.
    encoders.sort(key=lambda node: node.name in loss.sources[1:])
    columns = [
        stream for node in encoders for stream in node.sources if column_of(stream) and _is_readable(graph, stream)
    ]
    streams = list(dict.fromkeys([*images, *(c for c in columns if c not in images), loss.sources[0]]))
    table = StreamTable(EncodedSplit(graph, rows, [loss.name]), streams, training, loss.cover)
    found = pa.Table.from_batches(table.batches())
    prediction, pictures = table.headers[loss.sources[0]], [table.headers[stream] for stream in images]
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
    logits = np.pad(scores.reshape(-1, spec.width), [(0, 0), (spec.width == 1, 0)])
    names = [classes[best] for best in logits.argmax(1)]
    return names if spec.is_sequence else f"{names[0]} ({1 / np.exp(logits - logits.max()).sum():.1%})"


def _is_image(shape: tuple[int | None, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3, 4)


def _is_readable(graph: Graph, column: str) -> bool:
    spec = graph.column_spec(column)
    return spec.element in ("text", "int", "float", "bool") and len(spec.shape) < 2
