"""What training minimises: each loss, divided by its own count and then weighted."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from streamrun.config.values import Ramp
from streamrun.errors import Mistake
from streamrun.graph.declaration import LOSS
from streamrun.graph.graph import Graph
from streamrun.graph.values import Loss


class Objective:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        settings = {node.name: node.common.loss_weight for node in graph.having(LOSS)}
        self.names = [name for name, weight in settings.items() if weight != 0]
        self.ramps = {name: weight for name, weight in settings.items() if isinstance(weight, Ramp)}
        for name, ramp in self.ramps.items():
            if min(ramp.start, ramp.end) < 0:
                raise Mistake(graph.nodes[name].problem("should stay at 0 or above.", "loss_weight"))
        self.weights = {
            name: torch.tensor(weight if isinstance(weight, float) else 1.0, device=graph.device)
            for name, weight in settings.items()
        }
        # A learned weight is exp(-s), and s / 2 is added to the loss so that it does not fall to zero.
        self.log_variances = {
            name: torch.zeros((), device=graph.device, requires_grad=True)
            for name, weight in settings.items()
            if weight == "learned"
        }

    def weight_groups(self) -> list[dict[str, Any]]:
        """The optimizer's groups: one for each learning rate, and the learned loss weights last."""
        if not self.names:
            raise Mistake("there is no loss to train on. Add one, such as cross_entropy or mse.")
        by_rate: dict[float | None, list[Tensor]] = {None: []}
        seen: set[int] = set()
        for node in self.graph.nodes.values():
            for weight in node.weights:
                if weight.requires_grad and id(weight) not in seen:
                    seen.add(id(weight))
                    by_rate.setdefault(node.common.lr, []).append(weight)
        if not seen:
            raise Mistake("there are no weights to train: no component has any that are not frozen.")
        groups = [{"params": own} | ({"lr": rate} if rate else {}) for rate, own in by_rate.items() if own]
        return groups + [{"params": list(self.log_variances.values()), "weight_decay": 0.0}] * bool(self.log_variances)

    def prepare(self, step: int, epoch: float) -> None:
        for name, ramp in self.ramps.items():
            self.weights[name].fill_(ramp.at(step, epoch))

    def factor(self, name: str, count: Tensor | int) -> Tensor:
        """What a loss's total is multiplied by."""
        weight = self.log_variances[name].detach().neg().exp() if name in self.log_variances else self.weights[name]
        # A total of no rows has no gradient, so any finite factor will do.
        return weight / (count.clamp(min=1e-12) if isinstance(count, Tensor) else (count or 1))

    def own_gradients(self, losses: Mapping[str, Loss]) -> list[Tensor | None]:
        return [
            (0.5 - self._weighted(name, losses[name])) * (losses[name].count > 0) if name in losses else None
            for name in self.log_variances
        ]

    def value(self, losses: Mapping[str, Loss]) -> Tensor:
        own = [s.detach() / 2 * (losses[name].count > 0) for name, s in self.log_variances.items() if name in losses]
        return torch.stack([*(self._weighted(name, loss) for name, loss in losses.items()), *own]).sum()

    def _weighted(self, name: str, loss: Loss) -> Tensor:
        return loss.total.sum() * self.factor(name, loss.count)
