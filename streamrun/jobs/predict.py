"""The `export-streams` job: a run's exporters or any streams, on a split or on new rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from streamrun.config.layers import COMMAND_LINE, Overrides
from streamrun.config.tree import Origin, from_python
from streamrun.data.dataset import Dataset, Rows
from streamrun.data.dataset_config import declare_split
from streamrun.data.source import Source
from streamrun.engine.device import torch_settings
from streamrun.engine.to_arrow import StreamTable
from streamrun.errors import Mistake, shown, suggest
from streamrun.files.downloads import is_url
from streamrun.files.paths import base_name
from streamrun.graph.declaration import EXPORTER
from streamrun.graph.encoding import SplitRows
from streamrun.graph.node import Node
from streamrun.graph.wiring import COLUMN, column_of
from streamrun.jobs.assemble import data_notes
from streamrun.jobs.build import Setup, prepare
from streamrun.jobs.exports import exporters_by_split, run_exporter, streams_for, table_for, unlabelled
from streamrun.jobs.listener import Listener
from streamrun.jobs.trained_run import TrainedRun
from streamrun.loader.encoded_split import EncodedSplit


class Streaming:
    """`source` is a run directory or a config. A config serves for streams that need no trained weights."""

    def __init__(
        self,
        source: Path,
        overrides: Overrides,
        streams: Sequence[str],
        listener: Listener,
        checkpoint: str | None = None,
    ) -> None:
        self.listener = listener
        self.run = TrainedRun(source, overrides, streams, checkpoint) if source.is_dir() else None
        if self.run:
            self.run.warn_if_unfinished(listener)
        self.setup = self.run.setup if self.run else prepare(source, overrides, streams=streams, prune=bool(streams))
        self.graph, self.training = self.setup.graph, self.setup.experiment.training
        self.streams = [self._resolve(name) for name in streams]
        if not streams and not self.setup.experiment.pipeline:
            self.streams = [stream for stream in self.graph.covers if column_of(stream)]
        if not self.streams and not self.graph.having(EXPORTER):
            raise Mistake("there is no exporter in the pipeline. Name what to write, as in --streams a,b.")

    def inputs(self, split: str | None, data: Sequence[str] = (), dataset: str | None = None) -> dict[str, SplitRows]:
        """The rows to export, by the label that their files get."""
        if data:
            file = _column_and_file(data[0])[1]
            label = "stdin" if file == "-" else base_name(file).partition(".")[0]
            return {f"data-{label}": self.new_rows(data, dataset)}
        splits = [split] if split else self.setup.splits[-1:] if self.streams else list(exporters_by_split(self.setup))
        return {name: self.run.rows(name, self.listener) if self.run else self.setup.rows(name) for name in splits}

    def exporters(self, label: str, chosen: bool) -> list[Node]:
        """Those that the config runs on a split or, where the user chose the rows, all."""
        return self.graph.having(EXPORTER) if chosen else exporters_by_split(self.setup)[label]

    def dataset_named(self, name: str | None) -> Dataset:
        """The data set that new rows are like."""
        datasets = self.setup.datasets
        if name is None and len(datasets) > 1:
            raise Mistake(f"say which data set the rows are like, with --dataset: {', '.join(datasets)}.")
        if (name := name or next(iter(datasets))) not in datasets:
            raise Mistake(f"no data set is named '{name}'.{suggest(name, datasets)}")
        return datasets[name]

    def new_rows(self, data: Sequence[str], dataset_name: str | None) -> SplitRows:
        """Files given as FILE or COLUMN=FILE, read with the options of the data set."""
        like = self.dataset_named(dataset_name)
        by_column: dict[str, list[str]] = {}
        for entry in data:
            column, file = _column_and_file(entry)
            by_column.setdefault(column, []).append(file)
        if "" in by_column and len(by_column) > 1:
            raise Mistake("give --data as FILE or as COLUMN=FILE, not as both.")
        tree = from_python({"files": by_column.get("") or by_column}, Origin(COMMAND_LINE, Path.cwd()))
        reading = declare_split(like.config, "data", tree, self.setup.readers, new=True).reading
        assert reading
        if hasattr(reading.reader, "trained_separator"):
            recorded = self.run.record["data"].get(like.name, {}) if self.run else None
            separator = like.rows("train").source.separator if recorded is None else recorded.get("separator")
            reading.reader.trained_separator = reading.options["trained_separator"] = separator
        source = Source(reading, like.wanted, like.numeric, read_once=True)
        if not len(source.table):
            raise Mistake(f"{data[0]} holds no rows.")
        return {like.name: Rows(source, np.arange(len(source.table)))}

    @contextmanager
    def table(self, rows: SplitRows, label: str, exporter: Node | None = None) -> Iterator[StreamTable]:
        """The streams that were asked for, or an exporter's."""
        if exporter:
            with self._store(rows, label, streams_for(self.graph, exporter, rows)) as store:
                yield table_for(exporter, store, self.training, self.listener.say)
            return
        for stream in self.streams:
            if column_of(stream) and unlabelled(self.graph, stream, rows):
                file, _ = next(iter(rows.values())).source.locate(0)
                raise Mistake(f"there is no column '{column_of(stream)}' in {shown(file)}.")
        with self._store(rows, label, [stream for stream in self.streams if not column_of(stream)]) as store:
            yield StreamTable(store, self.streams, self.training)

    def export(self, exporters: Sequence[Node], rows: SplitRows, label: str, folder: Path) -> Iterator[Path]:
        with self._store(rows, label, [s for node in exporters for s in streams_for(self.graph, node, rows)]) as store:
            for node in exporters:
                named = getattr(node.instance, "file", None)
                if named and named(node.name, label) == named(node.name, "") and label not in self._own_splits(node):
                    raise Mistake(f"'{node.name}' would overwrite its own export with other rows. Give --output.")
                if file := run_exporter(node, store, label, folder, self.training, self.listener.say):
                    yield file

    def _own_splits(self, exporter: Node) -> list[str]:
        return [split for split, nodes in exporters_by_split(self.setup).items() if exporter in nodes]

    @contextmanager
    def _store(self, rows: SplitRows, label: str, streams: list[str]) -> Iterator[EncodedSplit]:
        for node in () if self.run else self.graph.needed(streams):
            if any(weight.requires_grad for weight in node.weights) and not node.common.load:
                raise Mistake(f"these streams need the trained weights of '{node.name}'. Give a run directory.")
        with torch_settings(self.training, self.graph.device):
            store = EncodedSplit(self.graph, rows, streams)
            for note in data_notes({label: store}):
                self.listener.say(note)
            yield store

    def _resolve(self, name: str) -> str:
        stream = self.graph.wiring.resolve(name)
        if not stream.startswith(COLUMN) and stream not in self.graph.specs:
            raise Mistake(f"'{name}' is not a stream of rows.{suggest(name, self.graph.specs)}")
        return stream


def _column_and_file(entry: str) -> tuple[str, str]:
    column, _, file = entry.partition("=")
    return ("", entry) if "=" not in entry or is_url(entry) or Path(entry).exists() else (column, file)


def is_data_file(path: Path, setup: Setup, inputs: dict[str, SplitRows]) -> bool:
    """An export must never replace one, nor join the files that a pattern stands for."""
    sources = [part.source for rows in inputs.values() for part in rows.values()]
    readings = (split.reading for dataset in setup.datasets.values() for split in dataset.config.splits.values())
    named = (Path(name) for reading in readings if reading for names in reading.files.values() for name in names)
    read = (file for source in sources for files in source.files.values() for file in files)
    return any(
        path.resolve() == file.resolve() or path.resolve().match(str(file.resolve())) for file in (*named, *read)
    )
