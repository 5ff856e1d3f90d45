"""A CUDA graph's rules on a CPU: kernels are recorded with their very tensors and Python numbers, and not run."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from streamrun.engine.fast.replay import CudaRecorder, NotRecorded


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags) and not _plain_index(
            op, args
        ):
            raise RuntimeError(f"{op} reads from the device")
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        for argument in op._schema.arguments:
            if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
                self.before += [(tensor, tensor.clone()) for tensor in _tensors(given.get(argument.name))]
        result = op(*args, **kwargs)
        self.calls.append((op, args, kwargs, result))
        return result

    @torch.no_grad()
    def undo(self):
        for tensor, value in reversed(self.before):
            tensor.data.copy_(value)

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            for slot, value in zip(_tensors(result), _tensors(op(*args, **kwargs)), strict=True):
                if slot.data_ptr() != value.data_ptr():
                    slot.data.copy_(value)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _plain_index(op, args):
    return op is torch.ops.aten.index.Tensor and all(index.dtype != torch.bool for index in _tensors(args[1]))


class EmulatedRecorder:
    warm_ups, most_recordings = CudaRecorder.warm_ups, CudaRecorder.most_recordings

    def warm_up(self, function):
        return function()

    def record(self, function):
        tape = _Tape()
        try:
            with torch.random.fork_rng(), tape:
                result = function()
        except Exception as error:
            raise NotRecorded(error) from None
        finally:
            tape.undo()
        tape.replay()
        return tape.replay, result
