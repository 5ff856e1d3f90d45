"""Applies gradients with any torch optimizer. A weight without a gradient stands still, and so does its state."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from streamrun.config.experiment import Experiment
from streamrun.engine import factories
from streamrun.errors import Mistake
from streamrun.graph import kernels
from streamrun.plugins import Catalog

_SET_BY_ENGINE = ("foreach", "fused", "capturable", "differentiable")

Gradients = Sequence[Tensor | None]


def choose_optimizer(experiment: Experiment, catalog: Catalog) -> factories.Choice:
    tree, base = factories.written(experiment, "optimizer"), torch.optim.Optimizer
    name, target = factories.find(tree, "optimizer", factories.classes_in(torch.optim, base), base, catalog, "adam")
    parameters = factories.parameters_of(name, target, _SET_BY_ENGINE)
    options = parameters.read(tree.without(["type"]), "training.optimizer", ["type"])
    return factories.Choice(name, target, parameters, options)


class Optimizer:
    def __init__(self, choice: factories.Choice, groups: list[dict[str, Any]], device: torch.device) -> None:
        self.weights: list[Tensor] = [weight for group in groups for weight in group["params"]]
        accepted = inspect.signature(choice.target).parameters
        is_plain_sgd = choice.target is torch.optim.SGD and not choice.options.get("dampening")
        fuses = is_plain_sgd or choice.target in (torch.optim.Adam, torch.optim.AdamW)
        self.direct = kernels.PRIVATE and choice.target in (torch.optim.Adam, torch.optim.AdamW)
        self.capturable = fuses or "capturable" in accepted
        fuses |= choice.target is torch.optim.Adagrad and device.type == "cpu"
        options = choice.options | ({"fused": True} if fuses else {})
        if device.type == "cuda" and "capturable" in accepted:
            options["capturable"] = True
        try:
            self.torch: Any = kernels.without_compiler(choice.target)(groups, **options)
        except (ValueError, RuntimeError, AssertionError) as error:
            raise Mistake(f"{choice.name} refuses this: {error}") from None
        closure = inspect.signature(self.torch.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is inspect.Parameter.empty
        self.sparse = choice.target is torch.optim.SparseAdam
        self.groups: list[dict[str, Any]] = self.torch.param_groups
        self.rates: list[float] = [group["lr"] for group in self.groups]
        self._rate_tensors: list[Tensor] = []
        self._strides = [weight.stride() for weight in self.weights]
        if self.direct:
            self._prepare_adam(device)
        elif is_plain_sgd and choice.options.get("momentum"):
            # The fused kernel fails where only some weights have had a gradient. Undampened, zero is the same start.
            self.torch.state.update({weight: {"momentum_buffer": torch.zeros_like(weight)} for weight in self.weights})

    def keep_rates_on_device(self) -> None:
        """A replayed graph sees a new learning rate only if it lies in a tensor."""
        self._rate_tensors = [torch.tensor(rate, device=self.weights[0].device) for rate in self.rates]

    def set_rates(self, factor: float) -> None:
        rates = [group["lr"] * factor for group in self.groups]
        if rates != self.rates:
            self.rates = rates
            for tensor, rate in zip(self._rate_tensors, rates, strict=False):
                tensor.fill_(rate)

    def clear_faded_momentum(self) -> None:
        """Without gradients, momentum fades to denormal numbers and stays there, which slows a CPU."""
        for state in self.torch.state.values():
            for key in ("exp_avg", "momentum_buffer"):
                if isinstance(momentum := state.get(key), Tensor) and momentum.is_cpu and not momentum.is_sparse:
                    torch.hardshrink(momentum, 1e-30, out=momentum)

    def laid_out(self, gradients: Gradients) -> list[Tensor | None]:
        """Fused kernels walk memory, so a gradient must lie as its weight does."""
        return [
            gradient
            if gradient is None or gradient.stride() == stride
            else torch.empty_like(weight).copy_(gradient.to_dense())
            for gradient, stride, weight in zip(gradients, self._strides, self.weights, strict=True)
        ]

    def apply(self, gradients: Gradients, skip: Tensor | None, again: Callable[[], tuple[Gradients, Tensor]]) -> None:
        """Where `skip` is 1, fused kernels leave the weights alone. `again` serves a line search."""
        if self.direct:
            return self._apply_adam(gradients, skip)

        def closure() -> Tensor:
            fresh, objective = again()
            self._attach(fresh)
            return objective

        self._attach(gradients)
        self.torch.found_inf = skip
        with self._current_rates():
            self.torch.step(*([closure] if self.needs_closure else []))
        self._attach([None] * len(self.weights))

    def state(self) -> list[dict[str, Any]]:
        return [dict(self.torch.state.get(weight, {})) for weight in self.weights]

    def load(self, states: list[dict[str, Any]]) -> None:
        if not self.direct:
            self.torch.load_state_dict(self.torch.state_dict() | {"state": {i: s for i, s in enumerate(states) if s}})
            self.groups = self.torch.param_groups  # loading replaces them with copies
        for weight, state in zip(self.weights, states, strict=True):
            for key, value in state.items():
                own = self.torch.state[weight]
                if self.direct:
                    own[key].copy_(value)
                elif isinstance(value, Tensor) and value.shape == weight.shape and not weight.is_contiguous():
                    # A checkpoint's tensors are contiguous, and fused kernels need them to lie as the weight does.
                    own[key] = torch.empty_like(weight, dtype=own[key].dtype).copy_(value)

    def _attach(self, gradients: Gradients) -> None:
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = (
                gradient.to_sparse(min(1, gradient.ndim)) if self.sparse and gradient is not None else gradient
            )

    @contextmanager
    def _current_rates(self) -> Iterator[None]:
        """A scheduler owns each group's `lr`. The rate in force, warm-up included, stands there only during a step."""
        scheduled = [group["lr"] for group in self.groups]
        for group, rate in zip(self.groups, self._rate_tensors or self.rates, strict=True):
            group["lr"] = rate
        try:
            yield
        finally:
            for group, rate in zip(self.groups, scheduled, strict=True):
                group["lr"] = rate

    def _prepare_adam(self, device: torch.device) -> None:
        self._steps = torch.zeros(len(self.weights), device=device)
        self._ones = torch.ones_like(self._steps)
        steps = iter(self._steps.unbind())
        self._lists = []
        for group in self.groups:
            moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
            states = [{"step": next(steps)} | {key: torch.zeros_like(w) for key in moments} for w in group["params"]]
            self.torch.state.update(zip(group["params"], states, strict=True))
            keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
            detached = [weight.detach() for weight in group["params"]]
            self._lists.append([detached, *([state[key] for state in states if key in state] for key in keys)])

    def _apply_adam(self, gradients: Gradients, skip: Tensor | None) -> None:
        everyone = type(None) not in map(type, gradients)
        if everyone:
            self._steps.add_(self._ones)
        start = 0
        rates: list[Any] = self._rate_tensors or self.rates
        for group, lists, rate in zip(self.groups, self._lists, rates, strict=True):
            own: Any = gradients[start : (start := start + len(lists[0]))]
            lists = [lists[0], own, *lists[1:]]
            if not everyone:
                lists = [[item for item, g in zip(items, own, strict=False) if g is not None] for items in lists]
                for step in lists[-1]:
                    step.add_(1)
            if lists[0]:
                kernels.adam(group, lists, rate, skip)
