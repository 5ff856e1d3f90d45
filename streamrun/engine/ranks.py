"""Several processes that share each batch. With one, every method does nothing."""

from typing import Any

import torch
from torch import Tensor, distributed

from streamrun.engine.optimizer import Gradients
from streamrun.graph.values import Loss


class Ranks:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def share(self, tensors: list[Tensor]) -> None:
        """Gives every rank the leader's values."""
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(tensor, 0)

    def sum_losses(self, losses: dict[str, Loss], names: list[str], device: torch.device) -> dict[str, Loss]:
        """Each loss over the whole batch. One that no rank has rows for stays absent."""
        if self.size == 1:
            return losses
        table = torch.zeros(len(names), 3, device=device)
        for row, name in zip(table, names, strict=True):
            if name in losses:
                row[0], row[1], row[2] = losses[name].total.sum(), losses[name].count, 1
        distributed.all_reduce(table)
        return {name: Loss(row[0], row[1]) for row, name in zip(table, names, strict=True) if row[2]}

    def sum_gradients(self, gradients: Gradients, weights: list[Tensor]) -> Gradients:
        """A gradient that no rank has stays None."""
        if self.size == 1:
            return gradients
        parts = [
            w.new_zeros(w.numel()) if g is None else g.reshape(-1) for g, w in zip(gradients, weights, strict=True)
        ]
        flat = torch.cat([*parts, weights[0].new_tensor([g is not None for g in gradients])])
        distributed.all_reduce(flat)
        *sums, present = flat.split([*(weight.numel() for weight in weights), len(weights)])
        return [s.view(w.shape) if p else None for s, w, p in zip(sums, weights, present.tolist(), strict=True)]
