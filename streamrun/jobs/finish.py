"""What follows training: the best weights score the test split and run the exporters."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamrun.engine.metrics import Metrics
from streamrun.errors import shown
from streamrun.graph.declaration import LOSS, METRIC
from streamrun.jobs.build import Setup
from streamrun.jobs.exports import exporters_by_split, run_exporter, unlabelled
from streamrun.jobs.listener import describe
from streamrun.jobs.logger import Recorder
from streamrun.jobs.scoring import score_split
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


def conclude(setup: Setup, recorder: Recorder) -> Outcome:
    directory, stores, loop, graph = recorder.directory, recorder.assembly.stores, recorder.assembly.loop, setup.graph
    weights, best = checkpoints.read(directory.checkpoint("best"))
    graph.load_weights(weights)
    outcome = Outcome(directory, str(loop.reason()), {key: best[key] for key in ("epoch", "step", "objective")})
    chosen = f"by {loop.judge.best}" if loop.standing.history else "the last, since nothing was validated"
    lines = outcome.summary = [f"Best weights: epoch {best['epoch']}, step {best['step']:,} ({chosen})."]
    if learned := {name: s.detach().neg().exp().item() for name, s in loop.step.objective.log_variances.items()}:
        lines.append(f"Learned loss weights, at the last step: {describe(Metrics(values=dict(learned)))}")
    if best["scores"]:
        outcome.scores["validation" if loop.validation else "train"] = best["scores"]
        if loop.validation:
            lines.append(f"validation: {describe(Metrics(values=best['scores']))}")
    if test := stores.get("test"):
        scorers = [node for node in graph.having(LOSS, METRIC) if not unlabelled(graph, node.name, test.rows)]
        if scorers:
            scores = score_split(test, scorers, "test", loop.training, directory.exports, outcome.files)
            recorder.passed("test", best["epoch"], best["step"], scores)
            outcome.scores["test"] = scores.values
        lines.append(f"test: {describe(scores) if scorers else 'not scored, since it has no labels'}")
    elif loop.validation and (tabled := [node for node in graph.having(METRIC) if hasattr(node.instance, "tables")]):
        score_split(loop.validation, tabled, "validation", loop.training, directory.exports, outcome.files)
    for split, exporters in exporters_by_split(setup).items():
        for node in exporters:
            file = run_exporter(node, stores[split], split, directory.exports, loop.training, recorder.say)
            outcome.files += [file] if file else []
    lines += [*(f"Exported: {shown(file)}" for file in outcome.files), f"Run directory: {directory}"]
    return outcome
