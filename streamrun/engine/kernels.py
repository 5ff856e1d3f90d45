"""The only calls into torch's private parts. Each has a public way that it is tested against, and falls back to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

PRIVATE = all(
    hasattr(torch, name) for name in ("_fused_adam_", "_fused_adamw_", "_amp_foreach_non_finite_check_and_unscale_")
) and hasattr(torch.optim.Optimizer.add_param_group, "__wrapped__")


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


def flag_non_finite(tensors: list[Tensor], flag: Tensor, one: Tensor) -> None:
    """Sets `flag` to 1 if any element is NaN or infinite, and never clears it. Nothing is read back."""
    if PRIVATE:
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, flag, one)
    else:
        flag.copy_(torch.where(torch.stack([tensor.isfinite().all() for tensor in tensors]).all(), flag, one))
