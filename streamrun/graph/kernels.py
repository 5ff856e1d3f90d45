"""The only calls into torch's private parts. Each has a public way that it is tested against, and falls back to."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

PRIVATE = (
    all(
        hasattr(torch, name) for name in ("_fused_adam_", "_fused_adamw_", "_amp_foreach_non_finite_check_and_unscale_")
    )
    and hasattr(torch.optim.Optimizer.add_param_group, "__wrapped__")
    and hasattr(torch.autograd.Variable, "_execution_engine")
    and hasattr(torch.ops.aten.mm.default, "_schema")
    and hasattr(torch.utils, "_python_dispatch")
)
ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# On AMD's processors oneDNN is up to twice as fast as torch's usual library, and on Intel's a fifth slower.
IS_AMD = hasattr(torch.cpu, "get_capabilities") and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
ONEDNN_PRODUCTS = 4e6  # a smaller matrix product gains less than the call costs


def without_compiler(optimizer: type) -> type:
    """Making an optimizer imports torch's compiler, which takes a second, only to tell it to keep out."""
    original = getattr(optimizer.add_param_group, "__wrapped__", None)  # type: ignore[attr-defined]
    return type(optimizer.__name__, (optimizer,), {"add_param_group": original}) if PRIVATE and original else optimizer


def adam(group: dict[str, Any], lists: Sequence[list[Tensor]], lr: float | Tensor, skip: Tensor | None) -> None:
    """Adam's fused kernel without its Python wrapper, which takes as long as the kernel on a small model.

    `lists` holds weights, gradients, both moments, the largest second moments, and step counts that include this step.
    """
    kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        *lists,
        lr=lr,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
        found_inf=skip,
    )


def gradients(totals: list[Tensor], seeds: list[Tensor], weights: tuple[Tensor, ...], keep: bool) -> Sequence[Any]:
    """`torch.autograd.grad` without its checks in Python, which import sympy and take a tenth of a small step."""
    if not PRIVATE:
        return torch.autograd.grad(totals, weights, seeds, retain_graph=keep, allow_unused=True)
    engine: Any = torch.autograd.Variable._execution_engine
    found: Sequence[Any] = engine.run_backward(tuple(totals), tuple(seeds), keep, False, weights, True, False)
    return found


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`. Large float32 products go to oneDNN where that is faster."""
    is_large = x.numel() * weight.shape[0] >= ONEDNN_PRODUCTS and min(weight.shape) >= 32
    if (
        is_large
        and PRIVATE
        and ONEDNN
        and IS_AMD
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    ):
        result: Tensor = _OneDnnLinear.apply(x.flatten(0, -2), weight, bias)
        return result if x.ndim == 2 else result.unflatten(0, x.shape[:-1])
    return torch.nn.functional.linear(x, weight, bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return result


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x := x.contiguous(), weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        of_weight = None
        if needs[1]:  # the first argument is copied, so that is the narrower one
            widens = weight.shape[0] > weight.shape[1]
            of_weight = _product(x.t(), gradient.t()).t() if widens else _product(gradient.t(), x.t())
        return _product(gradient, weight.t()) if needs[0] else None, of_weight, gradient.sum(0) if needs[2] else None


def observed_by(observe: Callable[[Any, Any, dict[str, Any], Any], None]) -> AbstractContextManager[Any]:
    """Tells of each kernel that is called within, also by autograd: its arguments and result. Only if `PRIVATE`."""

    class Observing(torch.utils._python_dispatch.TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # which would import it

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            observe(op, args, kwargs or {}, result := op(*args, **kwargs or {}))
            return result

    return Observing()


def writes(op: Any) -> bool:
    """Whether a kernel changes one of its arguments."""
    return bool(op._schema.is_mutable)


@functools.cache
def out_variant(op: Any) -> tuple[Any, list[str]] | None:
    """The kernel's twin that writes straight into given tensors, and the names of those arguments."""
    signature = [(argument.name, argument.type) for argument in op._schema.arguments]
    for twin in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        outs = [argument.name for argument in twin._schema.arguments if argument.is_out]
        ins = [(argument.name, argument.type) for argument in twin._schema.arguments if not argument.is_out]
        if outs and ins == signature and torch.Tag.generated not in twin.tags:
            return twin, outs
    return None


def flag_non_finite(tensors: list[Tensor], flag: Tensor, one: Tensor) -> None:
    """Sets `flag` to 1 if any element is NaN or infinite, and never clears it. Nothing is read back."""
    if flag.is_cpu:  # a sum shows it too, in a quarter of the time
        tensors = [tensor.sum() if tensor.numel() > 2**15 else tensor for tensor in tensors]
    if PRIVATE:
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, flag, one)
    else:
        flag.copy_(torch.where(torch.stack([tensor.isfinite().all() for tensor in tensors]).all(), flag, one))
