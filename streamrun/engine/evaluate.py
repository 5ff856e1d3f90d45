"""The one pass over a split in source order, and scoring with it."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from streamrun.config.training import Training
from streamrun.data.cells import tidy_cells
from streamrun.data.column import Column
from streamrun.engine.device import precision
from streamrun.engine.diagnosis import explain
from streamrun.engine.distributed import Distributed
from streamrun.engine.metrics import MetricAccumulator, Metrics
from streamrun.errors import Failure, Mistake
from streamrun.graph.declaration import LOSS
from streamrun.graph.model import ComponentError, Model
from streamrun.graph.node import Node
from streamrun.graph.random_state import device_generator
from streamrun.graph.routing import Routes
from streamrun.graph.values import rows_at
from streamrun.loader.batch_sampler import Batch
from streamrun.loader.encoded_split import EncodedSplit

MAX_GROUPS = 1000


def forward(model: Model, data: EncodedSplit, batch: Batch, outputs: Sequence[str], training: Training) -> Routes:
    """A batch's streams, without gradients, in the model's present mode."""
    device = data.graph.device
    with torch.no_grad(), precision(training, device):
        streams = model(data.streams(data.feed(batch).to(device)), outputs, batch.counts)
    return data.graph.routes(streams, batch.counts)


def run_pass(
    model: Model, data: EncodedSplit, outputs: Sequence[str], training: Training, ranks: Distributed | None = None
) -> Iterator[tuple[Batch, Routes]]:
    """Every row once, in evaluation mode. Several ranks take the batches in turn."""
    ranks = ranks or Distributed()
    model.eval()
    batches = data.in_order(training.scoring_batch_size or training.rows_per_batch)
    for batch in itertools.islice(batches, ranks.rank, None, ranks.size):
        try:
            with _same_draws(data.graph.device, int(batch.positions[0])):
                routes = forward(model, data, batch, outputs, training)
        except ComponentError as error:
            raise explain(error, "While scoring or exporting", data, [batch]) from error
        yield batch, routes


@contextmanager
def _same_draws(device: torch.device, seed: int) -> Iterator[None]:
    """A model that samples in evaluation mode too, as a VAE may, gets the same score each time."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        device_generator(device).manual_seed(seed)
        yield


def evaluate(
    model: Model,
    data: EncodedSplit,
    nodes: list[Node],
    training: Training,
    ranks: Distributed | None = None,
    with_tables: bool = False,
) -> Metrics:
    """The scores of these losses and metrics on a whole split."""
    started, ranks = time.perf_counter(), ranks or Distributed()
    accumulator = MetricAccumulator(nodes, data.graph.device)
    for batch, routes in run_pass(model, data, list(accumulator.nodes), training, ranks):
        accumulator.add_all(routes.streams)
        for node in nodes:
            if node.common.by and node.name in routes.streams:
                _break_down(model, node, data, batch, routes, accumulator)
    metrics = summed_over_ranks(accumulator, ranks).compute(with_tables)
    for node in nodes:
        if node.role == LOSS and not math.isfinite(metrics.values[node.name] or 0):
            raise Failure(
                f"'{node.name}' is NaN or infinite on rows that were held out. Try a lower training.optimizer.lr."
            )
        if not node.cover.masks:
            metrics.covered[node.name] = sum(data.sizes[dataset] for dataset in node.cover.datasets)
    metrics.rows, metrics.seconds = data.size, time.perf_counter() - started
    return metrics


def summed_over_ranks(accumulator: MetricAccumulator, ranks: Distributed) -> MetricAccumulator:
    if ranks.size == 1:
        return accumulator
    summed = MetricAccumulator(accumulator.nodes.values(), torch.device("cpu"))
    for state in ranks.gather(accumulator.state_dict()):
        summed.merge(state)
    return summed


def score_names(nodes: Iterable[Node], splits: Sequence[EncodedSplit]) -> list[str]:
    """Every key that scoring these splits can give."""
    names = []
    for node in nodes:
        names.append(node.name)
        if node.common.by:
            names += [f"{node.name}/{group}" for group in _all_groups(node, splits)]
    return names


def _all_groups(node: Node, splits: Sequence[EncodedSplit]) -> list[str]:
    groups: set[str] = set()
    for data in splits:
        for batch in data.in_order(2**20):
            if any(batch.counts[dataset] for dataset in node.cover.datasets):
                groups.update(_groups(node, data, batch)[0])
    if len(groups) > MAX_GROUPS:
        raise Mistake(node.problem(f"gives {len(groups):,} groups, and at most {MAX_GROUPS:,} are allowed.", "by"))
    return sorted(groups)


def _groups(node: Node, data: EncodedSplit, batch: Batch) -> tuple[list[str], np.ndarray]:
    """The groups in a batch of one data set, and each row's index among them."""
    dataset, rows = next(data.rows_in(batch))
    by = str(node.common.by)
    if by == "dataset" or by not in rows.source.table.column_names:
        return [dataset if by == "dataset" else "missing"], np.zeros(rows.size, np.int64)
    column = Column(by, [rows])
    if column.shape:
        raise Mistake(node.problem(f"needs one value for each row, and '{by}' holds several.", "by"))
    coded = tidy_cells(column.text()).fill_null("missing").dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy().astype(np.int64)


@torch.no_grad()
def _break_down(
    model: Model, node: Node, data: EncodedSplit, batch: Batch, routes: Routes, accumulator: MetricAccumulator
) -> None:
    names, codes = _groups(node, data, batch)
    groups = torch.from_numpy(codes).to(routes.device)[routes.chosen(node.cover)]
    values = routes.shared_rows(node.sources, node.cover)
    assert values
    for group in groups.unique().tolist():
        rows = (groups == group).nonzero()[:, 0]
        accumulator.add(
            f"{node.name}/{names[group]}", model.run_component(node, [rows_at(value, rows) for value in values])
        )
