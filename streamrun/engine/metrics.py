"""Losses and metrics as sums and counts, divided at the end, so that batching never changes a score."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from streamrun.config.values import Ramp
from streamrun.graph.declaration import LOSS
from streamrun.graph.node import Node
from streamrun.graph.values import Gathered


@dataclass
class Metrics:
    """One pass over a split. A value is None where no row counted."""

    rows: int = 0
    seconds: float = 0.0
    values: dict[str, float | None] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    covered: dict[str, int] = field(default_factory=dict)  # the rows that each could have counted
    objective: float | None = None  # the weighted sum of the losses, in the units that training sees
    tables: dict[str, pa.Table] = field(default_factory=dict)
    # Set where they are reported in a run:
    split: str = ""
    epoch: int = 0
    step: int = 0

    def of(self, split: str, epoch: int, step: int) -> "Metrics":
        return replace(self, split=split, epoch=epoch, step=step)

    def describe(self) -> str:
        """In one line. A score that left rows out says how many it counted."""
        parts = []
        for name, value in self.values.items():
            if "/" in name:
                continue
            text = f"{name} empty" if value is None else f"{name} {value:#.4g}"
            counted, covered = self.counts.get(name, 0), self.covered.get(name, 0)
            parts.append(f"{text} ({counted:,.0f} of {covered:,} rows)" if 0 < counted < covered else text)
        return ", ".join(parts)


class MetricAccumulator:
    """A key is a component's name or, in a breakdown, `component/group`."""

    def __init__(self, nodes: Iterable[Node], device: torch.device) -> None:
        self.nodes, self.device = {node.name: node for node in nodes}, device
        self.sums: dict[str, list[Tensor]] = {}  # a total and a count, in float64
        self.gathered: dict[str, list[tuple[Any, ...]]] = {}

    def add_all(self, streams: Mapping[str, Any]) -> None:
        for name in self.nodes:
            if name in streams:
                self.add(name, streams[name])

    def add(self, key: str, result: Any) -> None:
        if isinstance(result, Gathered):
            items = tuple(item.detach().cpu() if isinstance(item, Tensor) else item for item in result.items)
            self.gathered.setdefault(key, []).append(items)
            return
        if key not in self.sums:
            shapes = [part.shape if isinstance(part, Tensor) else () for part in result]
            self.sums[key] = [torch.zeros(shape, dtype=torch.float64, device=self.device) for shape in shapes]
        for running, part in zip(self.sums[key], result, strict=True):
            running.add_(part.detach() if isinstance(part, Tensor) else part)

    def reset(self) -> None:
        for sums in self.sums.values():
            for running in sums:
                running.zero_()  # in place, since a replayed step keeps adding to these tensors
        self.gathered.clear()

    def state_dict(self) -> dict[str, Any]:
        sums = {key: [part.to("cpu", copy=True) for part in parts] for key, parts in self.sums.items()}
        return {"sums": sums, "gathered": self.gathered}

    @torch.no_grad()
    def merge(self, state: dict[str, Any]) -> None:
        """Adds what another accumulator had: another rank's, or a checkpoint's."""
        for key, sums in state["sums"].items():
            self.add(key, [part.to(self.device) for part in sums])
        for key, items in state["gathered"].items():
            self.gathered.setdefault(key, []).extend(items)
        # A checkpoint of 0.1.0 may hold the inputs of batches that a metric had not yet been computed on.
        for name, batches in state.get("held", {}).items():
            inputs = [torch.cat(parts).to(self.device) for parts in zip(*batches, strict=True)]
            self.add(name, self.nodes[name].call(*inputs))

    def compute(self, with_tables: bool = False) -> Metrics:
        metrics = Metrics(values=dict.fromkeys(self.nodes))
        for key, (total, count) in self.state_dict()["sums"].items():
            metrics.counts[key] = float(count.sum())
            if not metrics.counts[key]:
                continue
            mean = float(total.sum() / count.sum())
            self._finish(metrics, key, (total, count), mean, with_tables)
            node = self.nodes.get(key)
            if node and node.role == LOSS and final_weight(node):
                metrics.objective = (metrics.objective or 0.0) + final_weight(node) * mean
        for key, batches in self.gathered.items():
            self._finish(metrics, key, [_joined(parts) for parts in zip(*batches, strict=True)], None, with_tables)
        return metrics

    def _finish(self, metrics: Metrics, key: str, parts: Any, mean: float | None, with_tables: bool) -> None:
        hooks = self.nodes[key.partition("/")[0]].hooks
        value = hooks.finish(*parts) if hooks.finish else mean
        metrics.values[key] = None if value is None else float(value)
        if with_tables and key in self.nodes and hooks.tables:
            metrics.tables |= {f"{key}.{name}": table for name, table in hooks.tables(*parts).items()}


def final_weight(loss: Node) -> float:
    """Validations are compared under one set of weights: where a ramp ends, and 1 for a learned weight."""
    weight = loss.common.loss_weight
    if isinstance(weight, Ramp):
        return weight.end
    return 1.0 if isinstance(weight, str) else weight


def _joined(parts: tuple[Any, ...]) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else [item for part in parts for item in part]
