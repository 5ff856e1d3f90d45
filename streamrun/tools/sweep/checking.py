"""Checks each trial of a sweep before the first one starts, and picks the score that ranks them."""

from pathlib import Path
from typing import Any, NamedTuple

from streamrun.config.experiment import Experiment, read_experiment
from streamrun.config.layers import COMMAND_LINE, stack_files
from streamrun.config.training import Best
from streamrun.config.tree import Text
from streamrun.engine.device import choose_device
from streamrun.engine.distributed import Distributed
from streamrun.engine.monitor import Monitor, make_monitor
from streamrun.errors import Mistake, Problem, Problems, shown
from streamrun.files.cache import key_of
from streamrun.graph.cache_keys import original
from streamrun.graph.declaration import ENCODER, LOSS, METRIC
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.jobs.assemble import assemble
from streamrun.jobs.build import TrainingSetup, prepare
from streamrun.jobs.resume import Saved, adopt_choices, require_continuable
from streamrun.rundir.directory import RunDirectory
from streamrun.tools.sweep.space import Point, as_words, spelled
from streamrun.tools.sweep.workers import Needs


class BaseConfig:
    """The config as it was when the sweep began, so that editing the file changes no trial."""

    def __init__(self, config: Path) -> None:
        problems = Problems()
        self.tree, self.folders = stack_files(config, problems)
        problems.raise_any()
        if self.tree.get("name") is None:
            self.tree["name"] = Text(config.stem.replace("$", "$$"), self.tree.origin, quoted=True)
        self.fingerprints: dict[str, str] = {}  # of the data files, as the check found them

    def experiment(self, settings: Point) -> Experiment:
        problems = Problems()
        experiment = read_experiment(self.tree, as_words(settings), problems)
        problems.raise_any()
        return experiment

    def prepare(self, settings: Point) -> TrainingSetup:
        setup = prepare(self.tree, as_words(settings), folders=self.folders)
        setup.experiment.folders = self.folders
        sources = [source for dataset in setup.datasets.values() for source in dataset.sources.values()]
        for source in sources:
            for file, fingerprint in source.fingerprints.items():
                if self.fingerprints.setdefault(file, fingerprint) != fingerprint:
                    raise Mistake(f"{shown(Path(file))} has changed since the sweep began.")
        return setup


class CheckedTrial(NamedTuple):
    digest: str  # of its config and data
    needs: Needs
    monitor: Monitor | None  # what its own config ranks by; None without a validation split
    metrics: list[Monitor]  # those that say whether higher is better
    definitions: dict[str | None, Any]  # of each score by name; under None, of the weighted sum of the losses


def check(base: BaseConfig, settings: Point, rank: str | None) -> CheckedTrial:
    """Builds the trial without training it. That happens on the CPU, whatever the trial's device."""
    setup = base.prepare(settings | {"training.device": "cpu"})
    device = base.experiment(settings).training.device
    choose_device(device)  # raises if there is no such device
    assembly = assemble(setup, Distributed(), to_check=True)
    graph, training = setup.graph, setup.experiment.training
    losses = graph.having(LOSS)

    monitor = assembly.trainer.monitor
    if rank:
        problems = Problems()
        with problems.collect(COMMAND_LINE, "--rank"):
            mode = training.best.mode if rank == monitor.name else None
            monitor = make_monitor(Best(metric=rank, mode=mode), graph, assembly.score_names)
        problems.raise_any()
    elif monitor.name is None and len(losses) == 1:
        monitor = Monitor(losses[0].name, 1)
    metrics = [
        make_monitor(Best(metric=node.name), graph, assembly.score_names)
        for node in graph.having(METRIC)
        if node.hooks.higher_is_better is not None
    ]
    definitions: dict[str | None, Any] = {node.name: _definition(graph, node) for node in graph.having(LOSS, METRIC)}
    definitions[None] = [definitions[node.name] for node in losses]

    weights = sum(weight.numel() for node in graph.nodes.values() for weight in node.weights)
    activations = (training.scoring_batch_size or 1) * sum(node.activations_per_row for node in graph.nodes.values())
    data_bytes = sum(stored.values.nbytes for data in assembly.splits.values() for stored in data.stored.values())
    memory = 16 * weights + 4 * activations + data_bytes  # a float32 weight, its gradient and Adam's two moments
    row_digests = [rows.digest() for split in setup.splits for rows in setup.rows(split).values()]
    return CheckedTrial(
        digest=key_of(setup.resolved(), device, row_digests),
        needs=Needs(training.threads or 1, device, memory),
        monitor=monitor if "validation" in assembly.splits else None,
        metrics=metrics,
        definitions=definitions,
    )


def _definition(graph: Graph, scorer: Node) -> list[Any]:
    """A score's settings and those of its target's encoder: with a smaller vocabulary, any model seems better."""
    producers = (graph.producers[stream] for stream in scorer.sources)
    return [scorer.saved(), *(original(graph, node).saved() for node in producers if node.role == ENCODER)]


def is_same_experiment(base: BaseConfig, settings: Point, directory: RunDirectory) -> bool:
    """Whether a trial's run was trained with these settings and this data."""
    setup, saved = base.prepare(settings | {"training.device": "cpu"}), Saved(directory.read_record())
    setup.training.device = base.experiment(settings).training.device
    adopt_choices(setup, saved)
    try:
        require_continuable(setup, saved, directory, may_change=False)
    except Mistake:
        return False
    return True


def common_monitor(checked: list[CheckedTrial], rank: str | None) -> Monitor | None:
    """The score to rank by, which has to be defined alike in every trial. None without a validation split."""
    first = checked[0]
    if any(trial.monitor is None for trial in checked):
        return None
    assert first.monitor
    candidates = [metric for metric in first.metrics if all(metric in trial.metrics for trial in checked)]
    if all(trial.monitor == first.monitor for trial in checked):
        candidates.insert(0, first.monitor)
    for monitor in candidates:
        name = monitor.name.partition("/")[0] if monitor.name else None  # `accuracy/GROUP` is defined as `accuracy` is
        if rank or all(trial.definitions.get(name) == first.definitions.get(name) for trial in checked):
            return monitor
    raise Mistake(
        "no score means the same in all trials: they differ in their losses, their targets or 'best'. "
        "Add a metric that does, or name a score with --rank."
    )


def merge_problems(found: dict[Problem, list[Point]], trials: int) -> Mistake:
    """Reports each problem once. If only some trials have it, the message names the settings that those share."""
    problems = []
    for problem, points in found.items():
        if len(points) < trials:
            shared = {key: value for key, value in points[0].items() if all(point[key] == value for point in points)}
            problem = problem._replace(message=f"{problem.message} (with {spelled(shared or points[0])})")
        problems.append(problem)
    return Mistake(*problems)
