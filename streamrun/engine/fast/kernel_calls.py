"""The quickest way to call a recorded kernel again, so that its results land where they first did.

On a small model the cost of a call is that of its binding. torch's own functions take a microsecond less than its
operators, and writing straight into a tensor takes three less than copying. Together that is a quarter of a step.
"""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
_CONSTANTS = {_aten.scalar_tensor, _aten.ones_like, _aten.zeros_like, _aten.ones, _aten.zeros, _aten.arange}
# torch's functions of these names take the operator's arguments, and `out`.
_FUNCTIONS = {"add", "sub", "mul", "div", "pow", "neg", "exp", "where", "clamp", "bitwise_not", "argmax"}
_FUNCTIONS |= {"eq", "ne", "ge", "gt", "le", "lt", "mm", "addmm", "index_select", "_log_softmax"}
# These take the operator's arguments alone.
_IN_PLACE_FUNCTIONS = {"_fused_adam_", "_fused_adamw_", "_foreach_sub_", "_amp_foreach_non_finite_check_and_unscale_"}
# Tensors' methods of these names take the operator's arguments.
_METHODS = {"add_", "sub_", "mul_", "div_", "copy_"}


def in_place_call(op: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
    """For a kernel that writes into its arguments."""
    name = op.overloadpacket.__name__
    if op is _aten._foreach_add_.Scalar:  # it would make a tensor of the number for each of the tensors
        tensors, number = args
        return partial(torch._foreach_add_, tensors, [tensor.new_tensor(number) for tensor in tensors])
    if op.namespace == "aten" and name in _IN_PLACE_FUNCTIONS:
        return partial(getattr(torch, name), *args, **kwargs)
    if op.namespace == "aten" and name in _METHODS:
        return partial(getattr(Tensor, name), *args, **kwargs)
    return partial(op, *args, **kwargs)


def call_into(result: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
    """For a kernel that makes new tensors. `result` is what it returned."""
    name = op.overloadpacket.__name__
    if op.overloadpacket in _CONSTANTS:
        return partial(result.copy_, result.clone())
    if op in (_aten._to_copy.default, _aten.clone.default):
        return partial(result.copy_, args[0])
    if op is _aten.relu.default:
        return partial(torch.clamp_min, args[0], 0, out=result)
    if op is _aten.isnan.default:
        return partial(torch.ne, args[0], args[0], out=result)
    if op is _aten.sum.default:
        return partial(torch.sum, args[0], (), **kwargs, out=result)
    if op is _aten.sum.dim_IntList or (op.namespace == "aten" and name in _FUNCTIONS):
        return partial(getattr(torch, name), *args, **kwargs, out=result)
    slots = result if isinstance(result, tuple) else (result,)
    if all(isinstance(slot, Tensor) for slot in slots) and (variant := _out_variant(op)):
        twin, out_names = variant
        return partial(twin, *args, **kwargs, **dict(zip(out_names, slots, strict=True)))
    return copying_into(result, partial(op, *args, **kwargs))


def copying_into(result: Any, call: Callable[[], Any]) -> Callable[[], None]:
    slots = list(tensors_in(result))

    def call_and_copy() -> None:
        found = call()
        for slot, value in zip(slots, (found,) if isinstance(found, Tensor) else tensors_in(found), strict=True):
            slot.copy_(value)

    return call_and_copy


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, list | tuple):
        for branch in tree:
            yield from tensors_in(branch)


@functools.cache
def _out_variant(op: Any) -> tuple[Any, list[str]] | None:
    """The kernel's twin that writes straight into given tensors, and the names of those arguments."""
    signature = [(argument.name, argument.type) for argument in op._schema.arguments]
    for twin in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        outs = [argument.name for argument in twin._schema.arguments if argument.is_out]
        ins = [(argument.name, argument.type) for argument in twin._schema.arguments if not argument.is_out]
        if outs and ins == signature and torch.Tag.generated not in twin.tags:
            return twin, outs
    return None
