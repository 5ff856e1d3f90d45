"""A sweep's config, read once, and the check of each trial that is made from it."""

from pathlib import Path
from typing import Any, NamedTuple

from streamrun.config.experiment import Experiment, read_experiment
from streamrun.config.layers import COMMAND_LINE, stack_files
from streamrun.config.training import Best
from streamrun.config.tree import Text
from streamrun.engine.device import choose_device
from streamrun.engine.distributed import Distributed
from streamrun.engine.early_stopping import Monitor
from streamrun.errors import Mistake, Problem, Problems, shown
from streamrun.files.cache import key_of
from streamrun.graph.cache_keys import original
from streamrun.graph.declaration import ENCODER, LOSS, METRIC
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.jobs.assemble import assemble
from streamrun.jobs.build import Setup, prepare
from streamrun.tools.sweep.space import Point, as_words, spelled
from streamrun.tools.sweep.workers import Needs


class Base:
    """The config as it was when the sweep began, so that editing the file changes no trial."""

    def __init__(self, config: Path) -> None:
        self.tree, self.folders = stack_files(config, problems := Problems())
        problems.raise_any()
        if self.tree.get("name") is None:
            self.tree["name"] = Text(config.stem.replace("$", "$$"), self.tree.origin, quoted=True)
        self.fingerprints: dict[str, str] = {}  # of the data files, as the check found them

    def experiment(self, settings: Point) -> Experiment:
        experiment = read_experiment(self.tree, as_words(settings), problems := Problems())
        problems.raise_any()
        return experiment

    def prepare(self, settings: Point) -> Setup:
        setup = prepare(self.tree, as_words(settings), folders=self.folders)
        setup.experiment.folders = self.folders
        for source in (source for dataset in setup.datasets.values() for source in dataset.sources.values()):
            for file, fingerprint in source.fingerprints.items():
                if self.fingerprints.setdefault(file, fingerprint) != fingerprint:
                    raise Mistake(f"{shown(Path(file))} has changed since the sweep began.")
        return setup


class Checked(NamedTuple):
    digest: str  # of its config and data
    needs: Needs
    goal: Monitor | None  # what its own config ranks by; None without a validation split
    metrics: list[Monitor]  # those that say which way is better
    meanings: dict[str | None, Any]  # of each score; under None, of the weighted sum of the losses


def check(base: Base, settings: Point, rank: str | None) -> Checked:
    """On the CPU, whatever the trial's device."""
    setup = base.prepare(settings | {"training.device": "cpu"})
    choose_device(device := base.experiment(settings).training.device)
    judge = (assembly := assemble(setup, Distributed(), to_check=True)).loop.judge
    graph, training, resolved = setup.graph, setup.experiment.training, setup.resolved()
    losses = graph.having(LOSS)
    goal: Monitor | None = Monitor(losses[0].name, 1) if judge.best.name is None and not losses[1:] else judge.best
    if rank:
        with (problems := Problems()).collect(COMMAND_LINE, "--rank"):
            goal = judge.goal(Best(metric=rank, mode=training.best.mode if rank == judge.best.name else None))
        problems.raise_any()
    directed = (n for n in graph.having(METRIC) if getattr(n.instance, "higher_is_better", None) is not None)
    weights = sum(weight.numel() for node in graph.nodes.values() for weight in node.weights)
    activations = (training.scoring_batch_size or 1) * sum(node.activations_per_row for node in graph.nodes.values())
    data = sum(stored.values.nbytes for store in assembly.stores.values() for stored in store.stored.values())
    rows = [part.digest() for split in setup.splits for part in setup.rows(split).values()]
    return Checked(
        key_of(resolved, device, rows),
        Needs(training.threads or 1, device, 16 * weights + 4 * activations + data),
        goal if "validation" in assembly.stores else None,
        [judge.goal(Best(metric=node.name)) for node in directed],
        {node.name: _meaning(graph, node) for node in graph.having(LOSS, METRIC)}
        | {None: [_meaning(graph, node) for node in losses]},
    )


def _meaning(graph: Graph, scorer: Node) -> list[Any]:
    """Its settings and those of its target: with a smaller vocabulary, any model seems better."""
    producers = (graph.producers[stream] for stream in scorer.sources)
    return [scorer.saved(), *(original(graph, node).saved() for node in producers if node.role == ENCODER)]


def common_goal(checked: list[Checked], rank: str | None) -> Monitor | None:
    """One score that means the same in every trial."""
    first = checked[0]
    if any(trial.goal is None for trial in checked):
        return None
    assert first.goal
    same = [first.goal] if all(trial.goal == first.goal for trial in checked) else []
    for goal in same + [goal for goal in first.metrics if all(goal in trial.metrics for trial in checked)]:
        name = goal.name and goal.name.partition("/")[0]  # a group's score means what the whole one does
        if rank or all(trial.meanings.get(name) == first.meanings.get(name) for trial in checked):
            return goal
    raise Mistake(
        "no score means the same in all trials: they differ in their losses, their targets or 'best'. "
        "Add a metric that does, or name a score with --rank."
    )


def blame(found: dict[Problem, list[Point]], trials: int) -> Mistake:
    """Each problem once. One that spares some trials names the settings that its trials share."""
    problems = []
    for problem, points in found.items():
        shared = {key: value for key, value in points[0].items() if all(point[key] == value for point in points)}
        where = f" (with {spelled(shared or points[0])})" if len(points) < trials else ""
        problems.append(problem._replace(message=problem.message + where))
    return Mistake(*problems)
