"""streamrun from Python: the jobs that the commands run, with values in place of printed text."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from streamrun.config.layers import Overrides
from streamrun.errors import Mistake
from streamrun.graph.declaration import EXPORTER
from streamrun.graph.model import Model
from streamrun.jobs import train as train_job
from streamrun.jobs.export_streams import streams_to_write
from streamrun.jobs.listener import Listener
from streamrun.jobs.predict import Predictor
from streamrun.rundir.directory import RunDirectory
from streamrun.rundir.summary import Summary, read_log
from streamrun.tools.sweep.ledger import latest_runs

Pathlike = str | os.PathLike[str]


class _Logged(Listener):
    def __init__(self, level: int) -> None:
        self.level = level

    def say(self, message: str) -> None:
        logging.getLogger("streamrun").log(self.level, "%s", message)


class Run:
    """A run directory. Its weights are loaded when the model or streams are first asked for, and kept."""

    def __init__(self, path: Pathlike, overrides: Overrides = ()) -> None:
        self._directory, self._overrides = RunDirectory.open(Path(path)), _listed(overrides)
        self._model: Model | None = None
        self._predictor: Predictor | None = None  # the last one used
        self._predictor_names: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Run {self._directory}>"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def path(self) -> Path:
        return self._directory.path

    @property
    def status(self) -> str:
        """finished, running, interrupted, failed or killed."""
        return self._directory.status()

    @property
    def config(self) -> dict[str, Any]:
        """With every default written out."""
        return Summary.read(self.path).config

    @property
    def metrics(self) -> dict[str, dict[str, float | None]]:
        """The best weights' losses and metrics by split, as in `run.metrics["test"]["accuracy"]`."""
        return Summary.read(self.path).scores

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of `metrics.csv`."""
        return read_log(self._directory.metrics)

    @property
    def model(self) -> Model:
        """The `nn.Module` with the best weights, in evaluation mode. From now on, `streams` runs this very module."""
        if self._model is None:
            self._model = self._open(streams=(), prune=False).setup.model
        return self._model

    def streams(
        self, data: Any = None, names: str | Sequence[str] = (), *, split: str | None = None, dataset: str | None = None
    ) -> pa.Table:
        """The streams `names`, or the exporter's, with the best weights. The column `row` comes first.

        `data` is a file, a dict of columns, a list of rows as dicts, an Arrow table or a DataFrame. Labels may be
        left out. Without `data`, the rows are those of `split`: by default the last that the run has.
        """
        if data is not None and split:
            raise Mistake("give data or a split, not both.")
        if data is None and dataset:
            raise Mistake("'dataset' says what the given data is like, and there is none.")
        names = tuple(dict.fromkeys([names] if isinstance(names, str) else names))
        predictor = self._predictor_for(names)
        streams = streams_to_write(predictor, names)

        label = "data"
        if data is None:
            label = split or predictor.setup.splits[-1]
            rows = predictor.split_rows(label)
        elif isinstance(data, str | os.PathLike):
            rows = predictor.file_rows([os.fspath(data)], dataset)
        else:
            rows = predictor.given_rows(data, dataset)

        if streams:
            computing = predictor.table(rows, streams, label)
        else:
            exporters = [node for node in predictor.graph.having(EXPORTER) if node.hooks.writes_table]
            if len(exporters) != 1:
                raise Mistake(f"the run has {len(exporters)} exporters of tables. Name the streams that you want.")
            computing = predictor.exporter_table(rows, exporters[0], label)
        with computing as table:
            return pa.Table.from_batches(list(table.batches()))

    def _predictor_for(self, names: tuple[str, ...]) -> Predictor:
        if self._predictor is None or names != self._predictor_names:
            self._predictor, self._predictor_names = self._open(names, prune=True), names
        if self._model is not None:
            self._predictor.setup.model = self._model
        return self._predictor

    def _open(self, streams: Sequence[str], prune: bool) -> Predictor:
        predictor = Predictor.open(self.path, self._overrides, _Logged(logging.WARNING), streams, prune)
        predictor.warn_if_unfinished()
        return predictor


def train(
    config: Pathlike | Mapping[str, Any],
    overrides: Overrides = (),
    *,
    run_dir: Pathlike | None = None,
    listener: Listener | None = None,
) -> Run:
    """Does what `streamrun train` does. Progress goes to the logger `streamrun`, or to `listener`.

    `overrides` are a dict such as `{"training.epochs": 3}`, or words such as `["training.epochs=3"]`.
    A `run_dir` that holds this experiment, unfinished, is continued.
    """
    source = config if isinstance(config, Mapping) else Path(config)
    folder = None if run_dir is None else Path(run_dir)
    return Run(train_job.train(source, _listed(overrides), folder, listener or _Logged(logging.INFO)).directory.path)


def load(run: Pathlike | None = None, overrides: Overrides = ()) -> Run:
    """Opens a run directory: by default the latest run, or the latest sweep's best. `overrides` apply to `streams`."""
    return Run(latest_runs()[0] if run is None else run, overrides)


def _listed(overrides: Overrides) -> Overrides:
    return [overrides] if isinstance(overrides, str) else overrides or ()
