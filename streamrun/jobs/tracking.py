"""`training.trackers`: finds and types them, and tells them what a run does."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from streamrun.config.experiment import Experiment
from streamrun.config.signature import Parameters, constructor_arguments
from streamrun.config.tree import Items, Map, Text, place_of
from streamrun.engine.callbacks import Callback
from streamrun.engine.factories import Choice
from streamrun.engine.metrics import Metrics
from streamrun.engine.trainer import Trainer
from streamrun.errors import Failure, Mistake, Problems
from streamrun.graph import random_state
from streamrun.plugins import Catalog, describe
from streamrun.trackers import RunInfo, Tracker

KEY = "training.trackers"


@dataclass
class TrackerChoice(Choice):
    instance: Tracker


def tracker_catalog(folders: Sequence[Path] = ()) -> Catalog:
    return Catalog("streamrun.trackers", "tracker", folders)


def choose_trackers(experiment: Experiment, components: Catalog, problems: Problems) -> list[TrackerChoice]:
    """From a name, a map with `type` and options, or a list of those."""
    training = experiment.tree.get("training")
    written = training.get("trackers") if isinstance(training, Map) else None
    if not written:
        return []
    entries = written if isinstance(written, Items) else [written]
    catalog, chosen = tracker_catalog(components.folders), []
    for entry in entries:
        with problems.collect(place_of(entry), KEY):
            chosen.append(_choose(entry, catalog))
    components.local_files |= catalog.local_files  # so that they are saved with the run
    return chosen


def _choose(entry: Any, catalog: Catalog) -> TrackerChoice:
    tree = entry if isinstance(entry, Map) else Map([("type", entry)], entry.origin)
    name = tree.get("type", tree.short_form)
    if not isinstance(name, Text):
        raise Mistake("should be a tracker's name, a map such as {type: tensorboard}, or a list of those.")
    target = catalog.find(name)
    if not (isinstance(target, type) and issubclass(target, Tracker)):
        raise Mistake(f"'{name}' is not a subclass of streamrun.Tracker.")
    parameters = Parameters(name, constructor_arguments(target), target.__doc__ or "")
    options = parameters.read(tree.without(["type"]), KEY, ["type"])
    try:
        return TrackerChoice(str(name), target, parameters, options, target(**options))
    except Mistake:
        raise
    except Exception as error:
        raise Mistake(f"making '{name}' failed: {describe(error)}") from None


class TrackerCallback(Callback):
    """A tracker can neither end a run nor change its bits: it gets copies, and the random state is put back."""

    only_watches = True

    def __init__(self, trackers: Sequence[TrackerChoice], run: RunInfo) -> None:
        self.trackers, self.run = list(trackers), run

    def on_train_start(self, trainer: Trainer) -> None:
        self._tell(trainer, lambda tracker: tracker.start(self.run))

    def on_log(self, trainer: Trainer, losses: dict[str, float | None]) -> None:
        values = _named("step", losses | {"lr": trainer.learning_rate})
        self._tell(trainer, lambda tracker: tracker.scalars(trainer.step, values))

    def on_metrics(self, trainer: Trainer, metrics: Metrics) -> None:
        self._tell(trainer, lambda tracker: tracker.scalars(metrics.step, _named(metrics.split, metrics.values)))
        if metrics.split == "train" and any(choice.instance.wants_tensors for choice in self.trackers):
            arrays = _weights_and_gradients(trainer.model)
            self._tell(
                trainer, lambda tracker: tracker.tensors(metrics.step, arrays) if tracker.wants_tensors else None
            )

    def on_run_end(self, trainer: Trainer, status: str) -> None:
        self._tell(trainer, lambda tracker: tracker.close(status))

    def _tell(self, trainer: Trainer, call: Callable[[Tracker], None]) -> None:
        with random_state.preserved(trainer.graph.device):
            for choice in list(self.trackers):
                try:
                    call(choice.instance)
                except Exception as error:
                    self.trackers.remove(choice)
                    message = f"The tracker '{choice.name}' failed, and the run goes on without it: {describe(error)}"
                    with suppress(Failure):  # a full disk may be why it failed
                        trainer.say(message)


def _weights_and_gradients(model: nn.Module) -> dict[str, np.ndarray]:
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    tensors = _named("weights", weights) | _named("gradients", {name: weight.grad for name, weight in weights.items()})
    copies = {
        key: each.detach().to_dense().to("cpu", torch.float32, copy=True).numpy() for key, each in tensors.items()
    }
    return {key: array for key, array in copies.items() if np.isfinite(array).all()}


def _named(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in values.items() if value is not None}
