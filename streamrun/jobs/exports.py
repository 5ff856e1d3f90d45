"""Which exporter runs on which split, with which streams."""

from collections.abc import Callable
from pathlib import Path

from streamrun.engine.to_arrow import StreamTable
from streamrun.errors import Problems
from streamrun.graph.calling import blamed_on
from streamrun.graph.declaration import ENCODER, EXPORTER, MODEL
from streamrun.graph.encoding import SplitRows, columns_read, covered
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.values import Streams
from streamrun.graph.wiring import column_of
from streamrun.jobs.build import Setup
from streamrun.loader.encoded_split import EncodedSplit


def exporters_by_split(setup: Setup) -> dict[str, list[Node]]:
    by_split: dict[str, list[Node]] = {}
    writers: dict[str, str] = {}  # by file
    problems = Problems()
    for node in setup.graph.having(EXPORTER):
        own = [setup.datasets[setup.graph.datasets[index]].config.splits for index in node.cover.datasets]
        present = [split for split in setup.splits if any(split in splits for splits in own)]
        for split in dict.fromkeys(node.hooks.splits or present[-1:]):
            if split not in present:
                problems.add(*node.problem(f"there is no {split} split. Its data has: {', '.join(present)}.", "splits"))
            by_split.setdefault(split, []).append(node)
            if node.hooks.file:
                file = node.hooks.file(node.name, split)
                if file in writers:
                    message = f"would overwrite {file}, which {writers[file]} writes. Use {{name}} and {{split}} in it."
                    problems.add(*node.problem(message, "filename"))
                writers[file] = f"'{node.name}' on {split}"
    problems.raise_any()
    return by_split


def unlabelled(graph: Graph, stream: str, rows: SplitRows) -> str | None:
    """The column that these rows lack for a stream, if it is one that no model reads."""
    if column := column_of(stream):
        is_present = any(column in part.source.table.column_names for part in rows.values())
        return None if is_present else column
    missing = {}  # a column by the encoder that reads it
    for node in graph.needed([stream]):
        if node.role != ENCODER:
            continue
        for part in covered(graph, node, rows):
            for name in columns_read(node):
                if name not in part.source.table.column_names:
                    missing[node.name] = name
    features = {source for node in graph.needed(_exported(graph)) if node.role == MODEL for source in node.sources}
    if not missing or missing.keys() & features:
        return None
    return next(iter(missing.values()))


def _exported(graph: Graph) -> list[str]:
    return [stream for node in graph.having(EXPORTER) for stream in node.sources]


def streams_for(graph: Graph, exporter: Node, rows: SplitRows) -> list[str]:
    """What must be computed for an exporter. Rows without labels still get their predictions."""
    computed = (stream for stream in exporter.sources if not column_of(stream) and not unlabelled(graph, stream, rows))
    return [*computed, *exporter.cover.masks]


def table_for(setup: Setup, exporter: Node, data: EncodedSplit, say: Callable[[str], None]) -> StreamTable:
    streams = []
    for stream in exporter.sources:
        if column := unlabelled(data.graph, stream, data.rows):
            say(f"'{exporter.name}' leaves out '{column_of(stream) or stream}': these rows have no column '{column}'.")
        else:
            streams.append(stream)
    return StreamTable(setup.model, data, streams or exporter.sources, setup.training, exporter.cover)


def run_exporter(
    setup: Setup, exporter: Node, data: EncodedSplit, split: str, folder: Path, say: Callable[[str], None]
) -> Path | None:
    table = table_for(setup, exporter, data, say)
    with blamed_on(exporter):
        written: Path | None = exporter.instance.write(
            Streams(exporter.name, split, folder, table.specs, table.batches, say)
        )
    return written
