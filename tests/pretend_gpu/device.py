"""The state of the pretend GPU, and the mark that says that a tensor is on it."""

import threading
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)


class Generator(torch.Generator):
    def graphsafe_get_state(self):
        return self.clone_state()

    def graphsafe_set_state(self, other):
        self.set_state(other.get_state())


class ThreadState(threading.local):
    capture = None  # the graph that is being captured
    stream = None  # None is the default stream
    requested_gpu = None  # whether the current torch call named the GPU or another device; None if it named none
    inputs_on_gpu = False  # whether the current torch call was given a GPU tensor

    @contextmanager
    def using(self, **values):
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)


class Gpu:
    """Tests may set `free_memory`, and read `graphs` and `read_backs`."""

    total_memory = 2**36

    def __init__(self):
        self.free_memory = self.total_memory
        self.graphs = []  # those whose capture succeeded; each counts its `replays`
        self.read_backs = 0  # how often the host has waited for the GPU
        self.generator = Generator()
        self.thread = ThreadState()

    def refuse_in_capture(self, action):
        if graph := self.thread.capture:
            graph.invalidated = True
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({action})")

    def read_back(self, action):
        self.refuse_in_capture(action)
        self.read_backs += 1

    def transfer(self, to_gpu):
        if to_gpu:
            self.refuse_in_capture("a copy from the host")
        else:
            self.read_back("a copy to the host")

    def run(self, op, args, kwargs):
        """Runs a CPU kernel, with the GPU's random numbers."""
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        host_state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            return op(*args, **kwargs)
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host_state)


def is_cuda(device):
    """A bare index means a GPU too."""
    return isinstance(device, int) or str(device).startswith("cuda")


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        if tensor.is_sparse:
            tensor = tensor._values()
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def is_on_gpu(tensor):
    return getattr(storage_of(tensor), "on_pretend_gpu", False)


def mark_on_gpu(tensor):
    if (storage := storage_of(tensor)) is not None:
        storage.on_pretend_gpu = True
