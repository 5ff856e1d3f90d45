"""What follows training: the best weights score the test split and run the exporters."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from streamrun.engine.evaluate import evaluate
from streamrun.engine.metrics import Metrics
from streamrun.engine.state import learned_log_variances
from streamrun.errors import shown
from streamrun.formats.writers import Dialect, write_file
from streamrun.graph.declaration import LOSS, METRIC
from streamrun.graph.node import Node
from streamrun.jobs.assemble import Assembly
from streamrun.jobs.build import Setup
from streamrun.jobs.exports import exporters_by_split, run_exporter, unlabelled
from streamrun.rundir import checkpoints
from streamrun.rundir.directory import RunDirectory


@dataclass
class Outcome:
    directory: RunDirectory
    reason: str
    best: dict[str, Any]  # epoch, step, and the weighted sum of the losses as `objective`
    scores: dict[str, dict[str, float | None]] = field(default_factory=dict)  # of the best weights, by split
    files: list[Path] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)


def finish(setup: Setup, assembly: Assembly, directory: RunDirectory) -> Outcome:
    trainer = assembly.trainer
    weights, best = checkpoints.read(directory.checkpoint("best"))
    setup.model.load_weights(weights)
    outcome = Outcome(directory, str(trainer.finished), {key: best[key] for key in ("epoch", "step", "objective")})

    chosen = f"by {trainer.monitor}" if trainer.validations.history else "the last, since nothing was validated"
    outcome.summary.append(f"Best weights: epoch {best['epoch']}, step {best['step']:,} ({chosen}).")
    if log_variances := learned_log_variances(trainer):
        learned = Metrics(values={name: value.detach().neg().exp().item() for name, value in log_variances.items()})
        outcome.summary.append(f"Learned loss weights, at the last step: {learned.describe()}")
    if best["scores"] and trainer.validation_data:
        outcome.scores["validation"] = best["scores"]
        outcome.summary.append(f"validation: {Metrics(values=best['scores']).describe()}")
    elif best["scores"]:
        outcome.scores["train"] = best["scores"]

    if "test" in assembly.splits:
        _test(setup, assembly, outcome)
    elif trainer.validation_data:
        with_tables = [node for node in setup.graph.having(METRIC) if node.hooks.tables]
        if with_tables:
            _score_and_write_tables(setup, assembly, "validation", with_tables, outcome)
    for split, exporters in exporters_by_split(setup).items():
        for node in exporters:
            if file := run_exporter(setup, node, assembly.splits[split], split, directory.exports, trainer.say):
                outcome.files.append(file)
    outcome.summary += [f"Exported: {shown(file)}" for file in outcome.files]
    outcome.summary.append(f"Run directory: {directory}")
    return outcome


def _test(setup: Setup, assembly: Assembly, outcome: Outcome) -> None:
    graph, rows = setup.graph, assembly.splits["test"].rows
    scorers = [node for node in graph.having(LOSS, METRIC) if not unlabelled(graph, node.name, rows)]
    if not scorers:
        outcome.summary.append("test: not scored, since it has no labels")
        return
    metrics = _score_and_write_tables(setup, assembly, "test", scorers, outcome)
    assembly.trainer.emit("on_metrics", metrics.of("test", outcome.best["epoch"], outcome.best["step"]))
    outcome.scores["test"] = metrics.values
    outcome.summary.append(f"test: {metrics.describe()}")


def _score_and_write_tables(
    setup: Setup, assembly: Assembly, split: str, scorers: list[Node], outcome: Outcome
) -> Metrics:
    metrics = evaluate(setup.model, assembly.splits[split], scorers, setup.training, with_tables=True)
    for name, table in metrics.tables.items():
        file = outcome.directory.exports / f"{name}.{split}.csv"
        batches = table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]
        write_file(file, batches, Dialect(), lambda message: None)
        outcome.files.append(file)
    return metrics
