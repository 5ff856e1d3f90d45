"""A CPU's counterpart of a CUDA graph: the kernels that a function called, run again on the very same tensors.

That spares a small model its Python, autograd, views and allocations, which are half of its step.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from streamrun.config.training import Training
from streamrun.engine.device import work
from streamrun.graph import kernels
from streamrun.graph.model import Program

MOST_WORK = 5e7  # a larger step is all kernels, and a tape would only hold on to its memory

_aten = torch.ops.aten
_UNSET = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_THROUGH_PYTHON = {_aten.lift_fresh, _aten.lift_fresh_copy, _aten.resize_, _aten.resize_as_, _aten.set_}
# torch's functions of these names take the same arguments, and a microsecond or two less to call.
_QUICKER = {_aten.sum.dim_IntList, _aten.div.Tensor, _aten.mul.Tensor}
_QUICKER |= {op.default for op in (_aten.mm, _aten.addmm, _aten.index_select, _aten.clamp, _aten._log_softmax)}
_BY_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def suits(program: Program, training: Training) -> bool:
    """Only built-in components, whose replays are tested. Sequences have too many layouts.

    Other code may keep state in Python, and a few of torch's own functions differ while they are recorded.
    """
    nodes, specs = program.nodes, program.graph.specs
    is_known = all(str(getattr(n.declaration.target, "__module__", "")).startswith("streamrun.") for n in nodes)
    is_regular = not program.blocker() and not any(specs[s].is_sequence for node in nodes for s in node.sources)
    rows = max(32, training.rows_per_batch * training.accumulate)  # gradients take their room however few there are
    return kernels.PRIVATE and is_known and is_regular and work(nodes, rows) <= MOST_WORK


class Tape:
    def __init__(self) -> None:
        self.calls: list[Callable[[], Any]] = []
        self.is_whole = True  # false once a value has passed through Python, which a replay would miss

    def replay(self) -> None:
        with torch.inference_mode():
            for call in self.calls:
                call()

    def add(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        given, made = [*_tensors([args, [*kwargs.values()]])], [*_tensors(result)]
        is_by_values = _BY_VALUES.intersection(op.tags) and not _indexes_by_position(op, given)
        if is_by_values or op.overloadpacket in _THROUGH_PYTHON or any(t.layout != torch.strided for t in given + made):
            self.is_whole = False
        if not self.is_whole or op.overloadpacket in _UNSET or torch.Tag.inplace_view in op.tags:
            return
        args, kwargs, result = _aliases(args), {key: _aliases(own) for key, own in kwargs.items()}, _aliases(result)
        if kernels.writes(op):
            call = partial(op, *args, **kwargs)
            self.calls.append(call if _all_within(made, given) else partial(_copying, call, [*_tensors(result)]))
        elif not _all_within(made, given):  # a view follows its base
            self.calls.append(_into(result, op, args, kwargs))


class TapeRecorder:
    warm_ups, most_recordings = 0, 16  # each keeps all the tensors of a step

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None] | None, Any]:
        tape = Tape()
        with kernels.observed_by(tape.add):
            result = function()
        return tape.replay if tape.is_whole else None, result


def _into(result: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
    """The call, made to leave its results where it first did."""
    if op in (_aten._to_copy.default, _aten.clone.default):
        return partial(result.copy_, args[0])
    if op is _aten.relu.default:
        return partial(torch.clamp_min, args[0], 0, out=result)
    if op in _QUICKER:
        return partial(getattr(torch, op.overloadpacket.__name__), *args, **kwargs, out=result)
    slots = result if isinstance(result, tuple) else (result,)
    if all(isinstance(slot, Tensor) for slot in slots) and (variant := kernels.out_variant(op)):
        return partial(variant[0], *args, **kwargs, **dict(zip(variant[1], slots, strict=True)))
    return partial(_copying, partial(op, *args, **kwargs), [*_tensors(result)])


def _copying(call: Callable[[], Any], slots: list[Tensor]) -> None:
    found = call()
    for slot, value in zip(slots, (found,) if isinstance(found, Tensor) else _tensors(found), strict=True):
        slot.copy_(value)


def _tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    for branch in tree if isinstance(tree, list | tuple) else ():
        yield from _tensors(branch)


def _aliases(tree: Any) -> Any:
    """The same memory in the shapes of this moment, which a later call may change in place."""
    if isinstance(tree, list | tuple):
        return tuple(map(_aliases, tree))
    return tree.detach() if isinstance(tree, Tensor) else tree


def _all_within(made: list[Tensor], given: list[Tensor]) -> bool:
    places = {tensor.untyped_storage().data_ptr() for tensor in given}
    return all(tensor.untyped_storage().data_ptr() in places for tensor in made)


def _indexes_by_position(op: Any, given: list[Tensor]) -> bool:
    return op is _aten.index.Tensor and all(index.dtype not in (torch.bool, torch.uint8) for index in given[1:])
