"""Torch's Python functions: where a tensor says that it is, and the calls that name a device."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.pretend_gpu.device import CUDA, is_cuda, is_on_gpu, tensors_in

ANSWERS_ON_GPU = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
    Tensor.record_stream: None,
}
FROM_HOST_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class FunctionMode(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as):
            return self._convert(func, *args, **kwargs)
        if func is Tensor.pin_memory:
            return self._pin(args[0])
        if func == Tensor.grad.__set__ and args[1] is not None and is_on_gpu(args[0]) != is_on_gpu(args[1]):
            raise RuntimeError("attempting to assign a gradient to a tensor on another device")

        inputs_on_gpu = any(map(is_on_gpu, tensors_in((args, kwargs))))
        if inputs_on_gpu:
            if func in ANSWERS_ON_GPU:
                return ANSWERS_ON_GPU[func]
            if func in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
            if func in (Tensor.numpy, Tensor.tolist):
                return func(self._move(args[0], to_gpu=False), **kwargs)
            if func is torch.nn.functional.one_hot:
                func = _one_hot

        kwargs.pop("pin_memory", None)
        requested_gpu = None if kwargs.get("device") is None else is_cuda(kwargs["device"])
        if requested_gpu:
            kwargs["device"] = "cpu"
        if func in FROM_HOST_DATA:
            if requested_gpu is None:
                requested_gpu = inputs_on_gpu
            return self._from_host_data(func, args, kwargs, requested_gpu)
        with self.gpu.thread.using(requested_gpu=requested_gpu, inputs_on_gpu=inputs_on_gpu):
            return func(*args, **kwargs)

    def _convert(self, func, tensor, *args, copy=False, **kwargs):
        if func in (Tensor.cpu, Tensor.cuda):
            args, kwargs = (func.__name__,), {}
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and is_on_gpu(args[0]):
            device = CUDA
        if device is not None and device.type == "meta":
            with self.gpu.thread.using(requested_gpu=False):
                return tensor.to(device, dtype)
        tensor = tensor.to(dtype=dtype, copy=copy, memory_format=memory_format or torch.preserve_format)
        return tensor if device is None else self._move(tensor, is_cuda(device))

    def _from_host_data(self, func, args, kwargs, to_gpu):
        requires_grad = kwargs.pop("requires_grad", False)
        with self.gpu.thread.using(requested_gpu=None, inputs_on_gpu=False):
            tensor = self._move(func(*args, **kwargs), to_gpu)
        return tensor.requires_grad_() if requires_grad else tensor

    def _move(self, tensor, to_gpu):
        return tensor if is_on_gpu(tensor) == to_gpu else _Transfer.apply(tensor, self.gpu, to_gpu)

    def _pin(self, tensor):
        if is_on_gpu(tensor):
            raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
        return tensor.clone()


class _Transfer(torch.autograd.Function):
    """A copy to the other device, whose gradient is copied back."""

    @staticmethod
    def forward(context, tensor, gpu, to_gpu):
        context.gpu, context.to_gpu = gpu, to_gpu
        gpu.transfer(to_gpu)
        with torch._C.DisableTorchFunction(), gpu.thread.using(requested_gpu=to_gpu):
            return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return _Transfer.apply(gradient, context.gpu, not context.to_gpu), None, None


def _one_hot(tensor, num_classes=-1):
    """Torch's own reads the ids back to check them, but only on a CPU."""
    if num_classes == -1:
        num_classes = int(tensor.max()) + 1
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)
