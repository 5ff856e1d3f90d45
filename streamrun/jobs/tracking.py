"""`training.trackers`: finds and types them, and tells them what a run does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from streamrun.config.experiment import Experiment
from streamrun.config.signature import Parameters, constructor_arguments
from streamrun.config.tree import Items, Map, Text, place_of
from streamrun.engine.factories import Choice
from streamrun.engine.metrics import Metrics
from streamrun.errors import Mistake, Problems
from streamrun.graph import random_state
from streamrun.jobs.listener import Listener
from streamrun.plugins import Catalog, describe
from streamrun.rundir.directory import RunDirectory
from streamrun.trackers import RunInfo, Tracker

if TYPE_CHECKING:
    from streamrun.jobs.build import Setup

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
    catalog, chosen = tracker_catalog(components.folders), []
    for entry in written if isinstance(written, Items) else filter(None, [written]):
        with problems.collect(place_of(entry), KEY):
            chosen.append(_choose(entry, catalog))
    components.local_files |= catalog.local_files  # so that they are saved with the run
    return chosen


def _choose(entry: Any, catalog: Catalog) -> TrackerChoice:
    tree = entry if isinstance(entry, Map) else Map([("type", entry)], entry.origin)
    if not isinstance(name := tree.get("type", tree.short_form), Text):
        raise Mistake("should be a tracker's name, a map such as {type: tensorboard}, or a list of those.")
    if not (isinstance(target := catalog.find(name), type) and issubclass(target, Tracker)):
        raise Mistake(f"'{name}' is not a subclass of streamrun.Tracker.")
    parameters = Parameters(name, constructor_arguments(target), target.__doc__ or "")
    options = parameters.read(tree.without(["type"]), KEY, ["type"])
    try:
        return TrackerChoice(str(name), target, parameters, options, target(**options))
    except Mistake:
        raise
    except Exception as error:
        raise Mistake(f"making '{name}' failed: {describe(error)}") from None


class Tracking(Listener):
    """A tracker can neither end a run nor change its bits: it gets copies, and the random state is put back."""

    def __init__(self, setup: "Setup", listener: Listener) -> None:
        self.graph, self.listener = setup.graph, listener
        self.trackers = list(setup.trackers)
        self.weights: dict[str, Tensor] = {}
        self.gradients: dict[str, Tensor] = {}

    def opened(self, directory: RunDirectory, setup: "Setup", step: int) -> None:
        self.log = directory.log
        if any(tracker.instance.wants_tensors for tracker in self.trackers):
            for name, module in self.graph.modules().items():
                self.weights |= {key: weight for key, weight in module.named_parameters(name) if weight.requires_grad}
            for key, weight in self.weights.items():
                self._watch(key, weight)
        self._tell("start", RunInfo(setup.experiment.name, directory.path, setup.resolved(), step))

    def stepped(self, epoch: int, step: int, losses: dict[str, float | None], rate: float) -> None:
        self._tell("scalars", step, _named("step", losses | {"lr": rate}))

    def passed(self, split: str, epoch: int, step: int, scores: Metrics) -> None:
        self._tell("scalars", step, _named(split, scores.values))
        if split == "train" and self.weights:
            tensors = _named("weights", self.weights) | _named("gradients", self.gradients)
            copies = {
                key: tensor.detach().to("cpu", torch.float32, copy=True).numpy() for key, tensor in tensors.items()
            }
            self._tell("tensors", step, {key: array for key, array in copies.items() if np.isfinite(array).all()})

    def closed(self, status: str) -> None:
        self._tell("close", status)

    def _watch(self, key: str, weight: Tensor) -> None:
        # A step keeps no gradients. This copy is made within it, so a CUDA graph replays it too.
        kept = self.gradients[key] = torch.full_like(weight, torch.nan)

        def keep(gradient: Tensor | None) -> None:
            if gradient is not None:
                kept.copy_(gradient.to_dense())

        weight.register_hook(keep)

    def _tell(self, method: str, *arguments: Any) -> None:
        with _random_state_kept(self.graph.device):
            for tracker in list(self.trackers):
                try:
                    if method != "tensors" or tracker.instance.wants_tensors:
                        getattr(tracker.instance, method)(*arguments)
                except Exception as error:
                    self.trackers.remove(tracker)
                    self._say(f"The tracker '{tracker.name}' failed, and the run goes on without it: {describe(error)}")

    def _say(self, message: str) -> None:
        self.listener.say(message)
        with suppress(OSError), self.log.open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(f"{message}\n")


def _named(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in values.items() if value is not None}


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    state = random_state.get_state(device)
    try:
        yield
    finally:
        random_state.set_state(device, state)
