"""The `export-streams` job: a run's exporters or any streams, on a split or on new rows."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from streamrun.engine.to_arrow import StreamTable
from streamrun.errors import Mistake
from streamrun.files.paths import base_name
from streamrun.formats import writers
from streamrun.graph.declaration import EXPORTER
from streamrun.graph.encoding import SplitRows
from streamrun.graph.node import Node
from streamrun.graph.wiring import column_of
from streamrun.jobs.exports import exporters_by_split, run_exporter, streams_for
from streamrun.jobs.predict import Predictor, column_and_file
from streamrun.rundir.directory import RunDirectory

STANDARD_OUTPUT = "-"


@dataclass
class ExportRequest:
    """The command's options."""

    streams: Sequence[str] = ()
    split: str | None = None
    data: Sequence[str] = ()
    dataset: str | None = None
    output: str | None = None
    exact: bool = False


def export_streams(predictor: Predictor, request: ExportRequest) -> Iterator[Path]:
    """Yields each file once it is written."""
    streams = streams_to_write(predictor, request.streams)
    inputs = _rows_by_label(predictor, request, has_streams=bool(streams))
    if streams:
        ((label, rows),) = inputs.items()
        path = _output_path(predictor, request, label, inputs)
        with predictor.table(rows, streams, label) as table:
            yield from _write(predictor, table, path, writers.Dialect(guard_formulas=not request.exact))
        return

    everyone = predictor.graph.having(EXPORTER)
    if request.exact:
        for node in everyone:
            if node.hooks.writes_table:
                node.instance.dialect = node.instance.dialect._replace(guard_formulas=False)
    # Where the user chose the rows, all exporters run on them. Otherwise each runs on its own splits.
    exporters = (
        dict.fromkeys(inputs, everyone) if request.split or request.data else exporters_by_split(predictor.setup)
    )
    if predictor.run and not request.output:
        for label, rows in inputs.items():
            yield from _run_exporters(predictor, exporters[label], rows, label, predictor.run.directory.exports)
        return

    tables = [(label, node) for label, nodes in exporters.items() for node in nodes if node.hooks.writes_table]
    if len(tables) != 1:
        raise Mistake(
            f"the exporters write {len(tables)} files, and this writes one. Choose with --streams and --split."
        )
    ((label, exporter),) = tables
    path = _output_path(predictor, request, label, inputs)
    with predictor.exporter_table(inputs[label], exporter, label) as table:
        yield from _write(predictor, table, path, exporter.instance.dialect)


def streams_to_write(predictor: Predictor, names: Sequence[str]) -> list[str]:
    """Those named or, without a pipeline, all columns. Empty where the exporters decide."""
    if names:
        return [predictor.resolve(name) for name in names]
    streams = [] if predictor.setup.experiment.pipeline else list(filter(column_of, predictor.graph.covers))
    if not streams and not predictor.graph.having(EXPORTER):
        raise Mistake("there is no exporter in the pipeline. Name what to write, as in --streams a,b.")
    return streams


def _rows_by_label(predictor: Predictor, request: ExportRequest, has_streams: bool) -> dict[str, SplitRows]:
    """The rows to export, by the label that their files get."""
    if request.data:
        _, file = column_and_file(request.data[0])
        name = "stdin" if file == "-" else base_name(file).partition(".")[0]
        return {f"data-{name}": predictor.file_rows(request.data, request.dataset)}
    if request.split:
        splits = [request.split]
    else:
        splits = predictor.setup.splits[-1:] if has_streams else list(exporters_by_split(predictor.setup))
    return {split: predictor.split_rows(split) for split in splits}


def _run_exporters(
    predictor: Predictor, exporters: Sequence[Node], rows: SplitRows, label: str, folder: Path
) -> Iterator[Path]:
    streams = [stream for node in exporters for stream in streams_for(predictor.graph, node, rows)]
    with predictor.encoded(rows, streams, label) as data:
        for node in exporters:
            has_one_file = node.hooks.file and node.hooks.file(node.name, label) == node.hooks.file(node.name, "")
            if has_one_file and node not in exporters_by_split(predictor.setup).get(label, ()):
                raise Mistake(f"'{node.name}' would overwrite its own export with other rows. Give --output.")
            if file := run_exporter(predictor.setup, node, data, label, folder, predictor.listener.say):
                yield file


def _output_path(predictor: Predictor, request: ExportRequest, label: str, inputs: dict[str, SplitRows]) -> Path | None:
    """None for standard output."""
    if request.output and request.output != STANDARD_OUTPUT:
        path = Path(request.output)
    elif predictor.run and not request.output:
        path = predictor.run.directory.exports / f"streams.{label}.csv"
    else:
        return None
    if _is_data_file(path, predictor, inputs):
        raise Mistake(f"{path} is a data file of this experiment. Choose another --output.")
    if path.name in ("metrics.csv", "steps.csv") and RunDirectory(path.parent).record.is_file():
        raise Mistake(f"{path} is a run's log. Choose another --output.")
    return path


def _is_data_file(path: Path, predictor: Predictor, inputs: dict[str, SplitRows]) -> bool:
    """An export must never replace one, nor join the files that a pattern stands for."""
    files: list[Path] = []
    for dataset in predictor.setup.datasets.values():
        for split in dataset.config.splits.values():
            if split.reading:
                files += [Path(name) for names in split.reading.files.values() for name in names]
    for rows in inputs.values():
        for part in rows.values():
            files += [file for read in part.source.files.values() for file in read]
    return any(path.resolve() == file.resolve() or path.resolve().match(str(file.resolve())) for file in files)


def _write(predictor: Predictor, table: StreamTable, path: Path | None, dialect: writers.Dialect) -> Iterator[Path]:
    if path is None:
        writers.write_stream(sys.stdout.buffer, "csv", table.batches(), dialect, predictor.listener.say)
        sys.stdout.buffer.flush()
    else:
        writers.write_file(path, table.batches(), dialect, predictor.listener.say)
        yield path
