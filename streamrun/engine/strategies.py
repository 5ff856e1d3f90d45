"""How a step's forward and backward passes run: in one process, or on each of several ranks."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from streamrun.engine.accumulation import densify
from streamrun.engine.distributed import Distributed
from streamrun.graph.model import Model
from streamrun.graph.values import Loss


class Strategy:
    """One process."""

    world_size = 1  # gradients are averaged over so many ranks

    def __init__(self, model: Model) -> None:
        self.model = model

    def start(self) -> None:
        """Called on every rank before the first step."""

    def forward(
        self, inputs: Mapping[str, Any], outputs: Sequence[str], counts: tuple[int, ...], is_last: bool
    ) -> dict[str, Any]:
        """`is_last` says that no other micro-batch follows in this step."""
        streams: dict[str, Any] = self.model(inputs, outputs, counts)
        return streams

    def sum_losses(self, losses: dict[str, Loss]) -> dict[str, Loss]:
        """Each loss over all ranks."""
        return losses

    def backward(self, terms: list[Tensor]) -> None:
        """Adds the gradient of the terms' sum to `.grad`."""
        if terms:
            sum(terms[1:], start=terms[0]).backward()


class DataParallel(Strategy):
    """Each rank runs its share of a batch, and torch's `DistributedDataParallel` averages the gradients."""

    def __init__(self, model: Model, loss_names: Sequence[str], ranks: Distributed, device: torch.device) -> None:
        super().__init__(model)
        self.loss_names, self.ranks, self.device = loss_names, ranks, device
        self.world_size = ranks.size
        self._losses = _TrainedLosses(model, loss_names, device)
        self._ddp: DistributedDataParallel | None = None  # once the ranks have begun training
        self._zero = torch.zeros(())  # from the last forward pass, with a gradient for the anchor

    def start(self) -> None:
        # DDP cannot exchange a sparse gradient that some rank lacks.
        for module in self.model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(lambda own: densify([own]))
        self.ranks.broadcast(self.model.parameters())
        # Buffers stay each rank's own until a validation merges them. Newer versions renamed this argument.
        arguments = inspect.signature(DistributedDataParallel).parameters
        sync_buffers = "forward_sync_buffers" if "forward_sync_buffers" in arguments else "broadcast_buffers"
        options: dict[str, Any] = {sync_buffers: False, "init_sync": False}
        with self.ranks.communicating():
            # Routing leaves components unused. Looking for those also fixes the order of the sums, as resuming needs.
            self._ddp = DistributedDataParallel(
                self._losses, process_group=self.ranks.group, find_unused_parameters=True, **options
            )

    def forward(
        self, inputs: Mapping[str, Any], outputs: Sequence[str], counts: tuple[int, ...], is_last: bool
    ) -> dict[str, Any]:
        if not is_last:  # outside DDP's own forward, a backward pass exchanges nothing
            return super().forward(inputs, outputs, counts, is_last)
        assert self._ddp
        totals, self._zero = self._ddp(inputs, outputs, counts)
        streams, self._losses.streams = self._losses.streams, {}
        return streams | {name: Loss(total, streams[name].count) for name, total in totals.items()}

    def sum_losses(self, losses: dict[str, Loss]) -> dict[str, Loss]:
        """A loss that no rank has rows for stays absent."""
        own = torch.zeros(len(self.loss_names), 3, dtype=torch.float64)
        for row, name in enumerate(self.loss_names):
            if name in losses:
                own[row] = torch.tensor(
                    [float(losses[name].total.sum()), float(losses[name].count), 1], dtype=own.dtype
                )
        sums = zip(self.loss_names, self.ranks.sum(own).tolist(), strict=True)
        return {
            name: Loss(torch.tensor(total, device=self.device), count)
            for name, (total, count, ranks_with_rows) in sums
            if ranks_with_rows
        }

    def backward(self, terms: list[Tensor]) -> None:
        with self.ranks.communicating(runs_users_code=True):
            super().backward([*terms, self._zero])


class _TrainedLosses(nn.Module):
    """What DDP wraps. It expects a gradient from all that is returned, so the other streams are left in `streams`."""

    def __init__(self, model: Model, loss_names: Sequence[str], device: torch.device) -> None:
        super().__init__()
        self.model, self.loss_names = model, loss_names
        self.streams: dict[str, Any] = {}
        # A backward pass starts the exchange. This gives one to a rank that has no rows for any loss.
        self.anchor = nn.Parameter(torch.zeros((), device=device))

    def forward(self, *arguments: Any) -> tuple[dict[str, Tensor], Tensor]:
        self.streams = self.model(*arguments)
        return {name: self.streams[name].total for name in self.loss_names if name in self.streams}, 0 * self.anchor
