"""A run directory, opened to use its weights."""

import json
from collections.abc import Sequence
from pathlib import Path

from streamrun.config.layers import COMMAND_LINE, Overrides
from streamrun.errors import Mistake, Problems
from streamrun.graph.declaration import ENCODER
from streamrun.graph.node import Node
from streamrun.jobs.build import Setup, prepare_model
from streamrun.jobs.listener import Listener
from streamrun.rundir import checkpoints
from streamrun.rundir.directory import RunDirectory

_USED_AFTER_TRAINING = ("device", "precision", "threads", "scoring_batch_size", "deterministic")


class TrainedRun:
    def __init__(self, path: Path, checkpoint: str | None = None) -> None:
        """By default with the best weights or, before the first validation, the last."""
        self.directory = RunDirectory.open(path)
        self.record = self.directory.read_record()
        self.checkpoint_name = checkpoint or ("last" if self.directory.checkpoints() == ["last"] else "best")
        self.step = 0  # of the weights, once `build` has read them

    def build(self, overrides: Overrides, streams: Sequence[str], prune: bool) -> Setup:
        """Builds the model without reading any data."""
        weights, state = checkpoints.read(self.directory.existing_checkpoint(self.checkpoint_name))
        self.step = state["step"]
        fitted = json.loads(checkpoints.read_checked(self.directory.encoders))
        config = self.directory.config
        setup = prepare_model(config, overrides, streams=streams, prune=prune, fitted=fitted, read_data=False)
        _refuse_idle_overrides(setup)
        setup.model.load_weights(weights)
        return setup

    def check_rows(self, setup: Setup, split: str, listener: Listener) -> None:
        """Says if a split's rows have changed, and refuses them if that could have moved training rows into it."""
        for name, rows in setup.rows(split).items():
            if rows.digest() == self._recorded_digest(name, split):
                continue
            dataset = setup.datasets[name]
            is_cut_from_train = dataset.owner(split) == "train"
            if is_cut_from_train and dataset.rows("train").digest() != self._recorded_digest(name, "train"):
                raise Mistake(
                    f"the training rows of '{name}' are not those that this run was trained on, so its {split} rows "
                    "cannot be told from them. Restore the files and the split, or give new rows with --data."
                )
            listener.say(f"The {split} rows of '{name}' are not those that the run recorded.")

    def _recorded_digest(self, dataset: str, split: str) -> str | None:
        digest: str | None = self.record["data"].get(dataset, {}).get("splits", {}).get(split, {}).get("digest")
        return digest


def _refuse_idle_overrides(setup: Setup) -> None:
    problems = Problems()
    for override in setup.experiment.overrides:
        section, name, key = override.levels
        if section == "pipeline":
            is_idle = name in setup.graph.nodes and _is_settled(setup.graph.nodes[name], key)
        elif section == "training":
            is_idle = name not in _USED_AFTER_TRAINING
        else:
            is_idle = section in ("name", "seed")
        if is_idle:
            problems.add("has no effect on a run that is trained already.", COMMAND_LINE, override.key)
    problems.raise_any()


def _is_settled(node: Node, key: str) -> bool:
    """Whether training has left no use for another value of this key."""
    if key == "loss_weight":
        return True
    if node.hooks.adjustable is not None:
        return key not in node.hooks.adjustable
    return node.role == ENCODER or bool(node.weights)
