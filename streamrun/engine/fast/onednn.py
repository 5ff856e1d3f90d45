"""Large matrix products through oneDNN, on the processors where that is faster than torch's usual library."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from streamrun.components.models.layers import FunctionalLinear
from streamrun.graph.tracing import on_cpu

_FEWEST_PRODUCTS = 4e6  # a smaller matrix product gains less than the call costs
_NARROWEST = 32


def attach(model: nn.Module) -> None:
    """Gives plain linear layers another `forward`. Their class stays, and hooks on them fire as before."""
    if not is_faster_here():
        return
    for module in model.modules():
        if "forward" in vars(module):
            continue
        if type(module) is nn.Linear and min(module.weight.shape) >= _NARROWEST:
            module.forward = functools.partial(_layer_forward, module)  # type: ignore[method-assign]
        elif type(module) is FunctionalLinear:
            module.forward = linear  # type: ignore[method-assign]


@functools.cache
def is_faster_here() -> bool:
    """On AMD's processors oneDNN is up to twice as fast, and on Intel's a fifth slower."""
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return "AMD" in capabilities.get("cpu_name", "") and agrees_with_torch()


def agrees_with_torch() -> bool:
    x, weight, bias = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3), torch.arange(4.0)
    try:
        return _product(x, weight, bias).equal(nn.functional.linear(x, weight, bias))
    except (AttributeError, RuntimeError, TypeError):
        return False


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    if not _suits(x, weight):
        return nn.functional.linear(x, weight, bias)
    result: Tensor = _Linear.apply(x.flatten(0, -2).contiguous(), weight, bias)
    return result if x.ndim == 2 else result.unflatten(0, x.shape[:-1])


def _layer_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


def _suits(x: Tensor, weight: Tensor) -> bool:
    if type(x) is not Tensor or not on_cpu(x) or x.ndim < 2 or x.layout != torch.strided or x.is_nested:
        return False
    is_large = x.numel() * weight.shape[0] >= _FEWEST_PRODUCTS and min(weight.shape) >= _NARROWEST
    is_plain = type(weight) in (Tensor, nn.Parameter) and x.dtype == weight.dtype == torch.float32
    is_transformed = torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active()
    return is_large and is_plain and x.shape[-1] == weight.shape[1] and not is_transformed


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        # A gradient that will itself be differentiated, as in a gradient penalty, needs torch's own product.
        product = nn.functional.linear if torch.is_grad_enabled() else _product
        of_x = product(gradient, weight.t()) if wants_x else None
        of_weight = None
        if wants_weight and weight.shape[0] > weight.shape[1]:  # the first argument is copied: give it the narrower
            of_weight = product(x.t(), gradient.t()).t()
        elif wants_weight:
            of_weight = product(gradient.t(), x.t())
        return of_x, of_weight, gradient.sum(0) if wants_bias else None
