"""From a config to a built graph and its data, with every mistake on the way reported at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from streamrun.components.foreign_metrics import adapted
from streamrun.config.checking import plain
from streamrun.config.experiment import Experiment, read_experiment
from streamrun.config.layers import COMMAND_LINE, Overrides
from streamrun.config.training import Training
from streamrun.data.dataset import Dataset, Rows
from streamrun.data.dataset_config import SPLITS, declare_dataset
from streamrun.engine import fast
from streamrun.engine.device import choose_device, choose_scoring_batch_size, choose_threads
from streamrun.engine.factories import Choice
from streamrun.engine.optim import choose_optimizer
from streamrun.engine.schedule import ScheduleChoice, choose_schedule
from streamrun.errors import Mistake, Problems, suggest
from streamrun.graph.build import build
from streamrun.graph.graph import Graph
from streamrun.graph.model import Model
from streamrun.graph.node import declare_nodes
from streamrun.graph.spec import Spec
from streamrun.graph.wiring import Wiring, wanted_columns
from streamrun.jobs.pruning import Pruning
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
    """An experiment's model and data."""

    experiment: Experiment
    datasets: dict[str, Dataset]
    graph: Graph
    model: Model
    components: Catalog
    readers: Catalog
    warm_start: WarmStart

    @property
    def training(self) -> Training:
        return self.experiment.training

    @property
    def splits(self) -> list[str]:
        return [split for split in SPLITS if any(split in dataset.config.splits for dataset in self.datasets.values())]

    def rows(self, split: str) -> dict[str, Rows]:
        if split not in self.splits:
            raise Mistake(f"there is no {split} split. The config has: {', '.join(self.splits)}.")
        return {name: dataset.rows(split) for name, dataset in self.datasets.items() if split in dataset.config.splits}

    def to(self, device: torch.device) -> None:
        self.graph.device = device
        self.model.to(device)


@dataclass
class TrainingSetup(Setup):
    """With the choices that only training needs."""

    optimizer: Choice
    schedule: ScheduleChoice | None
    trackers: list[TrackerChoice]

    def resolved(self) -> dict[str, Any]:
        """The config with everything that was left to a default, a draw or the machine written out."""
        experiment, nodes = self.experiment, self.graph.nodes
        choices = {
            "optimizer": self.optimizer.saved(),
            "schedule": self.schedule.saved() if self.schedule else None,
            "trackers": [tracker.saved() for tracker in self.trackers],
        }
        return {
            "name": experiment.name,
            "seed": experiment.seed,
            "parameters": experiment.parameters,
            "data": {name: dataset.config.saved() for name, dataset in self.datasets.items()},
            "pipeline": {name: nodes[name].saved() for name in experiment.pipeline if name in nodes},
            "training": plain(experiment.training) | choices,
        }


def prepare(
    config: Config,
    overrides: Overrides = (),
    *,
    fitted: Mapping[str, Any] | None = None,
    folders: Sequence[Path] = (),
    seed: int | None = None,
) -> TrainingSetup:
    """Checks and builds an experiment for training.

    `fitted` is the `Graph.fitted()` of a run that goes on.
    `folders` are searched for the user's modules before those of the config.
    `seed` serves where the config has none and loads from no run, in place of a new draw.
    """
    problems = Problems()
    experiment = _read_experiment(config, overrides, problems, is_new=not fitted, seed=seed)
    _require_watched_scores(experiment, problems)
    setup = _build(experiment, problems, fitted=fitted, folders=folders)
    with problems.collect(experiment.place("training.optimizer"), "training.optimizer"):
        optimizer = choose_optimizer(experiment, setup.components)
    with problems.collect(experiment.place("training.schedule"), "training.schedule"):
        schedule = choose_schedule(experiment, setup.components)
    trackers = choose_trackers(experiment, setup.components, problems)
    problems.raise_any()
    setup.warm_start.refuse_seen_rows(setup.graph, setup.datasets.values())
    return TrainingSetup(**vars(setup), optimizer=optimizer, schedule=schedule, trackers=trackers)


def prepare_model(
    config: Config,
    overrides: Overrides = (),
    *,
    streams: Sequence[str] = (),
    prune: bool = False,
    fitted: Mapping[str, Any] | None = None,
    read_data: bool = True,
) -> Setup:
    """Checks and builds an experiment's model, and leaves its optimizer, schedule and trackers unread.

    `streams` are names that the caller will ask for. With `prune`, only what they need is built or, without
    `streams`, what the exporters need.
    `fitted` is a run's `Graph.fitted()`. With it, `read_data` may be False, and a split is then read only on use.
    """
    problems = Problems()
    experiment = _read_experiment(config, overrides, problems, is_new=not fitted)
    setup = _build(experiment, problems, fitted=fitted, streams=streams, prune=prune, read_data=read_data)
    problems.raise_any()
    if read_data:
        setup.warm_start.refuse_seen_rows(setup.graph, setup.datasets.values())
    return setup


def _read_experiment(
    config: Config, overrides: Overrides, problems: Problems, is_new: bool, seed: int | None = None
) -> Experiment:
    experiment = None
    with problems.collect():
        experiment = read_experiment(config, overrides, problems)
    if experiment is None:
        raise Mistake(*problems.found)
    inherited_seed = source_run_seed(experiment) if is_new else None
    if inherited_seed is not None:
        experiment.seed = inherited_seed
    elif seed is not None and experiment.tree.get("seed") is None:
        experiment.seed = seed
    return experiment


def _build(
    experiment: Experiment,
    problems: Problems,
    *,
    fitted: Mapping[str, Any] | None,
    folders: Sequence[Path] = (),
    streams: Sequence[str] = (),
    prune: bool = False,
    read_data: bool = True,
) -> Setup:
    """Builds all that has no mistake, and adds the others to `problems`."""
    training, folders = experiment.training, [*folders, *experiment.folders]
    components, readers = component_catalog(folders), reader_catalog(folders)
    of_components = Problems()
    nodes, disabled = declare_nodes(experiment.pipeline, components, of_components)
    _refuse_overrides_of(disabled, experiment, problems)

    wanted = wanted_columns(nodes, [*streams, *training.streams_named()])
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
    pruning = _pruning(experiment, wiring, asked, fitted) if prune else None

    warm_start = WarmStart(wiring, fitted, problems)
    encoders = fitted["encoders"] if fitted else warm_start.encoders
    only = pruning.components if pruning else None
    graph = build(wiring, train, encoders, experiment.seed, problems, only, has_weights=bool(fitted))
    for problem in of_components.found:
        if not (pruning and pruning.can_ignore(problem, graph)):
            problems.add(*problem)
    warm_start.apply(graph, problems)
    setup = Setup(experiment, datasets, graph, Model(graph), components, readers, warm_start)
    with problems.collect(experiment.place("training.device"), "training.device"):
        setup.to(choose_device(training.device))
    fast.speed_up_layers(setup.model)
    if not problems.found:
        training.threads = training.threads or choose_threads(graph, training)
        training.scoring_batch_size = training.scoring_batch_size or choose_scoring_batch_size(graph, training)
    return setup


def _pruning(experiment: Experiment, wiring: Wiring, asked: list[str], fitted: Mapping[str, Any] | None) -> Pruning:
    outline = fitted["wiring"] if fitted else {}
    exporters = [name for name in experiment.pipeline if name not in outline]  # a run's outline has all the others
    # On a run, an overridden component is built so that an override without effect is refused.
    overridden = [name for section, name, _ in (each.levels for each in experiment.overrides) if section == "pipeline"]
    return Pruning(wiring, [*(asked or exporters), *(overridden if fitted else [])], outline)


def _read(datasets: dict[str, Dataset], problems: Problems) -> dict[str, Rows]:
    """Reads every split, and returns the training rows of the data sets that have them."""
    train: dict[str, Rows] = {}
    for name, dataset in datasets.items():
        for split in dataset.config.splits:
            if dataset.owner(split) == split or name in train:
                with problems.collect():
                    rows = dataset.rows(split)
                    if split == "train":
                        train[name] = rows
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
    if training.early_stopping:
        watched.append(("early_stopping", training.early_stopping.metric))
    for key, name in watched:
        if name and name.partition("/")[0] not in experiment.pipeline:
            message = f"no loss or metric is named '{name}'.{suggest(name, experiment.pipeline)}"
            problems.add(message, experiment.place(f"training.{key}"), f"training.{key}")


def _refuse_overrides_of(disabled: set[str], experiment: Experiment, problems: Problems) -> None:
    for override in experiment.overrides:
        section, name, key = override.levels
        if section == "pipeline" and name in disabled and key not in ("", "disable"):
            problems.add(f"has no effect: '{name}' is disabled.", COMMAND_LINE, override.key)
