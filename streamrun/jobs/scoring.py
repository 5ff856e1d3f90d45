"""Scores a split, and writes the tables that some metrics have."""

from pathlib import Path

import pyarrow as pa

from streamrun.config.training import Training
from streamrun.engine.evaluate import score
from streamrun.engine.metrics import Metrics
from streamrun.formats.writers import Dialect, write_file
from streamrun.graph.node import Node
from streamrun.loader.encoded_split import EncodedSplit


def score_split(
    store: EncodedSplit, nodes: list[Node], split: str, training: Training, folder: Path, files: list[Path]
) -> Metrics:
    """The paths of the tables are added to `files`."""
    scores = score(store, nodes, training, with_tables=True)
    for name, table in scores.tables.items():
        files.append(folder / f"{name}.{split}.csv")
        batches = table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]
        write_file(files[-1], batches, Dialect(), lambda message: None)
    return scores
