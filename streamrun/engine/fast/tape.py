"""A CPU's counterpart of a CUDA graph: the kernels that a function called, run again on the very same tensors.

That spares a small model its Python, autograd, views and allocations, which are half of its step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from streamrun.engine.device import work
from streamrun.engine.fast.eligibility import NotReplayable, nodes_of_step
from streamrun.engine.fast.kernel_calls import call_into, copying_into, in_place_call, tensors_in
from streamrun.engine.trainer import Trainer
from streamrun.graph.declaration import ENCODER

MOST_WORK = 5e7  # a larger step is all kernels, and a tape would only hold on to its memory

_aten = torch.ops.aten
_UNSET = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_THROUGH_PYTHON = {_aten.lift_fresh, _aten.lift_fresh_copy, _aten.resize_, _aten.resize_as_, _aten.set_}
_BY_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def is_worthwhile(trainer: Trainer) -> bool:
    """For a small model. Sequences have too many layouts."""
    nodes = [node for node in nodes_of_step(trainer) if node.role != ENCODER]
    if any(trainer.graph.specs[s].is_sequence for node in nodes for s in node.sources):
        return False
    rows = trainer.settings.rows_per_batch * trainer.settings.accumulate
    return work(nodes, max(32, rows)) <= MOST_WORK  # gradients take their room however few rows there are


class TapeRecorder:
    most_recordings = 16  # each keeps all the tensors of a step

    def warm_up(self, function: Callable[[], Any]) -> Any:
        return function()

    def has_room_for(self, size: int) -> bool:
        return size <= 2**30

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Returns what replays the function, and its result, which each replay overwrites."""
        with Tape() as tape:
            result = function()
        if tape.blocker:
            raise NotReplayable(tape.blocker)
        return tape.replay, result


class Tape(TorchDispatchMode):
    """Sees each kernel that is called within it, also by autograd."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Any]] = []
        self.blocker: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not self.blocker:
            self._add(op, args, kwargs or {}, result)
        return result

    def replay(self) -> None:
        with torch.inference_mode():
            for call in self.calls:
                call()

    def _add(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        given, made = [*tensors_in([args, [*kwargs.values()]])], [*tensors_in(result)]
        is_by_values = _BY_VALUES.intersection(op.tags) and not _indexes_by_position(op, given)
        if is_by_values or op.overloadpacket in _THROUGH_PYTHON:
            self.blocker = f"values or shapes pass through Python, in {op}"
        elif any(tensor.layout != torch.strided for tensor in given + made):
            self.blocker = "it has sparse tensors"
        if (
            self.blocker
            or op.overloadpacket in _UNSET
            or torch.Tag.inplace_view in op.tags
            or op.namespace == "profiler"
        ):
            return
        args, kwargs, result = _aliases(args), {key: _aliases(own) for key, own in kwargs.items()}, _aliases(result)
        makes_nothing_new = _all_within(made, given)
        if op._schema.is_mutable or not made:
            call = in_place_call(op, args, kwargs)
            self.calls.append(call if makes_nothing_new else copying_into(result, call))
        elif not makes_nothing_new:  # a view follows its base
            self.calls.append(call_into(result, op, args, kwargs))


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
