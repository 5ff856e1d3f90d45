"""The one pass over a split in source order, and scoring with it."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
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
from streamrun.graph.model import ComponentError, Program
from streamrun.graph.node import Node
from streamrun.graph.routing import Routes
from streamrun.graph.values import rows_at
from streamrun.loader.batch_sampler import Batch
from streamrun.loader.encoded_split import EncodedSplit

MAX_GROUPS = 1000


def run_pass(
    store: EncodedSplit, streams: Iterable[str], training: Training, ranks: Distributed | None = None
) -> Iterator[tuple[Batch, Routes]]:
    """Every row once, in evaluation mode. Several ranks take the batches in turn."""
    graph, ranks = store.graph, ranks or Distributed()
    program, cast = Program(graph, streams, store.stored), precision(training, graph.device)
    graph.set_training(False)
    batches = store.in_order(training.scoring_batch_size or training.rows_per_batch)
    for batch in itertools.islice(batches, ranks.rank, None, ranks.size):
        layout, fed = store.feed(batch)
        try:
            with torch.no_grad(), cast, _same_draws(graph.device, int(batch.positions[0])):
                routes = program.run(store.streams(layout, [tensor.to(graph.device) for tensor in fed]), batch.counts)
        except ComponentError as error:
            raise explain(error, "While scoring or exporting", store, [batch]) from error
        yield batch, routes


@contextmanager
def _same_draws(device: torch.device, seed: int) -> Iterator[None]:
    """A model that samples in evaluation mode too, as a VAE may, gets the same score each time."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        (torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator).manual_seed(seed)
        yield


def score(
    store: EncodedSplit,
    nodes: list[Node],
    training: Training,
    ranks: Distributed | None = None,
    with_tables: bool = False,
) -> Metrics:
    started, ranks = time.perf_counter(), ranks or Distributed()
    accumulator = MetricAccumulator(nodes, store.graph.device)
    for batch, routes in run_pass(store, accumulator.nodes, training, ranks):
        accumulator.add_all(routes.streams)
        for node in nodes:
            if node.common.by and node.name in routes.streams:
                _break_down(node, store, batch, routes, accumulator)
    scores = combined(accumulator, ranks).scores(with_tables)
    for node in nodes:
        if node.role == LOSS and not math.isfinite(scores.values[node.name] or 0):
            raise Failure(
                f"'{node.name}' is NaN or infinite on rows that were held out. Try a lower training.optimizer.lr."
            )
        if not node.cover.masks:
            scores.covered[node.name] = sum(store.sizes[dataset] for dataset in node.cover.datasets)
    scores.rows, scores.seconds = store.size, time.perf_counter() - started
    return scores


def combined(accumulator: MetricAccumulator, ranks: Distributed) -> MetricAccumulator:
    if ranks.size == 1:
        return accumulator
    everyones = MetricAccumulator(accumulator.nodes.values(), torch.device("cpu"))
    for state in ranks.gather(accumulator.state()):
        everyones.absorb(state)
    return everyones


def score_names(nodes: Iterable[Node], stores: Iterable[EncodedSplit]) -> list[str]:
    """Every key that scoring these splits can give."""
    names, stores = [], list(stores)
    for node in nodes:
        groups: set[str] = set()
        for store in stores if node.common.by else ():
            for batch in store.in_order(2**20):
                if any(batch.counts[dataset] for dataset in node.cover.datasets):
                    groups.update(_groups(node, store, batch)[0])
        if len(groups) > MAX_GROUPS:
            raise Mistake(node.problem(f"gives {len(groups):,} groups, and at most {MAX_GROUPS:,} are allowed.", "by"))
        names += [node.name, *(f"{node.name}/{group}" for group in sorted(groups))]
    return names


def _groups(node: Node, store: EncodedSplit, batch: Batch) -> tuple[list[str], np.ndarray]:
    """The groups in a batch of one data set, and each row's index among them."""
    dataset, rows = next(store.rows_in(batch))
    by = str(node.common.by)
    if by == "dataset" or by not in rows.source.table.column_names:
        return [dataset if by == "dataset" else "missing"], np.zeros(rows.size, np.int64)
    if (column := Column(by, [rows])).shape:
        raise Mistake(node.problem(f"needs one value for each row, and '{by}' holds several.", "by"))
    coded = tidy_cells(column.text()).fill_null("missing").dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy().astype(np.int64)


@torch.no_grad()
def _break_down(node: Node, store: EncodedSplit, batch: Batch, routes: Routes, accumulator: MetricAccumulator) -> None:
    names, codes = _groups(node, store, batch)
    groups = torch.from_numpy(codes).to(routes.device)[routes.chosen(node.cover)]
    values = routes.shared_rows(node.sources, node.cover)
    assert values and node.call
    for group in groups.unique().tolist():
        rows = (groups == group).nonzero()[:, 0]
        accumulator.add(f"{node.name}/{names[group]}", node.call(*(rows_at(value, rows) for value in values)))
