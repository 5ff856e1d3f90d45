"""One training step: for each phase, forward, backward, clip and update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from streamrun.config.training import Training
from streamrun.engine.accumulation import GradientBank, densify
from streamrun.engine.device import precision
from streamrun.engine.diagnosis import NotFinite
from streamrun.engine.loss_weighting import LossWeighting
from streamrun.engine.metrics import MetricAccumulator
from streamrun.engine.optim import needs_closure, parameters_of
from streamrun.engine.schedule import Schedule
from streamrun.engine.strategies import Strategy
from streamrun.graph.values import Loss
from streamrun.loader.batch_sampler import Batch
from streamrun.loader.encoded_split import EncodedSplit, MicroBatch


class StepOutput(NamedTuple):
    losses: dict[str, Loss]  # over all micro-batches and ranks, detached
    streams: dict[str, Any]  # of the last micro-batch


@dataclass(eq=False)
class Phase:
    """Some losses, and the optimizer that lowers them."""

    strategy: Strategy  # runs the model, in one process or as one of several ranks
    data: EncodedSplit
    weighting: LossWeighting
    optimizer: torch.optim.Optimizer
    schedule: Schedule
    metrics: MetricAccumulator
    settings: Training

    def __post_init__(self) -> None:
        self.parameters = parameters_of(self.optimizer)
        self.all_finite: Callable[[list[Tensor]], bool] = _all_finite  # `engine.fast` has a quicker one
        self._needs_closure = needs_closure(self.optimizer)
        self._autocast = precision(self.settings, self.data.graph.device)

    def run(self, micro_batches: Sequence[MicroBatch]) -> dict[str, Loss]:
        output = self.forward_backward(micro_batches)
        self._require_finite(output, micro_batches[-1])
        if self._needs_closure:
            self.optimizer.step(lambda: self._closure(micro_batches))
        else:
            self.update()
        return output.losses

    def forward_backward(self, micro_batches: Sequence[MicroBatch], track_metrics: bool = True) -> StepOutput:
        """Leaves the gradient of the weighted losses in `.grad`.

        A loss is divided by its count over all micro-batches and ranks, which is known only after the last forward
        pass. So the earlier ones bank a gradient for each loss, to be weighted then.
        """
        self.optimizer.zero_grad()
        bank, losses = GradientBank(self.parameters), dict[str, Loss]()
        for number, micro_batch in enumerate(micro_batches, 1):
            is_last = number == len(micro_batches)
            inputs = self.data.streams(micro_batch)
            with self._autocast:
                streams = self.strategy.forward(inputs, list(self.metrics.nodes), micro_batch.layout.counts, is_last)
            if track_metrics:
                self.metrics.add_all(streams)
            own = {name: streams[name] for name in self.weighting.names if name in streams}
            _add_losses(losses, own)
            totals = {name: _summed(loss.total) for name, loss in own.items() if loss.total.requires_grad}
            if not is_last:
                bank.deposit(totals)

        losses = self.strategy.sum_losses(losses)
        factors = self.weighting.factors(losses, self.strategy.world_size)
        bank.withdraw(factors)
        self.strategy.backward([total * factors[name] for name, total in totals.items()])
        self.weighting.backward(losses)
        densify(self.parameters)
        return StepOutput(losses, streams)

    def update(self) -> None:
        self._clip()
        if isinstance(self.optimizer, torch.optim.SparseAdam):
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.to_sparse(min(1, parameter.ndim))
        self.optimizer.step()

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def _clip(self) -> None:
        if not (self.settings.clip_value or self.settings.clip_norm) or not self.gradients():
            return
        if self.settings.clip_value:
            nn.utils.clip_grad_value_(self.parameters, self.settings.clip_value)
        if self.settings.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.settings.clip_norm)

    def _closure(self, micro_batches: Sequence[MicroBatch]) -> Any:
        """For a line search, such as that of L-BFGS."""
        losses = self.forward_backward(micro_batches, track_metrics=False).losses
        self._clip()
        return self.weighting.objective(losses).detach()

    def _require_finite(self, output: StepOutput, last: MicroBatch) -> None:
        tensors = [*self.gradients(), *(loss.total for loss in output.losses.values())]
        if tensors and not self.all_finite(tensors):
            raise NotFinite(self.data.graph.routes(output.streams, last.layout.counts), list(output.losses))


class TrainStep(Protocol):
    def __call__(self, batches: Sequence[Batch]) -> dict[str, Loss]:
        """Trains on the batches of one step, and returns its losses."""

    def synchronize(self) -> None:
        """Waits for the steps so far, and raises if one of them failed."""


class PlainStep:
    """Runs the phases in turn on the same batches."""

    def __init__(self, phases: Sequence[Phase], data: EncodedSplit) -> None:
        self.phases, self.data = phases, data

    def __call__(self, batches: Sequence[Batch]) -> dict[str, Loss]:
        micro_batches = [self.data.feed(batch).to(self.data.graph.device) for batch in batches]
        losses: dict[str, Loss] = {}
        for phase in self.phases:
            losses |= phase.run(micro_batches)
        return losses

    def synchronize(self) -> None:
        """Each step has been checked as it ran."""


def _all_finite(tensors: list[Tensor]) -> bool:
    """A sum is NaN or infinite if any of its terms is, and is quicker than a look at each."""
    return bool(torch.stack([tensor.sum(dtype=torch.float32) for tensor in tensors]).isfinite().all())


def _add_losses(sums: dict[str, Loss], losses: dict[str, Loss]) -> None:
    for name, loss in losses.items():
        total, count = loss.total.detach().float(), loss.count
        if name in sums:
            total, count = total + sums[name].total, count + sums[name].count
        sums[name] = Loss(total, count)


def _summed(total: Tensor) -> Tensor:
    return total.sum() if total.ndim else total
