"""Torch's own optimizers, quicker to start and fit to be replayed."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from streamrun.engine.callbacks import Callback
from streamrun.engine.trainer import Trainer

_FUSED = (Adam, AdamW, SGD)
_GUARDED_METHODS = ("add_param_group", "state_dict", "load_state_dict")
_FADE_STEPS = 128  # too few for momentum to fall from what is cleared to a denormal


@functools.cache
def without_compiler(chosen: type) -> type:
    """An optimizer's methods import torch's compiler, which takes a second, only to tell it to keep out.

    The subclass also leaves out checks and profiler marks that cost a small model more than its kernels do.
    """
    if chosen not in _FUSED:
        return chosen
    methods = {name: inspect.unwrap(getattr(chosen, name)) for name in _GUARDED_METHODS}
    methods["step"] = torch.no_grad()(inspect.unwrap(chosen.step))
    methods["zero_grad"] = _zero_grad
    methods["_accelerator_graph_capture_health_check"] = lambda self: None  # a fused kernel can always be captured
    subclass = type(chosen.__name__, (chosen,), methods)
    return subclass if _takes_a_right_step(subclass) else chosen


def _zero_grad(optimizer: Optimizer, set_to_none: bool = True) -> None:
    if not set_to_none:
        return Optimizer.zero_grad(optimizer, set_to_none)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def _takes_a_right_step(optimizer_class: type) -> bool:
    """With a gradient of 1 and no decay, the first step of each of these optimizers is the learning rate."""
    weight = torch.zeros(1, requires_grad=True)
    try:
        optimizer = optimizer_class([weight], lr=0.5, weight_decay=0.0, fused=True)
        weight.grad = torch.ones(1)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.load_state_dict(optimizer.state_dict())
    except Exception:
        return False
    return weight.grad is None and abs(weight.item() + 0.5) < 1e-6


class FusedUpdate:
    """Lets a fused optimizer step without the host: its rates lie in tensors, and a flag makes it skip a step."""

    def __init__(self, optimizer: Optimizer, skip: Tensor) -> None:
        self.optimizer, self.skip = optimizer, skip
        dtype = torch.float64 if skip.is_cpu else torch.float32  # as each kernel reads it
        self._rates = [torch.zeros((), dtype=dtype, device=skip.device) for _ in optimizer.param_groups]
        self._groups_seen: list[dict[str, Any]] = [{} for _ in optimizer.param_groups]

    @staticmethod
    def suits(optimizer: Optimizer) -> bool:
        """Not a user's subclass, whose `step` may do more in Python."""
        own_class, base = type(optimizer), type(optimizer).__bases__[0]
        is_torchs = own_class in _FUSED or (base in _FUSED and own_class is without_compiler(base))
        return is_torchs and all(group["fused"] for group in optimizer.param_groups)

    def follow_groups(self) -> bool:
        """Copies new rates into the tensors. Returns whether any other setting has changed, as a schedule may do."""
        has_other_settings = False
        for group, seen, rate in zip(self.optimizer.param_groups, self._groups_seen, self._rates, strict=False):
            if group["lr"] != seen.get("lr"):
                rate.fill_(group["lr"])
                seen["lr"] = group["lr"]
            if group != seen:
                has_other_settings |= "params" in seen
                seen.update(group)
        return has_other_settings

    @contextmanager
    def reading_tensors(self) -> Iterator[None]:
        """Within the block, `optimizer.step()` reads the rates and the flag."""
        groups = self.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        for group, rate in zip(groups, self._rates, strict=False):
            group["lr"] = rate
        self.optimizer.found_inf = self.skip  # type: ignore[attr-defined]
        try:
            yield
        finally:
            del self.optimizer.found_inf  # type: ignore[attr-defined]
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate


class ClearFadedMomentum(Callback):
    """Without gradients, momentum fades to denormal numbers and stays there, which slows a CPU."""

    only_watches = True  # it writes in place, which a replay follows

    def on_step_start(self, trainer: Trainer) -> None:
        if trainer.step % _FADE_STEPS:
            return
        for optimizer in trainer.optimizers:
            for state in optimizer.state.values():
                for momentum in (state.get("exp_avg"), state.get("momentum_buffer")):
                    if isinstance(momentum, Tensor) and momentum.is_cpu and not momentum.is_sparse:
                        torch.hardshrink(momentum, 1e-30, out=momentum)
