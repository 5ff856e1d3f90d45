"""Computes a model's streams on a split or on new rows, for the commands, for Python, for golden files and reports."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from streamrun.config.layers import COMMAND_LINE, Overrides
from streamrun.config.tree import Origin, from_python
from streamrun.data.dataset import Dataset, Rows
from streamrun.data.dataset_config import declare_split
from streamrun.data.in_memory import InMemorySource
from streamrun.data.source import Source
from streamrun.engine.device import torch_settings
from streamrun.engine.evaluate import evaluate
from streamrun.engine.metrics import Metrics
from streamrun.engine.to_arrow import StreamTable
from streamrun.errors import Mistake, shown, suggest
from streamrun.files.downloads import is_url
from streamrun.graph.declaration import LOSS, METRIC
from streamrun.graph.encoding import SplitRows
from streamrun.graph.node import Node
from streamrun.graph.wiring import column_of
from streamrun.jobs.build import Config, Setup, prepare_model
from streamrun.jobs.exports import streams_for, table_for, unlabelled
from streamrun.jobs.listener import Listener
from streamrun.jobs.splits import data_notes
from streamrun.jobs.trained_run import TrainedRun
from streamrun.loader.encoded_split import EncodedSplit


class Predictor:
    """It has a model and data, and no optimizer. A run's data is read only when a split is asked for."""

    def __init__(self, setup: Setup, listener: Listener, run: TrainedRun | None = None) -> None:
        self.setup, self.listener, self.run = setup, listener, run
        self.graph, self.training = setup.graph, setup.training

    @classmethod
    def open(
        cls,
        source: Config,
        overrides: Overrides,
        listener: Listener,
        streams: Sequence[str] = (),
        prune: bool = False,
        checkpoint: str | None = None,
    ) -> Self:
        """`source` is a run directory or a config. A config serves for streams that need no trained weights.

        `streams` are those that will be asked for. With `prune`, only what they need is built or, for a run
        without `streams`, only what the exporters need.
        """
        if isinstance(source, Path) and source.is_dir():
            run = TrainedRun(source, checkpoint)
            return cls(run.build(overrides, streams, prune), listener, run)
        return cls(prepare_model(source, overrides, streams=streams, prune=prune and bool(streams)), listener)

    def warn_if_unfinished(self) -> None:
        if self.run and (status := self.run.directory.status()) != "finished":
            which = f"'{self.run.checkpoint_name}', from step {self.run.step:,}"
            self.listener.say(f"{self.run.directory} is not finished ({status}). These weights are {which}.")

    def resolve(self, name: str) -> str:
        """The stream that a name as users write it stands for."""
        stream = self.graph.wiring.resolve(name)
        if not column_of(stream) and stream not in self.graph.specs:
            raise Mistake(f"'{name}' is not a stream of rows.{suggest(name, self.graph.specs)}")
        return stream

    def split_rows(self, split: str) -> SplitRows:
        rows = self.setup.rows(split)
        if self.run:
            self.run.check_rows(self.setup, split, self.listener)
        return rows

    def file_rows(self, entries: Sequence[str], dataset_name: str | None) -> SplitRows:
        """New rows, from files given as FILE or COLUMN=FILE. They are read with the options of the data set."""
        like = self._dataset_named(dataset_name)
        by_column: dict[str, list[str]] = {}
        for entry in entries:
            column, file = column_and_file(entry)
            by_column.setdefault(column, []).append(file)
        if "" in by_column and len(by_column) > 1:
            raise Mistake("give --data as FILE or as COLUMN=FILE, not as both.")
        tree = from_python({"files": by_column.get("") or by_column}, Origin(COMMAND_LINE, Path.cwd()))
        reading = declare_split(like.config, "data", tree, self.setup.readers, new=True).reading
        assert reading
        if reading.wants_trained_separator:
            reading.use_trained_separator(self._trained_separator(like))
        source = Source(reading, like.wanted, like.numeric, read_once=True)
        if not len(source.table):
            raise Mistake(f"{entries[0]} holds no rows.")
        return {like.name: Rows(source, np.arange(len(source.table)))}

    def given_rows(self, data: Any, dataset_name: str | None) -> SplitRows:
        """New rows that Python hands over, such as a DataFrame."""
        like = self._dataset_named(dataset_name)
        columns = self.graph.wiring.columns[like.name] or {}
        source = InMemorySource(data, like, {name for name, spec in columns.items() if spec.element == "text"})
        return {like.name: Rows(source, np.arange(len(source.table)))}

    @contextmanager
    def encoded(self, rows: SplitRows, streams: Sequence[str], label: str | None = None) -> Iterator[EncodedSplit]:
        """The rows, encoded for these streams. Within the block, torch has the run's settings.

        With a `label`, what is odd about the data is said under that name.
        """
        with torch_settings(self.training, self.graph.device):
            data = EncodedSplit(self.graph, rows, streams)
            if label:
                for note in data_notes({label: data}):
                    self.listener.say(note)
            yield data

    def score(self, split: str) -> Metrics:
        scorers = self.graph.having(LOSS, METRIC)
        with self.encoded(self.split_rows(split), [node.name for node in scorers], split) as data:
            return evaluate(self.setup.model, data, scorers, self.training)

    @contextmanager
    def table(self, rows: SplitRows, streams: Sequence[str], label: str) -> Iterator[StreamTable]:
        for stream in filter(column_of, streams):
            if unlabelled(self.graph, stream, rows):
                file, _ = next(iter(rows.values())).source.locate(0)
                raise Mistake(f"there is no column '{column_of(stream)}' in {shown(file)}.")
        computed = [stream for stream in streams if not column_of(stream)]
        self.require_weights_for(computed)
        with self.encoded(rows, computed, label) as data:
            yield StreamTable(self.setup.model, data, streams, self.training)

    @contextmanager
    def exporter_table(self, rows: SplitRows, exporter: Node, label: str) -> Iterator[StreamTable]:
        streams = streams_for(self.graph, exporter, rows)
        self.require_weights_for(streams)
        with self.encoded(rows, streams, label) as data:
            yield table_for(self.setup, exporter, data, self.listener.say)

    def require_weights_for(self, streams: Sequence[str]) -> None:
        if self.run:
            return
        for node in self.graph.needed(streams):
            if any(weight.requires_grad for weight in node.weights) and not node.common.load:
                raise Mistake(f"these streams need the trained weights of '{node.name}'. Give a run directory.")

    def _dataset_named(self, name: str | None) -> Dataset:
        """The data set that new rows are like."""
        datasets = self.setup.datasets
        if name is None and len(datasets) > 1:
            raise Mistake(f"say which data set the rows are like, with --dataset: {', '.join(datasets)}.")
        name = name or next(iter(datasets))
        if name not in datasets:
            raise Mistake(f"no data set is named '{name}'.{suggest(name, datasets)}")
        return datasets[name]

    def _trained_separator(self, dataset: Dataset) -> str | None:
        if self.run:
            separator: str | None = self.run.record["data"].get(dataset.name, {}).get("separator")
            return separator
        return dataset.rows("train").source.separator


def column_and_file(entry: str) -> tuple[str, str]:
    """An entry of `--data`. The column is empty where it names none."""
    if "=" not in entry or is_url(entry) or Path(entry).exists():
        return "", entry
    column, _, file = entry.partition("=")
    return column, file
