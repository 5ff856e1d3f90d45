"""Torch's kernels: CUDA's rules for their arguments, and the device of their results."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_gpu.device import is_on_gpu, mark_on_gpu, tensors_in

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
INDEX_PUT = (aten.index_put, aten.index_put_, aten._index_put_impl_)
# Most kernels take a CPU tensor without dimensions as a number. These operations and arguments do not.
NO_HOST_SCALARS = (aten.stack, aten.cat)
NO_HOST_SCALARS_AS = ("found_inf", "grad_scale", "inv_scale", "state_steps")


class KernelMode(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            # Autograd takes composite operations apart before they come here, and inference mode skips autograd.
            if torch.is_inference_mode_enabled() and op.has_kernel_for_dispatch_key(COMPOSITE):
                with KernelMode(self.gpu):
                    return op._op_dk(COMPOSITE, *args, **kwargs)
            if not self._runs_on_gpu(tensors_in((args, kwargs))):
                return op(*args, **kwargs)

            self._check(op, args, kwargs)
            graph = self.gpu.thread.capture
            result = graph.record(op, args, kwargs) if graph else self.gpu.run(op, args, kwargs)
            for tensor in _results_on_gpu(op, result):
                mark_on_gpu(tensor)
            return result

    def _runs_on_gpu(self, tensors):
        thread = self.gpu.thread
        if thread.requested_gpu is not None:
            return thread.requested_gpu
        # A tensor that torch makes from nothing within a call belongs with the inputs of that call.
        return any(map(is_on_gpu, tensors)) if tensors else thread.inputs_on_gpu

    def _check(self, op, args, kwargs):
        if op is aten.copy_.default:
            if is_on_gpu(args[0]) != is_on_gpu(args[1]):
                self.gpu.transfer(to_gpu=is_on_gpu(args[0]))
            return
        if self.gpu.thread.requested_gpu is None:
            self._check_devices(op, args, kwargs)
        if _reads_back(op, args, kwargs):
            self.gpu.read_back(f"{op} reads from the device")

    def _check_devices(self, op, args, kwargs):
        for position, argument in enumerate(op._schema.arguments):
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            on_host = [tensor for tensor in tensors_in(value) if tensor.numel() and not is_on_gpu(tensor)]
            if not on_host or argument.name in ("lengths", "batch_sizes"):
                continue
            if argument.name == "indices" and op.overloadpacket in (aten.index, *INDEX_PUT):
                self.gpu.transfer(to_gpu=True)
            elif any(tensor.ndim for tensor in on_host) or not _takes_host_scalar(op, argument):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! "
                    f"(argument '{argument.name}' of {op})"
                )


def _takes_host_scalar(op, argument):
    is_written = argument.alias_info is not None and argument.alias_info.is_write
    return not (is_written or op.overloadpacket in NO_HOST_SCALARS or argument.name in NO_HOST_SCALARS_AS)


def _reads_back(op, args, kwargs):
    """Whether the host needs a value from the GPU, as the result or as its shape."""
    if op.overloadpacket in (aten.index, *INDEX_PUT):
        indices = tensors_in(args[1])
        if op.overloadpacket in INDEX_PUT and len(indices) == 1 and not is_on_gpu(args[2]):
            return False  # `tensor[mask] = number` becomes masked_fill_
        return any(index.dtype == torch.bool for index in indices)
    if kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _results_on_gpu(op, result):
    if op is aten.copy_.default:
        return []  # its target stays where it is
    if op is aten._pack_padded_sequence.default:
        return result[:1]  # the batch sizes are on the host
    return tensors_in(result)
