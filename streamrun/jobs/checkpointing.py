"""When a run saves a checkpoint, which ones it keeps, and how they are written beside the loop."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from torch import Tensor

from streamrun.engine.callbacks import Callback
from streamrun.engine.diagnosis import require_finite_weights
from streamrun.engine.metrics import Metrics
from streamrun.engine.state import trainer_state
from streamrun.engine.trainer import Trainer
from streamrun.errors import Failure
from streamrun.graph.graph import Graph
from streamrun.graph.model import Model
from streamrun.jobs.logger import RunLogger
from streamrun.jobs.signals import Signals, Stop
from streamrun.rundir import checkpoints
from streamrun.rundir.directory import RunDirectory

_SUMMARY = ("epoch", "step", "scores", "objective", "frozen")


class Checkpointing(Callback):
    """Saves after each validation, at the set intervals, and before a signal stops the run.

    It runs on every rank, since each adds to the state. Only the main rank has a `manager`.
    """

    only_watches = True

    def __init__(self, manager: "CheckpointManager | None", signals: Signals) -> None:
        self.manager, self.signals = manager, signals
        self._validated: Metrics | None = None  # since the last save point
        self._next_save = 0.0

    def on_train_start(self, trainer: Trainer) -> None:
        self._next_save = time.monotonic() + trainer.settings.checkpoint_seconds
        if trainer.step == 0 and any(node.common.load for node in trainer.graph.nodes.values()):
            self.save(trainer)  # from here on, the run needs no other

    def on_log(self, trainer: Trainer, losses: dict[str, float | None]) -> None:
        if self.manager:
            self.manager.raise_if_failed()

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        self._validated = metrics

    def on_save_point(self, trainer: Trainer) -> None:
        # A signal may reach one rank alone, and clocks differ, so the ranks agree on both.
        signal, is_overdue = trainer.ranks.max([self.signals.received, time.monotonic() > self._next_save])
        if signal or is_overdue or self._validated or trainer.is_due(trainer.settings.checkpoint_every):
            self.save(trainer)
        if signal:
            raise Stop(signal)

    def on_train_end(self, trainer: Trainer) -> None:
        if self.manager:
            self.manager.wait()

    def save(self, trainer: Trainer) -> None:
        trainer.synchronize()
        require_finite_weights(trainer.graph, f"Step {trainer.step:,}")
        state, metrics = trainer_state(trainer), self._validated
        if self.manager:
            self.manager.save(state, metrics, is_best=bool(metrics) and trainer.is_best)
        self._validated = None
        self._next_save = time.monotonic() + trainer.settings.checkpoint_seconds


def frozen_weights(model: Model, graph: Graph) -> dict[str, Tensor]:
    """Often most of a model. Writing them with every checkpoint would take longer than training the rest."""
    frozen = [name for name in model if graph.nodes[name].common.freeze]
    keys = {key for name in frozen for key, _ in model[name].named_parameters(name)}
    return {key: weight for key, weight in model.state_dict().items() if key in keys}


class CheckpointManager:
    """`last` is written first, and names its twins: the other files that hold the same weights.

    So whenever a process dies, `repair` can complete the set.
    """

    def __init__(self, directory: RunDirectory, trainer: Trainer, logger: RunLogger) -> None:
        self.directory, self.trainer, self.logger = directory, trainer, logger
        self._kept: dict[str, float | None] = {}  # each with its score, signed so that lower is better; oldest first
        self._frozen = set(frozen_weights(trainer.model, trainer.graph))
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(self, state: dict[str, Any], metrics: Metrics | None, is_best: bool) -> None:
        """Copies on the loop. Hashing, writing and syncing go on beside it."""
        self.wait()
        progress, weights = self.trainer.progress, self._changing(self.trainer.model.state_dict())
        summary = {
            "epoch": progress.epoch + 1 if progress.batch else progress.epoch,
            "step": progress.step,
            "scores": metrics.values if metrics else None,
            "objective": metrics.objective if metrics else None,
            "frozen": bool(self._frozen),
        }
        name = f"step-{progress.step}"
        dropped = self._keep(name, metrics)
        twins = ["best"] if is_best else []
        if name in self._kept:
            twins.append(name)
        files = {"kept": self._kept, "twins": twins, "dropped": dropped}
        last = checkpoints.pack(weights, summary | {"loop": state, "lines": self.logger.line_counts()} | files)
        twin = checkpoints.pack(weights, summary) if twins else b""
        self._saving = self._writer.submit(self._write, progress.step, last, twins, twin, dropped)

    def repair(self, weights: dict[str, Any], last: dict[str, Any]) -> None:
        self._kept = last["kept"]
        twin = checkpoints.pack(self._changing(weights), {key: last[key] for key in _SUMMARY})
        self._write_twins(last["twins"], twin, last["dropped"])

    def wait(self) -> None:
        """Returns once the last checkpoint is on disk, or raises why it is not."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def raise_if_failed(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._writer.shutdown()

    def _changing(self, weights: dict[str, Any]) -> dict[str, Any]:
        return {key: weight for key, weight in weights.items() if key not in self._frozen}

    def _keep(self, name: str, metrics: Metrics | None) -> list[str]:
        """Enters these weights among the kept ones, and returns the names that they push out."""
        trainer, keep = self.trainer, self.trainer.settings.keep
        if not (keep and trainer.step):
            return []
        if metrics or trainer.is_due(trainer.settings.checkpoint_every):
            self._kept[name] = trainer.monitor.of(metrics) if metrics and trainer.validation_data else None
        if keep == "all":
            return []
        # Among equals the earlier is the better. Without a score, the later is.
        scored = {name: score for name, score in self._kept.items() if score is not None}
        unscored = [name for name in self._kept if name not in scored]
        dropped = [*sorted(scored, key=scored.__getitem__), *reversed(unscored)][keep:]
        for name in dropped:
            del self._kept[name]
        return dropped

    def _write(self, step: int, last: bytes, twins: list[str], twin: bytes, dropped: list[str]) -> None:
        try:
            self.logger.sync()  # `last` counts the logs' lines
            self.directory.write(self.directory.checkpoint("last"), checkpoints.with_checksum(last))
            self._write_twins(twins, twin, dropped)
        except Failure as failure:
            raise Failure(f"Saving step {step:,}: {failure}") from failure

    def _write_twins(self, names: list[str], content: bytes, dropped: list[str]) -> None:
        content = checkpoints.with_checksum(content)
        for name in names:
            self.directory.write(self.directory.checkpoint(name), content)
        if not dropped:
            return
        for name in set(dropped).intersection(self.directory.checkpoints()):
            with suppress(OSError):
                self.directory.checkpoint(name).unlink()
