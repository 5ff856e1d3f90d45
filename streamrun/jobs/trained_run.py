"""Opens a run with its best weights. Its data is read only when a split is asked for."""

import json
from collections.abc import Sequence
from pathlib import Path

from streamrun.config.layers import COMMAND_LINE, Overrides
from streamrun.data.dataset import Rows
from streamrun.engine.device import torch_settings
from streamrun.engine.evaluate import score
from streamrun.engine.metrics import Metrics
from streamrun.errors import Mistake, Problems
from streamrun.graph.declaration import ENCODER, LOSS, METRIC
from streamrun.jobs.assemble import data_notes
from streamrun.jobs.build import prepare
from streamrun.jobs.listener import Listener
from streamrun.loader.encoded_split import EncodedSplit
from streamrun.rundir import checkpoints
from streamrun.rundir.directory import RunDirectory

_USED_AFTER_TRAINING = ("device", "precision", "threads", "scoring_batch_size", "deterministic")


class TrainedRun:
    def __init__(
        self, path: Path, overrides: Overrides = (), streams: Sequence[str] = (), checkpoint: str | None = None
    ) -> None:
        """By default the best weights or, before the first validation, the last."""
        self.directory = RunDirectory.open(path)
        self.record = self.directory.read_record()
        self.checkpoint_name = checkpoint or ("last" if self.directory.checkpoints() == ["last"] else "best")
        weights, self.checkpoint = checkpoints.read(self.directory.existing_checkpoint(self.checkpoint_name))
        self.fitted = json.loads(checkpoints.read_checked(self.directory.encoders))
        self.setup = prepare(self.directory.config, overrides, streams=streams, fitted=self.fitted, read_data=False)
        self._refuse_idle_overrides()
        self.setup.graph.load_weights(weights)

    def warn_if_unfinished(self, listener: Listener) -> None:
        if (status := self.directory.status()) != "finished":
            which = f"'{self.checkpoint_name}', from step {self.checkpoint['step']:,}"
            listener.say(f"{self.directory} is not finished ({status}). These weights are {which}.")

    def rows(self, split: str, listener: Listener) -> dict[str, Rows]:
        """A split's rows, unless a change could have moved training rows into it."""
        rows = self.setup.rows(split)
        for name, part in rows.items():
            dataset, recorded = self.setup.datasets[name], self.record["data"].get(name, {}).get("splits", {})
            if part.digest() == recorded.get(split, {}).get("digest"):
                continue
            if dataset.owner(split) == "train" and dataset.rows("train").digest() != recorded.get("train", {}).get(
                "digest"
            ):
                raise Mistake(
                    f"the training rows of '{name}' are not those that this run was trained on, so its {split} rows "
                    "cannot be told from them. Restore the files and the split, or give new rows with --data."
                )
            listener.say(f"The {split} rows of '{name}' are not those that the run recorded.")
        return rows

    def score(self, split: str, listener: Listener) -> Metrics:
        graph, training = self.setup.graph, self.setup.experiment.training
        scorers = graph.having(LOSS, METRIC)
        self.warn_if_unfinished(listener)
        with torch_settings(training, graph.device):
            store = EncodedSplit(graph, self.rows(split, listener), [node.name for node in scorers])
            for note in data_notes({split: store}):
                listener.say(note)
            return score(store, scorers, training)

    def _refuse_idle_overrides(self) -> None:
        problems = Problems()
        for override in self.setup.experiment.overrides:
            section, name, key, *_ = [*override.key.split("."), "", ""]
            idle = section in ("name", "seed") or (section == "training" and name not in _USED_AFTER_TRAINING)
            if section == "pipeline" and (node := self.setup.graph.nodes.get(name)):
                is_fixed = node.role == ENCODER or bool(node.weights) or hasattr(node.instance, "adjustable")
                idle = (is_fixed and key not in getattr(node.instance, "adjustable", ())) or key == "loss_weight"
            if idle:
                problems.add("has no effect on a run that is trained already.", COMMAND_LINE, override.key)
        problems.raise_any()
