"""Sees every torch call that a component makes in the dry run."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_READS_BACK = {"item", "tolist", "numpy", "cpu", "equal", "allclose"}
_BECOMES_PYTHON = {"__array__", "__bool__", "__int__", "__float__", "__index__"}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_COPIES_FROM_HOST = {"tensor", "new_tensor", "_pack_padded_sequence"}
_ENDINGS = ("linear", "sigmoid", "softmax", "log_softmax", "relu", "softplus")
_TAKES_SCORES = ("cross_entropy", "binary_cross_entropy_with_logits")

_is_tracing = ContextVar("is_tracing", default=False)


class OpTracer(TorchFunctionMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.elements = 0  # computed for all the rows
        self.capture_blocker: str | None = None  # why the calls could not be replayed
        self.drops_out = False
        self.scores: list[Tensor] = []  # what losses took as unnormalised scores
        self._endings: list[tuple[str, WatchedTensor]] = []

    def trace(self, function: Callable[[], Any]) -> Any:
        token = _is_tracing.set(True)
        try:
            with self:
                return function()
        finally:
            _is_tracing.reset(token)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        self.capture_blocker = self.capture_blocker or _capture_blocker(name, args)
        if name.startswith("dropout") and kwargs.get("training") and kwargs.get("p"):
            self.drops_out = True
        if name in _TAKES_SCORES:
            self.scores += args[:1]
        if name.strip("_") in _ENDINGS:
            self._endings.append((name.strip("_"), WatchedTensor(result)))
        made = result[0] if isinstance(result, tuple) and result else result
        if isinstance(made, Tensor) and made.ndim and len(made) % self.rows == 0 and _is_new(made, args):
            self.elements += made.numel()
        return result

    def ending(self, output: Tensor) -> str | None:
        """The function that gave these values, if it tells their range."""
        for name, made in self._endings:
            if is_view(output, made.tensor) and not made.was_changed():
                return name
        return None


class WatchedTensor:
    """Tells whether a tensor has been changed in place since now, by the check that autograd makes of saved tensors."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        with torch.enable_grad():
            self._saved: Any = _Saving.apply(torch.zeros((), requires_grad=True), tensor.detach())

    def was_changed(self) -> bool:
        try:
            return not self._saved.grad_fn.saved_tensors
        except RuntimeError:
            return True


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return anchor.clone()


def on_cpu(x: Tensor) -> bool:
    """Whether a shortcut that suits only a CPU may be taken. The dry run and torch's exporters get the general way."""
    return x.is_cpu and not torch.compiler.is_compiling() and not _is_tracing.get()


def is_view(tensor: Tensor, other: Tensor) -> bool:
    """Whether the two are the same elements, perhaps in another shape."""
    return tensor.data_ptr() == other.data_ptr() and tensor.numel() == other.numel()


def _is_new(made: Tensor, args: Any) -> bool:
    """False for a view of the first argument, which takes neither memory nor work."""
    given = args[0] if args else None
    if not isinstance(given, Tensor) or given is made or given.layout != torch.strided or made.layout != torch.strided:
        return True
    return made.untyped_storage().data_ptr() != given.untyped_storage().data_ptr()


def _capture_blocker(name: str, args: Any) -> str | None:
    if name in _READS_BACK | _BECOMES_PYTHON | _SHAPED_BY_VALUES | _COPIES_FROM_HOST:
        return f"calls {name.strip('_')}(), which waits for the device"
    if name == "ctc_loss" or (name == "tensor_split" and any(isinstance(argument, Tensor) for argument in args[1:])):
        return f"calls {name}(), which reads sizes from a tensor"
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else [args[1]]
        if any(isinstance(index, list) for index in indices):
            return "indexes with a list, which waits for the device"
        if any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices):
            return "indexes with a mask, which waits for the device"
    return None
