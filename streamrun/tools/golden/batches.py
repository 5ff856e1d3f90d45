"""The batches that a golden file holds, computed so that only the config, the data and the code decide them."""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from streamrun.config.experiment import read_experiment
from streamrun.config.layers import Overrides
from streamrun.data.dataset import Rows
from streamrun.engine.diagnosis import explain
from streamrun.engine.evaluate import forward
from streamrun.errors import Mistake, Problems, suggest
from streamrun.formats.arrow import whole
from streamrun.graph import random_state
from streamrun.graph.model import ComponentError
from streamrun.graph.routing import Routes
from streamrun.graph.values import Gathered
from streamrun.graph.wiring import column_of
from streamrun.jobs.build import Config
from streamrun.jobs.listener import Listener
from streamrun.jobs.predict import Predictor
from streamrun.jobs.sampling import make_batch_sampler
from streamrun.jobs.splits import step_scorers
from streamrun.loader.batch_sampler import Batch
from streamrun.loader.encoded_split import EncodedSplit
from streamrun.tools.golden.parts import Parts, of_column, of_value
from streamrun.tools.golden.settings import Settings

SEED = 0  # where the config has none


class Found(NamedTuple):
    parts: Parts
    place: Callable[[int], str]  # where one of its rows lies in the data files


class Batches:
    """On `train`, the batch sampler's first epoch, in training mode. On other splits, the rows in order."""

    def __init__(self, source: Config, overrides: Overrides, settings: Settings, listener: Listener) -> None:
        self.settings = settings
        self.predictor = _open(source, overrides, settings.streams, listener)
        self.setup, self.rows = self.predictor.setup, self.predictor.split_rows(settings.split)
        self.graph, self.training = self.setup.graph, self.setup.training
        # Neither is left to the machine, since both change how floats are rounded.
        self.training.threads = 1
        if self.training.device == "auto":
            self.setup.to(torch.device("cpu"))
        self.streams = self._streams()
        self._batch_number = 0
        for node in self.graph.nodes.values():
            node.adapters.append(partial(self._with_own_seed, node.name))

    def computed(self) -> Generator[dict[str, Found], None, None]:
        """A stream with no rows in a batch is absent from it."""
        outputs = [stream for stream in self.streams.values() if not column_of(stream)]
        with random_state.preserved(self.graph.device):
            self._seed("encoders")
            with self.predictor.encoded(self.rows, outputs) as data:
                self.setup.model.train(self.settings.split == "train" and not self.settings.evaluation)
                for number, batch in enumerate(itertools.islice(self._batches(data), self.settings.batches)):
                    self._batch_number = number
                    routes = self._run(data, outputs, batch)
                    found = {name: self._found(stream, data, batch, routes) for name, stream in self.streams.items()}
                    yield {name: value for name, value in found.items() if value}

    def _streams(self) -> dict[str, str]:
        """The streams to record, by the name that each has in the file."""
        graph = self.graph
        columns = {name for rows in self.rows.values() for name in rows.source.table.column_names}
        available = [stream for stream in graph.covers if column_of(stream) in columns]
        for stream, node in graph.producers.items():
            if not column_of(stream) and node.declaration.returns is not Gathered:
                available.append(stream)
        names = {}
        for stream in available:
            column = column_of(stream)
            names[stream] = column if column and column not in graph.wiring.nodes else stream
        for name in self.settings.streams:
            if graph.wiring.resolve(name) not in names:
                raise Mistake(
                    f"'{name}' has no value for a batch of {self.settings.split}.{suggest(name, names.values())}"
                )
        requested = [graph.wiring.resolve(name) for name in self.settings.streams]
        return {names[stream]: stream for stream in requested or available}

    def _batches(self, data: EncodedSplit) -> Iterator[Batch]:
        if self.settings.split != "train":
            return data.in_order(self.training.rows_per_batch)
        scorers = [node.name for node in step_scorers(self.graph)]
        if self.training.similar_lengths and scorers:
            # The lengths are those of the sequences that training has, whichever are recorded.
            data = EncodedSplit(self.graph, self.rows, scorers)
        epoch = make_batch_sampler(self.setup, data).epoch(0)
        return (epoch[index] for index in range(len(epoch)))

    def _run(self, data: EncodedSplit, outputs: list[str], batch: Batch) -> Routes:
        self._seed("encoders")
        try:
            return forward(self.setup.model, data, batch, outputs, self.training)
        except ComponentError as error:
            raise explain(error, f"In batch {self._batch_number}", data, [batch]) from error

    def _found(self, stream: str, data: EncodedSplit, batch: Batch, routes: Routes) -> Found | None:
        pieces = [rows for _, rows in data.rows_in(batch)]
        column = column_of(stream)
        if column:
            pieces = [rows for rows in pieces if column in rows.source.table.column_names]
            if not pieces:
                return None
            return Found(of_column(_cells(pieces, column)), lambda row: _place(pieces, row, column))
        if stream not in routes.streams:
            return None
        node = self.graph.producers[stream]
        parts = of_value(routes.streams[stream], self.graph.specs[stream], node.hooks.fills_padding)
        return Found(parts, lambda row: _place(pieces, int(routes.chosen(node.cover).nonzero()[row]), None))

    def _with_own_seed(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        """Seeds each call, so that a component's random numbers do not depend on which others run."""

        def seeded(*values: Any) -> Any:
            self._seed(name)
            return call(*values)

        return seeded

    def _seed(self, name: str) -> None:
        random_state.seed_all(self.graph.device, self.setup.experiment.seed, "golden", name, self._batch_number)


def _open(source: Config, overrides: Overrides, streams: list[str], listener: Listener) -> Predictor:
    if isinstance(source, Path) and source.is_dir():
        return Predictor.open(source, overrides, listener, streams)
    prune = True
    with suppress(Mistake):  # opening it reports that, with the others
        experiment = read_experiment(source, overrides, Problems())
        if experiment.tree.get("seed") is None:
            overrides = {**overrides, "seed": SEED} if isinstance(overrides, Mapping) else [*overrides, f"seed={SEED}"]
        if experiment.training.similar_lengths or experiment.training.streams_named():
            prune = False  # the batch sampler reads other streams
    return Predictor.open(source, overrides, listener, streams, prune)


def _cells(pieces: list[Rows], column: str) -> pa.Array:
    """A column's cells in the batch's order. Where data sets give it different types, they become text."""
    arrays = [rows.source.table.take(column, rows.numbers) for rows in pieces]
    if len({array.type for array in arrays}) > 1:
        cells = [cell for array in arrays for cell in array.to_pylist()]
        return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())
    return whole(pa.chunked_array(arrays))


def _place(pieces: list[Rows], row: int, column: str | None) -> str:
    starts = np.cumsum([0, *(rows.size for rows in pieces)])
    index = int(np.searchsorted(starts, row, side="right")) - 1
    return pieces[index].source.place(int(pieces[index].numbers[row - starts[index]]), column)
