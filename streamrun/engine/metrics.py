"""Losses and metrics as sums and counts, divided at the end, so that batching never changes a score."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from streamrun.config.values import Ramp
from streamrun.engine.device import is_host
from streamrun.graph.declaration import LOSS
from streamrun.graph.model import ComponentError
from streamrun.graph.node import Node
from streamrun.graph.values import Gathered

HELD_ROWS = 4096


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


class MetricAccumulator:
    """A key is a component's name or, in a breakdown, `component/group`."""

    def __init__(self, nodes: Iterable[Node], device: torch.device) -> None:
        self.nodes, self.device = {node.name: node for node in nodes}, device
        self.sums: dict[str, list[Any]] = {}  # float64 tensors or, for single numbers on a CPU, Python's floats
        self.gathered: dict[str, list[tuple[Any, ...]]] = {}
        self.held: dict[str, list[list[Tensor]]] = {}
        self._on_host = is_host(device)

    def add_all(self, streams: Mapping[str, Any]) -> None:
        for name in self.nodes:
            if name in streams:
                self.add(name, streams[name])

    def add(self, key: str, result: Any) -> None:
        if isinstance(result, Gathered):
            items = tuple(item.detach().cpu() if isinstance(item, Tensor) else item for item in result.items)
            self.gathered.setdefault(key, []).append(items)
            return
        if (sums := self.sums.get(key)) is None:
            sums = self.sums[key] = [self._zeros(getattr(part, "shape", ())) for part in result]
        for index, part in enumerate(result):
            if isinstance(part, Tensor):
                part = part.item() if type(sums[index]) is float else part.detach()
            sums[index] += part

    def hold(self, name: str, inputs: list[Any]) -> None:
        """Keeps a metric's inputs until there are enough to be worth a call."""
        held = self.held.setdefault(name, [])
        held.append([tensor.clone() for tensor in inputs])  # a replay overwrites them
        if len(held) * inputs[0].shape[0] >= HELD_ROWS:
            self._release(name)

    def clear(self) -> None:
        for sums in self.sums.values():
            # In place: a captured graph keeps adding to these tensors.
            sums[:] = [part.zero_() if isinstance(part, Tensor) else 0.0 for part in sums]
        self.gathered.clear()
        self.held.clear()

    def state(self) -> dict[str, Any]:
        """Held inputs are saved as they are, so that a checkpoint does not change the order of any sum."""
        sums = {
            key: [torch.as_tensor(part, dtype=torch.float64).to("cpu", copy=True) for part in parts]
            for key, parts in self.sums.items()
        }
        held = {name: list(held) for name, held in self.held.items()}
        return {"sums": sums, "gathered": self.gathered, "held": held}

    def absorb(self, state: dict[str, Any]) -> None:
        for key, sums in state["sums"].items():
            self.add(key, [tensor.to(self.device) for tensor in sums])
        for key, items in state["gathered"].items():
            self.gathered.setdefault(key, []).extend(items)
        for name, held in state["held"].items():
            self.held.setdefault(name, []).extend([tensor.to(self.device) for tensor in inputs] for inputs in held)

    def _zeros(self, shape: tuple[int, ...]) -> Tensor | float:
        return 0.0 if self._on_host and not shape else torch.zeros(shape, dtype=torch.float64, device=self.device)

    @torch.no_grad()
    def _release(self, name: str) -> None:
        node = self.nodes[name]
        assert node.call
        try:
            self.add(name, node.call(*map(torch.cat, zip(*self.held.pop(name), strict=True))))
        except Exception as error:
            raise ComponentError(node) from error

    def scores(self, with_tables: bool = False) -> Metrics:
        for name in list(self.held):
            self._release(name)
        scores = Metrics(values=dict.fromkeys(self.nodes))
        for key, (total, count) in self.state()["sums"].items():
            scores.counts[key] = float(count.sum())
            if scores.counts[key]:
                node = self.nodes[key.partition("/")[0]]
                mean = float(total.sum() / count.sum())
                self._finish(scores, key, (total, count), mean, with_tables)
                if node.role == LOSS and key == node.name and final_weight(node):
                    scores.objective = (scores.objective or 0.0) + final_weight(node) * mean
        for key, batches in self.gathered.items():
            joined = [
                torch.cat(parts) if isinstance(parts[0], Tensor) else [item for part in parts for item in part]
                for parts in zip(*batches, strict=True)
            ]
            self._finish(scores, key, joined, None, with_tables)
        return scores

    def _finish(self, scores: Metrics, key: str, parts: Any, mean: float | None, with_tables: bool) -> None:
        instance = self.nodes[key.partition("/")[0]].instance
        value = instance.finish(*parts) if hasattr(instance, "finish") else mean
        scores.values[key] = None if value is None else float(value)
        if with_tables and key in self.nodes and hasattr(instance, "tables"):
            scores.tables |= {f"{key}.{name}": table for name, table in instance.tables(*parts).items()}


def final_weight(loss: Node) -> float:
    """Validations are compared under one set of weights: where a schedule ends, and 1 for a learned weight."""
    weight = loss.common.loss_weight
    return weight.end if isinstance(weight, Ramp) else 1.0 if isinstance(weight, str) else weight
