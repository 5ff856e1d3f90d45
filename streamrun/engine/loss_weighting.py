"""What training minimises: each loss, divided by its own count and then weighted."""

from collections.abc import Mapping

import torch
from torch import Tensor

from streamrun.config.values import Ramp
from streamrun.errors import Mistake
from streamrun.graph.declaration import LOSS
from streamrun.graph.graph import Graph
from streamrun.graph.values import Loss


class LossWeighting:
    """A loss's weight is a number, a ramp over the run, or learned."""

    def __init__(self, graph: Graph) -> None:
        settings = {node.name: node.common.loss_weight for node in graph.having(LOSS)}
        self.names = [name for name, weight in settings.items() if weight != 0]
        if not self.names:
            raise Mistake("there is no loss to train on. Add one, such as cross_entropy or mse.")
        self.ramps = {name: weight for name, weight in settings.items() if isinstance(weight, Ramp)}
        for name, ramp in self.ramps.items():
            if min(ramp.start, ramp.end) < 0:
                raise Mistake(graph.nodes[name].problem("should stay at 0 or above.", "loss_weight"))
        # In tensors, so that a replayed step sees a ramp move.
        self._weights = {
            name: torch.tensor(weight if isinstance(weight, float) else 1.0, device=graph.device)
            for name, weight in settings.items()
        }
        # A learned weight is exp(-s), and s / 2 is added to the loss so that it does not fall to zero.
        self.log_variances = {
            name: torch.zeros((), device=graph.device, requires_grad=True)
            for name, weight in settings.items()
            if weight == "learned"
        }

    def prepare(self, step: int, epoch: float) -> None:
        for name, ramp in self.ramps.items():
            self._weights[name].fill_(ramp.at(step, epoch))

    def factors(self, losses: Mapping[str, Loss], world_size: int) -> dict[str, Tensor]:
        """What each rank multiplies its total of a loss by, so that the ranks' mean gradient is the objective's."""
        factors = {name: self._factor(name, loss).detach() for name, loss in losses.items()}
        if world_size > 1:
            return {name: factor * world_size for name, factor in factors.items()}
        return factors

    def objective(self, losses: Mapping[str, Loss]) -> Tensor:
        """The weighted sum of whole losses. It has a gradient for the learned weights."""
        terms = []
        for name, loss in losses.items():
            terms.append(loss.total.sum() * self._factor(name, loss))
            if name in self.log_variances:
                terms.append(self.log_variances[name] / 2 * (loss.count > 0))
        return torch.stack(terms).sum()

    def backward(self, losses: Mapping[str, Loss]) -> None:
        """Gives the learned weights their gradients. The losses are summed over the ranks, so all get the same."""
        learned = {name: loss for name, loss in losses.items() if name in self.log_variances}
        if learned:
            self.objective(learned).backward()

    def _factor(self, name: str, loss: Loss) -> Tensor:
        weight = self.log_variances[name].neg().exp() if name in self.log_variances else self._weights[name]
        # A total of no rows has no gradient, so any finite factor will do.
        count = loss.count.clamp(min=1e-12) if isinstance(loss.count, Tensor) else loss.count or 1
        return weight / count
