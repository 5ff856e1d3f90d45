"""One optimizer step, tensors in and tensors out. A GPU replays all of it, and a CPU the part up to the gradients."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from streamrun.config.training import Training
from streamrun.engine.device import is_host, precision
from streamrun.engine.distributed import Distributed
from streamrun.engine.fast.replay import Fed
from streamrun.engine.loss_weighting import Objective
from streamrun.engine.metrics import MetricAccumulator
from streamrun.engine.optim import Gradients, Optimizer
from streamrun.graph import kernels
from streamrun.graph.declaration import LOSS, METRIC
from streamrun.graph.graph import Graph
from streamrun.graph.model import Program
from streamrun.graph.node import Node
from streamrun.graph.routing import Routes
from streamrun.graph.values import Gathered, Loss
from streamrun.loader.encoded_split import EncodedSplit


class Derived(NamedTuple):
    """All that a step's batches give, before anything is changed by it."""

    gradients: Gradients
    losses: dict[str, Loss]
    routes: Routes  # of the last batch
    results: list[tuple[str, list[Any]]]  # of the losses and metrics, for each batch
    held: list[tuple[str, list[Tensor]]]  # the inputs of the metrics that wait


class NotFinite(Exception):
    """A loss or a gradient is NaN or infinite. The weights have not been touched."""

    def __init__(self, routes: Routes, gradients: Gradients) -> None:
        super().__init__()
        self.routes, self.gradients = routes, gradients


class Step:
    def __init__(
        self, store: EncodedSplit, objective: Objective, optimizer: Optimizer, training: Training, ranks: Distributed
    ) -> None:
        graph = store.graph
        self.store, self.objective, self.optimizer, self.training, self.ranks = (
            store,
            objective,
            optimizer,
            training,
            ranks,
        )
        # A metric that needs a whole split at once is left to validation.
        self.accumulator = MetricAccumulator(
            (n for n in graph.having(LOSS, METRIC) if n.declaration.returns is not Gathered), graph.device
        )
        self._held = [node for node in self.accumulator.nodes.values() if _can_wait(node, graph)]
        computed = [name for node in self.accumulator.nodes.values() for name in _streams_for(node, node in self._held)]
        self.program = Program(graph, computed, store.stored)
        self.precision = precision(training, graph.device)
        self.model_weights = tuple(optimizer.weights[: len(optimizer.weights) - len(objective.log_variances)])
        # With `deferred`, nothing is read back: a bad step and all after it are skipped, and counted in `skipped`.
        self.deferred = not is_host(graph.device)
        self.broken, self.skipped, self._one = (torch.full((), n, device=graph.device) for n in (0.0, 0.0, 1.0))
        self.derive: Callable[[Fed], Derived] = self._derive  # on a CPU, a replay may stand in for it

    def __call__(self, batches: Fed) -> dict[str, Loss]:
        """Returns each loss over all the batches."""
        gradients, losses, routes, results, held = self.derive(batches)
        for name, result in results:
            self.accumulator.add(name, result)
        for name, inputs in held:
            self.accumulator.hold(name, inputs)
        if self.deferred:
            self.skipped.add_(self.broken)
        elif self.broken.item():
            raise NotFinite(routes, gradients)
        self.optimizer.apply(
            self._clipped(gradients), self.broken if self.deferred else None, lambda: self._again(batches)
        )
        return losses

    def _derive(self, batches: Fed) -> Derived:
        derived = self._gradients(batches)
        totals = [loss.total for loss in derived.losses.values()]
        if checked := [gradient for gradient in derived.gradients if gradient is not None] + totals:
            kernels.flag_non_finite(checked, self.broken, self._one)
        return derived

    def _gradients(self, batches: Fed) -> Derived:
        """A loss's count is known only after the last batch, so the earlier ones bank a gradient for each loss."""
        losses: dict[str, Loss] = {}
        banked: dict[str, Gradients] = {}
        results, held = [], []
        for number, (layout, fed) in enumerate(batches, 1):
            streams = self.store.streams(layout, fed)
            with self.precision:
                routes = self.program.run(streams, layout.counts)
            results += [(name, _detached(streams[name])) for name in self.accumulator.nodes if name in streams]
            for node in self._held if streams else ():
                if inputs := routes.shared_rows(node.sources, node.cover):
                    held.append((node.name, _detached(inputs)))
            live = {}
            for name in self.objective.names:
                if (loss := streams.get(name)) is not None:
                    total, count, before = loss.total.detach().float(), loss.count, losses.get(name)
                    losses[name] = Loss(total + before.total, count + before.count) if before else Loss(total, count)
                    if loss.total.requires_grad:
                        live[name] = loss.total
            if number < len(batches):
                for index, name in enumerate(live, 1):
                    own = self._backward([live[name]], [self._one], keep=index < len(live))
                    banked[name] = _plus(banked[name], own) if name in banked else own
        gradients, losses = self._weighted(live, banked, losses)
        gradients = self.optimizer.laid_out([*gradients, *self.objective.own_gradients(losses)])
        return Derived(gradients, losses, routes, results, held)

    def _weighted(
        self, live: dict[str, Tensor], banked: dict[str, Gradients], losses: dict[str, Loss]
    ) -> tuple[Gradients, dict[str, Loss]]:
        """The objective's gradient and the losses, over all batches and ranks. `live` has the last batch's totals."""
        names = self.objective.names
        if self.ranks.size > 1 and len(names) == 1:
            # One loss can be divided by its count afterwards, so the ranks meet only once.
            gradients = self._backward(list(live.values()), [self._one] * len(live))
            gradients = _plus(gradients, banked[names[0]]) if banked else gradients
            gradients, losses = self.ranks.sum_both(gradients, self.model_weights, losses, names)
            factor = self.objective.factor(names[0], losses[names[0]].count if losses else 0)
            return [None if g is None else g.mul_(factor) for g in gradients], losses
        losses = self.ranks.sum_losses(losses, names, self._one.device)
        factors = {name: self.objective.factor(name, loss.count) for name, loss in losses.items()}
        gradients = self._backward(list(live.values()), [factors[name] for name in live])
        for name, own in banked.items():
            gradients = _plus(gradients, [None if g is None else g * factors[name] for g in own])
        return self.ranks.sum_gradients(gradients, self.model_weights), losses

    def _backward(self, totals: list[Tensor], factors: list[Tensor], keep: bool = False) -> Gradients:
        if not totals:
            return [None] * len(self.model_weights)
        seeds = [f.expand(total.shape) if total.ndim else f for f, total in zip(factors, totals, strict=True)]
        return kernels.gradients(totals, seeds, self.model_weights, keep)

    def _clipped(self, gradients: Gradients) -> Gradients:
        """Never in place: autograd may hand two weights the same tensor."""
        if limit := self.training.clip_value:
            gradients = [None if g is None else g.clamp(-limit, limit) for g in gradients]
        if (limit := self.training.clip_norm) and (present := [g for g in gradients if g is not None]):
            scale = (limit / (torch.nn.utils.get_total_norm(present) + 1e-6)).clamp(max=1.0)
            gradients = [None if g is None else g * scale for g in gradients]
        return gradients

    def _again(self, batches: Fed) -> tuple[Gradients, Any]:
        gradients, losses, *_ = self._gradients(batches)
        return self._clipped(gradients), self.objective.value(losses)


def _can_wait(node: Node, graph: Graph) -> bool:
    """On a CPU each call costs more than a small metric's work, so it runs on many batches' inputs at once."""
    specs = [graph.specs[name] for name in node.sources]
    is_small = all(not spec.is_sequence and math.prod(spec.item_shape) <= 256 for spec in specs)
    is_plain = not (node.weights or node.declaration.covers_any or getattr(node.instance, "compares_rows", False))
    return is_host(graph.device) and node.role == METRIC and is_small and is_plain


def _streams_for(node: Node, held: bool) -> list[str]:
    return [*node.sources, *node.cover.masks] if held else [node.name]


def _plus(first: Gradients, second: Gradients) -> Gradients:
    return [b if a is None else a if b is None else a + b for a, b in zip(first, second, strict=True)]


def _detached(parts: Iterable[Any]) -> list[Any]:
    return [part.detach() if isinstance(part, Tensor) and part.requires_grad else part for part in parts]
