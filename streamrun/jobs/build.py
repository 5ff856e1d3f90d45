"""From a config to a built graph and its data, with every mistake on the way reported at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streamrun.components.foreign_metrics import adapted
from streamrun.config.checking import plain
from streamrun.config.experiment import Experiment, read_experiment
from streamrun.config.layers import COMMAND_LINE, Overrides
from streamrun.data.dataset import Dataset, Rows
from streamrun.data.dataset_config import SPLITS, declare_dataset
from streamrun.engine.device import choose_device, choose_scoring_batch_size, choose_threads
from streamrun.engine.factories import Choice
from streamrun.engine.optim import choose_optimizer
from streamrun.engine.schedule import ScheduleChoice, choose_schedule
from streamrun.errors import Mistake, Problems, suggest
from streamrun.graph.build import build
from streamrun.graph.graph import Graph
from streamrun.graph.node import declare_nodes
from streamrun.graph.spec import Spec
from streamrun.graph.wiring import Wiring, wanted_columns
from streamrun.jobs.tracking import TrackerChoice, choose_trackers
from streamrun.jobs.warm_start import WarmStart
from streamrun.jobs.warm_start_seed import source_run_seed
from streamrun.plugins import Catalog

Config = Path | Mapping[str, Any]


class _Components(Catalog):
    def find(self, name: str) -> Any:
        return adapted(super().find(name))


def component_catalog(folders: Sequence[Path] = ()) -> Catalog:
    return _Components("streamrun.components", "component", folders)


def reader_catalog(folders: Sequence[Path] = ()) -> Catalog:
    return Catalog("streamrun.formats.readers", "format", folders)


@dataclass
class Setup:
    experiment: Experiment
    datasets: dict[str, Dataset]
    graph: Graph
    optimizer: Choice
    schedule: ScheduleChoice | None
    components: Catalog
    readers: Catalog
    trackers: list[TrackerChoice]
    loads: WarmStart

    @property
    def splits(self) -> list[str]:
        return [split for split in SPLITS if any(split in dataset.config.splits for dataset in self.datasets.values())]

    def rows(self, split: str) -> dict[str, Rows]:
        if split not in self.splits:
            raise Mistake(f"there is no {split} split. The config has: {', '.join(self.splits)}.")
        return {name: dataset.rows(split) for name, dataset in self.datasets.items() if split in dataset.config.splits}

    def resolved(self) -> dict[str, Any]:
        """The config with everything that was left to a default, a draw or the machine written out."""
        experiment, nodes = self.experiment, self.graph.nodes
        torch_parts = {"optimizer": self.optimizer.saved(), "schedule": self.schedule and self.schedule.saved()}
        return {
            "name": experiment.name,
            "seed": experiment.seed,
            "parameters": experiment.parameters,
            "data": {name: dataset.config.saved() for name, dataset in self.datasets.items()},
            "pipeline": {name: nodes[name].saved() for name in experiment.pipeline if name in nodes},
            "training": plain(experiment.training)
            | torch_parts
            | {"trackers": [each.saved() for each in self.trackers]},
        }


def prepare(
    config: Config,
    overrides: Overrides = (),
    *,
    streams: Sequence[str] = (),
    prune: bool = False,
    fitted: Mapping[str, Any] | None = None,
    read_data: bool = True,
    folders: Sequence[Path] = (),
    seed: int | None = None,
) -> Setup:
    """Checks and builds an experiment.

    `streams` are names that the caller will ask for; with `prune`, only what they need is built.
    `fitted` is a run's `Graph.fitted()`. With it, `read_data` may be False, and a split is then read only on use.
    `folders` are searched for the user's modules before those of the config.
    `seed` serves where the config has none and loads from no run, in place of a new draw.
    """
    problems = Problems()
    experiment = None
    with problems.collect():
        experiment = read_experiment(config, overrides, problems)
    if experiment is None:
        raise Mistake(*problems.found)
    if not fitted and (lent := source_run_seed(experiment)) is not None:
        experiment.seed = lent
    elif seed is not None and experiment.tree.get("seed") is None:
        experiment.seed = seed
    components, readers = (catalog([*folders, *experiment.folders]) for catalog in (component_catalog, reader_catalog))
    nodes, disabled = declare_nodes(experiment.pipeline, components, problems)
    _refuse_overrides_of(disabled, experiment, problems)
    if read_data:
        _require_watched_scores(experiment, problems)
    wanted = wanted_columns(nodes, [*streams, *experiment.training.streams_named()])
    datasets = {
        str(name): Dataset(declare_dataset(str(name), tree, readers, problems), wanted, experiment.seed)
        for name, tree in experiment.data.items()
    }
    train = _read(datasets, problems) if read_data else {}
    columns = {name: _columns(train.get(name), None if read_data else fitted, name) for name in datasets}
    wiring = Wiring(nodes, experiment.pipeline, disabled, columns or {"": None})
    wiring.connect(problems)
    asked = []
    for name in streams:
        with problems.collect(COMMAND_LINE):
            asked.append(wiring.resolve(name))
    loads = WarmStart(wiring, fitted, problems)
    encoders = fitted["encoders"] if fitted else loads.encoders
    graph = build(wiring, train, encoders, experiment.seed, problems, asked if prune else None, bool(fitted))
    loads.apply(graph, problems)

    optimizer = schedule = None
    with problems.collect(experiment.place("training.optimizer"), "training.optimizer"):
        optimizer = choose_optimizer(experiment, components)
    with problems.collect(experiment.place("training.schedule"), "training.schedule"):
        schedule = choose_schedule(experiment, components)
    # A trained run is used where its trackers may not be installed.
    trackers = choose_trackers(experiment, components, problems) if read_data else []
    training = experiment.training
    with problems.collect(experiment.place("training.device"), "training.device"):
        graph.to(choose_device(training.device))
    problems.raise_any()
    assert optimizer
    if read_data:
        loads.refuse_seen_rows(graph, datasets.values())
    training.threads = training.threads or choose_threads(graph, training)
    training.scoring_batch_size = training.scoring_batch_size or choose_scoring_batch_size(graph, training)
    return Setup(experiment, datasets, graph, optimizer, schedule, components, readers, trackers, loads)


def _read(datasets: dict[str, Dataset], problems: Problems) -> dict[str, Rows]:
    """Reads every split, and returns the training rows of the data sets that have them."""
    train: dict[str, Rows] = {}
    for name, dataset in datasets.items():
        for split in dataset.config.splits:
            if dataset.owner(split) == split or name in train:
                with problems.collect():
                    rows = dataset.rows(split)
                    train |= {name: rows} if split == "train" else {}
    return train


def _columns(rows: Rows | None, fitted: Mapping[str, Any] | None, dataset: str) -> dict[str, Spec] | None:
    if rows:
        return {field.name: Spec.of_column(field.type) for field in rows.source.table.schema}
    if fitted:
        return {name: Spec.from_json(spec) for name, spec in fitted["columns"].get(dataset, {}).items()}
    return None


def _require_watched_scores(experiment: Experiment, problems: Problems) -> None:
    """Whether each is a score shows only once all is built, but a misspelt one belongs with the other mistakes."""
    training = experiment.training
    watched = [("best", training.best.metric), *(("stop_at", name) for name in training.stop_at)]
    for key, name in [*watched, ("early_stopping", training.early_stopping and training.early_stopping.metric)]:
        if name and name.partition("/")[0] not in experiment.pipeline:
            message = f"no loss or metric is named '{name}'.{suggest(name, experiment.pipeline)}"
            problems.add(message, experiment.place(f"training.{key}"), f"training.{key}")


def _refuse_overrides_of(disabled: set[str], experiment: Experiment, problems: Problems) -> None:
    for override in experiment.overrides:
        section, name, key, *_ = [*override.key.split("."), "", ""]
        if section == "pipeline" and name in disabled and key not in ("", "disable"):
            problems.add(f"has no effect: '{name}' is disabled.", COMMAND_LINE, override.key)
