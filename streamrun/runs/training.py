"""The `train` job: trains, then scores the test split and runs the exporters with the best weights."""

import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamrun.config.layers import Overrides
from streamrun.config.tree import shown
from streamrun.config.yaml_text import to_yaml
from streamrun.engine.machine import torch_settings
from streamrun.engine.ranks import Ranks
from streamrun.engine.tally import Scores
from streamrun.errors import Failure, Mistake
from streamrun.graph.declaration import LOSS, METRIC
from streamrun.runs import checkpoints
from streamrun.runs.assembly import Assembly, assemble, data_notes
from streamrun.runs.directory import RunDirectory
from streamrun.runs.exports import exporters_by_split, run_exporter, unlabelled
from streamrun.runs.listener import Listener, describe
from streamrun.runs.provenance import now, provenance
from streamrun.runs.recorder import Recorder
from streamrun.runs.scoring import score_split
from streamrun.runs.setup import Config, Setup, prepare


@dataclass
class Outcome:
    directory: RunDirectory
    reason: str
    best: dict[str, int]  # epoch and step
    scores: dict[str, dict[str, float | None]] = field(default_factory=dict)  # of the best weights, by split
    files: list[Path] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)


def train(
    config: Config | Setup, overrides: Overrides = (), run_dir: Path | None = None, listener: Listener | None = None
) -> Outcome:
    setup = config if isinstance(config, Setup) else prepare(config, overrides)
    listener = listener or Listener()
    with torch_settings(setup.experiment.training, setup.graph.device), ExitStack() as stack:
        assembly = assemble(setup, Ranks())
        directory = RunDirectory.create(setup.experiment.name, run_dir)
        stack.enter_context(directory.locked())
        record = {"name": setup.experiment.name, "status": "running", "reason": None, "started": now(), "ended": None}
        record |= provenance(setup)
        _write_experiment(directory, setup)
        directory.write_record(record)
        listener.opened(directory, setup, 0)
        stack.callback(lambda: listener.closed(directory.status()))
        with closing(Recorder(directory, assembly, listener)) as recorder:
            try:
                outcome = _run(setup, assembly, recorder)
            except BaseException as error:
                status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                with suppress(Failure):  # the disk may be why it failed
                    directory.write_record(record | {"status": status, "reason": str(error), "ended": now()})
                    recorder.log.line(f"The run {'was ' * (status == 'interrupted')}{status}. {error}")
                if isinstance(error, Mistake):
                    raise Failure(str(error)) from error
                raise
        results: dict[str, Any] = {"best": outcome.best, "scores": outcome.scores}
        directory.write_record(record | {"status": "finished", "reason": outcome.reason, "ended": now()} | results)
    return outcome


def _write_experiment(directory: RunDirectory, setup: Setup) -> None:
    directory.write(directory.config, to_yaml(setup.resolved()).encode())
    directory.write(directory.encoders, checkpoints.sealed(checkpoints.pack_json(setup.graph.fitted())))
    # The user's own modules lie beside the saved config as they did beside the first, so the run can be moved.
    for relative, file in (setup.components.local_files | setup.readers.local_files).items():
        directory.write(directory.path / relative, file.read_bytes())


def _run(setup: Setup, assembly: Assembly, recorder: Recorder) -> Outcome:
    started, loop, directory, graph = time.perf_counter(), assembly.loop, recorder.directory, setup.graph
    rows = ", ".join(f"{store.size:,} {split}" for split, store in assembly.stores.items())
    size = sum(weight.numel() for weight in loop.step.model_weights)
    recorder.say(f"Training {size:,} weights on {graph.device} into {directory}. Rows: {rows}.")
    for note in (*data_notes(assembly.stores), *loop.plan.notes()):
        recorder.say(note)
    recorder.listener.training(loop.progress, assembly.total_steps)
    try:
        reason = loop.run(recorder)
    finally:
        recorder.listener.trained()
    recorder.wait()
    assert reason

    weights, best = checkpoints.read(directory.checkpoint("best"))
    graph.load_weights(weights)
    outcome = Outcome(directory, reason, {"epoch": best["epoch"], "step": best["step"]})
    chosen = f"by {loop.judge.best}" if loop.standing.history else "the last, since nothing was validated"
    lines = [f"Best weights: epoch {best['epoch']}, step {best['step']:,} ({chosen})."]
    if best["scores"]:
        outcome.scores["validation" if loop.validation else "train"] = best["scores"]
        if loop.validation:
            lines.append(f"validation: {describe(Scores(values=best['scores']))}")
    if test := assembly.stores.get("test"):
        scorers = [node for node in graph.having(LOSS, METRIC) if not unlabelled(graph, node.name, test.rows)]
        if scorers:
            scores = score_split(test, scorers, "test", loop.training, directory.exports, outcome.files)
            recorder.passed("test", best["epoch"], best["step"], scores)
            outcome.scores["test"] = scores.values
        lines.append(f"test: {describe(scores) if scorers else 'not scored, since it has no labels'}")
    for split, exporters in exporters_by_split(setup).items():
        for node in exporters:
            file = run_exporter(node, assembly.stores[split], split, directory.exports, loop.training, recorder.say)
            outcome.files += [file] if file else []
    outcome.summary = [
        f"Finished in {time.perf_counter() - started:.1f} s: {reason}.",
        *lines,
        *(f"Exported: {shown(file)}" for file in outcome.files),
        f"Run directory: {directory}",
    ]
    for line in outcome.summary:
        recorder.log.line(line)
    return outcome
