"""Decides which checkpoints a run has, and writes them beside the loop.

`last` is written first, and says which other files hold its weights. So whenever a process dies, `repair` can
complete the set.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from torch import Tensor

from streamrun.engine.metrics import Metrics
from streamrun.engine.trainer import Trainer
from streamrun.errors import Failure
from streamrun.graph.graph import Graph
from streamrun.rundir import checkpoints
from streamrun.rundir.directory import RunDirectory

_SUMMARY = ("epoch", "step", "scores", "objective", "frozen")


def frozen_weights(graph: Graph) -> dict[str, Tensor]:
    """Often most of a model. Writing them with every checkpoint would take longer than training the rest."""
    frozen = {name: module for name, module in graph.modules().items() if graph.nodes[name].common.freeze}
    names = {key for name, module in frozen.items() for key, _ in module.named_parameters(name)}
    return {key: weight for key, weight in graph.weights().items() if key in names}


class CheckpointManager:
    def __init__(self, directory: RunDirectory, loop: Trainer, sync_logs: Callable[[], None]) -> None:
        self.directory, self.loop, self._sync_logs = directory, loop, sync_logs
        self._kept: dict[str, float | None] = {}  # each with its score, signed so that lower is better; oldest first
        self._frozen = set(frozen_weights(loop.graph))
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(self, state: dict[str, Any], scores: Metrics | None, is_best: bool) -> None:
        """Copies on the loop. Hashing, writing and syncing go on beside it."""
        self.wait()
        progress, weights = self.loop.progress, self._changing(self.loop.graph.weights())
        summary = {
            "epoch": progress.epoch + bool(progress.batch),
            "step": progress.step,
            "scores": scores and scores.values,
            "objective": scores and scores.objective,
            "frozen": bool(self._frozen),
        }
        name = f"step-{progress.step}"
        dropped = self._keep(name, scores)
        twins = ["best"] * is_best + [name] * (name in self._kept)
        last = checkpoints.pack(weights, summary | state | {"kept": self._kept, "twins": twins, "dropped": dropped})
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

    def check(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def close(self) -> None:
        self._writer.shutdown()

    def _changing(self, weights: dict[str, Any]) -> dict[str, Any]:
        return {key: weight for key, weight in weights.items() if key not in self._frozen}

    def _keep(self, name: str, scores: Metrics | None) -> list[str]:
        """Enters these weights among the kept ones, and returns the names that they push out."""
        loop, keep = self.loop, self.loop.training.keep
        if not (keep and loop.progress.step):
            return []
        if scores or loop.is_due(loop.training.checkpoint_every):
            self._kept[name] = loop.judge.best.of(scores) if scores and loop.validation else None
        if keep == "all":
            return []
        # Among equals the earlier is the better. Without a score, the later is.
        scored = sorted((score, age, name) for age, (name, score) in enumerate(self._kept.items()) if score is not None)
        ranked = [name for *_, name in scored] + [name for name, score in reversed(self._kept.items()) if score is None]
        for name in ranked[keep:]:
            del self._kept[name]
        return ranked[keep:]

    def _write(self, step: int, last: bytes, twins: list[str], twin: bytes, dropped: list[str]) -> None:
        try:
            self._sync_logs()  # `last` counts their lines
            self.directory.write(self.directory.checkpoint("last"), checkpoints.with_checksum(last))
            self._write_twins(twins, twin, dropped)
        except Failure as failure:
            raise Failure(f"Saving step {step:,}: {failure}") from failure

    def _write_twins(self, names: list[str], content: bytes, dropped: list[str]) -> None:
        content = checkpoints.with_checksum(content)
        for name in names:
            self.directory.write(self.directory.checkpoint(name), content)
        for name in set(dropped).intersection(self.directory.checkpoints()) if dropped else ():
            with suppress(OSError):
                self.directory.checkpoint(name).unlink()
