"""Losses and metrics as sums and counts, divided at the end, so that batching never changes a score."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from streamrun.config.values import Ramp
from streamrun.graph.declaration import LOSS
from streamrun.graph.node import Node
from streamrun.graph.values import Gathered


@dataclass
class Scores:
    """One pass over a split. A value is None where no row counted."""

    rows: int = 0
    seconds: float = 0.0
    values: dict[str, float | None] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    covered: dict[str, int] = field(default_factory=dict)  # the rows that each could have counted
    objective: float | None = None  # the weighted sum of the losses, in the units that training sees
    tables: dict[str, pa.Table] = field(default_factory=dict)


class Tally:
    """A key is a component's name or, in a breakdown, `component/group`."""

    def __init__(self, nodes: Iterable[Node], device: torch.device) -> None:
        self.nodes, self.device = {node.name: node for node in nodes}, device
        self.sums: dict[str, list[Tensor]] = {}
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
        total, count = result
        if (sums := self.sums.get(key)) is None:
            shapes = (getattr(part, "shape", ()) for part in result)
            sums = self.sums[key] = [torch.zeros(shape, dtype=torch.float64, device=self.device) for shape in shapes]
        sums[0].add_(total.detach() if total.requires_grad else total)
        sums[1].add_(count)

    def clear(self) -> None:
        for sums in self.sums.values():
            for tensor in sums:
                tensor.zero_()  # in place: a captured graph keeps adding to these
        self.gathered.clear()

    def state(self) -> dict[str, Any]:
        sums = {key: [tensor.cpu().clone() for tensor in sums] for key, sums in self.sums.items()}
        return {"sums": sums, "gathered": self.gathered}

    def absorb(self, state: dict[str, Any]) -> None:
        for key, sums in state["sums"].items():
            self.add(key, [tensor.to(self.device) for tensor in sums])
        for key, items in state["gathered"].items():
            self.gathered.setdefault(key, []).extend(items)

    def scores(self, with_tables: bool = False) -> Scores:
        scores = Scores(values=dict.fromkeys(self.nodes))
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

    def _finish(self, scores: Scores, key: str, parts: Any, mean: float | None, with_tables: bool) -> None:
        instance = self.nodes[key.partition("/")[0]].instance
        value = instance.finish(*parts) if hasattr(instance, "finish") else mean
        scores.values[key] = None if value is None else float(value)
        if with_tables and key in self.nodes and hasattr(instance, "tables"):
            scores.tables |= {f"{key}.{name}": table for name, table in instance.tables(*parts).items()}


def final_weight(loss: Node) -> float:
    """Validations are compared under one set of weights: where a schedule ends, and 1 for a learned weight."""
    weight = loss.common.loss_weight
    return weight.end if isinstance(weight, Ramp) else 1.0 if isinstance(weight, str) else weight
