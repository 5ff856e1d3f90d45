"""Sees every torch call that a component makes in the dry run."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function

_READS_BACK = {"item", "tolist", "numpy", "cpu", "equal", "allclose"}
_BECOMES_PYTHON = {"__array__", "__bool__", "__int__", "__float__", "__index__"}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_COPIES_FROM_HOST = {"tensor", "new_tensor", "_pack_padded_sequence"}
_ENDINGS = ("linear", "sigmoid", "softmax", "log_softmax", "relu", "softplus")
_TAKES_SCORES = ("cross_entropy", "binary_cross_entropy_with_logits")


class OpTracer(TorchFunctionMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.elements = 0  # computed for all the rows
        self.blocker: str | None = None  # why a CUDA graph could not replay the calls
        self.drops_out = False
        self.scores: list[Tensor] = []  # what losses took as unnormalised scores
        self._endings: list[tuple[str, Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        name = getattr(func, "__name__", "")
        self.blocker = self.blocker or _blocker(name, args)
        self.drops_out |= name.startswith("dropout") and bool(kwargs.get("training") and kwargs.get("p"))
        if name in _TAKES_SCORES:
            self.scores += args[:1]
        if name.strip("_") in _ENDINGS:
            self._endings.append((name.strip("_"), result, result._version))
        made = result[0] if isinstance(result, tuple) and result else result
        if isinstance(made, Tensor) and made.shape and made.shape[0] % self.rows == 0 and made._base is None:
            self.elements += made.numel()
        return result

    def ending(self, output: Tensor) -> str | None:
        """The function that gave these values, if it tells their range."""
        untouched = (
            name for name, made, version in self._endings if made._version == version and is_view(output, made)
        )
        return next(untouched, None)


def on_cpu(x: Tensor) -> bool:
    """False also during the dry run's watch, which has to see what a GPU would run."""
    return x.is_cpu and not has_torch_function((x,))


def is_view(tensor: Tensor, other: Tensor) -> bool:
    """Whether the two are the same elements, perhaps in another shape."""
    return tensor.data_ptr() == other.data_ptr() and tensor.numel() == other.numel()


def _blocker(name: str, args: Any) -> str | None:
    if name in _READS_BACK | _BECOMES_PYTHON | _SHAPED_BY_VALUES | _COPIES_FROM_HOST:
        return f"calls {name.strip('_')}(), which waits for the device"
    if name in ("__getitem__", "__setitem__"):
        for index in args[1] if isinstance(args[1], tuple) else [args[1]]:
            if isinstance(index, list) or (isinstance(index, Tensor) and index.dtype == torch.bool):
                return f"indexes with a {'list' if isinstance(index, list) else 'mask'}, which waits for the device"
    return None
