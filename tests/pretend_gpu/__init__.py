"""A pretend GPU, on which `device: cuda` runs on any machine. The fixture `pretend_gpu` turns it on.

Its tensors are CPU tensors whose storage carries a mark. As on CUDA:

- they say that they are on cuda:0, and an operation that mixes them with CPU tensors raises;
- they draw random numbers from a generator of their own;
- a graph's capture changes no tensor, and fails if it reads a value back or copies to or from the host;
- a replay repeats the captured operations on the same memory, with the Python numbers and CPU scalars of the capture.

All work is done at once and by CPU kernels, so it cannot show a race between streams, a fault of a shared memory pool,
or CUDA's rounding. It has no cuDNN, NCCL, `torch.compile` or `torch.Generator("cuda")`, and it does not reach into
other processes. A capture refuses copies from pinned memory too, which CUDA allows.
"""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch.utils import checkpoint

from tests.pretend_gpu import cuda
from tests.pretend_gpu.device import CUDA, Gpu, is_cuda, is_on_gpu
from tests.pretend_gpu.functions import FunctionMode
from tests.pretend_gpu.kernels import KernelMode


@contextmanager
def installed():
    """Yields the `Gpu`, and leaves torch as it was."""
    import torch._dynamo  # Optimizers import it on first use, and it would remember the GPU.

    gpu = Gpu()
    with pytest.MonkeyPatch.context() as patch:
        for name, replacement in cuda.replacements(gpu).items():
            patch.setattr(torch.cuda, name, replacement)
        patch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda"))
        patch.setattr(torch.accelerator, "current_stream", torch.cuda.current_stream)
        patch.setattr(torch.accelerator, "synchronize", torch.cuda.synchronize)
        patch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
        _autocast_on_the_cpu(patch)
        _group_tensors_under_cuda(patch)
        _reach_into_backward(patch, gpu)
        _reach_into_new_threads(patch, gpu)
        # The LSTM of oneDNN returns a workspace that a replay cannot copy.
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        with FunctionMode(gpu), KernelMode(gpu):
            yield gpu


def _autocast_on_the_cpu(patch):
    construct = torch.autocast.__init__

    def construct_for_cpu(self, device_type, dtype=None, *args, **kwargs):
        if is_cuda(device_type):
            device_type, dtype = "cpu", dtype or torch.float16
        construct(self, device_type, dtype, *args, **kwargs)

    patch.setattr(torch.autocast, "__init__", construct_for_cpu)


def _group_tensors_under_cuda(patch):
    """Optimizers and gradient clipping ask C++ where their tensors are."""
    group = torch._C._group_tensors_by_device_and_dtype

    def group_under_cuda(*args):
        groups = {}
        for (device, dtype), (lists, indices) in group(*args).items():
            groups[CUDA if is_on_gpu(lists[0][0]) else device, dtype] = lists, indices
        return groups

    patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", group_under_cuda)


def _reach_into_backward(patch, gpu):
    """A function mode is off within the call that it handles, but hooks and recomputation need it."""
    run_backward = torch.autograd._engine_run_backward

    def run_backward_in_mode(*args, **kwargs):
        with FunctionMode(gpu):
            return run_backward(*args, **kwargs)

    patch.setattr(torch.autograd, "_engine_run_backward", run_backward_in_mode)
    # Recomputation compares devices in a hook, which in the forward pass runs with the mode off.
    patch.setitem(
        checkpoint._allowed_determinism_checks_to_fns,
        "default",
        lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype, "on_gpu": is_on_gpu(tensor)},
    )


def _reach_into_new_threads(patch, gpu):
    """A mode holds only in the thread that entered it."""
    start = threading.Thread.start

    def start_in_modes(thread):
        run = thread.run

        def run_in_modes():
            with FunctionMode(gpu), KernelMode(gpu):
                run()

        thread.run = run_in_modes
        start(thread)

    patch.setattr(threading.Thread, "start", start_in_modes)
