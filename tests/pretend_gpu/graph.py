"""A CUDA graph. Capture runs each kernel to get its result's shape, and undoes them all at the end."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tests.pretend_gpu.device import is_on_gpu, storage_of, tensors_in


class Graph:
    def __init__(self, gpu):
        self.gpu = gpu
        self.replays = 0
        self.reset()

    def reset(self):
        self.kernels = []
        self.captured = self.invalidated = False

    def pool(self):
        return (0, id(self))

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if self.gpu.thread.stream is None:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if self.captured:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self.gpu.refuse_in_capture("another capture")
        self._random_state = self.gpu.generator.get_state()
        self._contents_before = {}  # by storage; None for one that the capture allocated
        self.gpu.thread.capture = self

    def record(self, op, args, kwargs):
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        inputs = [storage_of(tensor) for tensor in tensors_in((args, kwargs)) if is_on_gpu(tensor)]
        for storage in inputs:
            if storage not in self._contents_before:
                self._contents_before[storage] = storage.clone()
        recorded_args, recorded_kwargs = tree_map_only(torch.Tensor, _as_recorded, (args, kwargs))

        result = self.gpu.run(op, args, kwargs)
        outputs = {}
        for position, tensor in enumerate(tensors_in(result)):
            if storage_of(tensor) not in inputs:
                outputs[position] = tensor.data
                self._contents_before[storage_of(tensor)] = None
        self.kernels.append((op, recorded_args, recorded_kwargs, outputs))
        return result

    def capture_end(self):
        self.gpu.thread.capture = None
        with _unobserved():
            self.gpu.generator.set_state(self._random_state)
            for storage, contents in self._contents_before.items():
                if contents is None:
                    storage.fill_(0xFF)  # NaN, until the first replay
                else:
                    storage.copy_(contents)
        del self._contents_before
        if self.invalidated:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self.captured = True
        self.gpu.graphs.append(self)

    def replay(self):
        if not self.captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        self.gpu.refuse_in_capture("a replay")
        self.replays += 1
        with _unobserved():
            for op, args, kwargs, outputs in self.kernels:
                results = tensors_in(self.gpu.run(op, args, kwargs))
                for position, output in outputs.items():
                    output.copy_(results[position])


def _as_recorded(tensor):
    """A kernel keeps the address of a GPU tensor, and the value of a CPU scalar."""
    return tensor.data if is_on_gpu(tensor) else tensor.detach().clone()


@contextmanager
def _unobserved():
    """Neither modes, autograd nor autocast see what a GPU does by itself."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode(), torch._C._DisableAutocast():
        yield
