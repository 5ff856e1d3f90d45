"""Finds NaN and infinity without reading anything back from the device."""

from typing import Self

import torch
from torch import Tensor

from streamrun.engine.callbacks import Callback
from streamrun.engine.step import Phase
from streamrun.engine.trainer import Trainer

_SUMMED_FROM = 2**15  # on a CPU, a large tensor's sum shows it too, in a quarter of the time


class QuickFiniteCheck(Callback):
    """Lets the plain step look at all its gradients in one call."""

    only_watches = True

    def on_train_start(self, trainer: Trainer) -> None:
        for phase in trainer.phases:
            phase.all_finite = NotFiniteFlag.for_phase(phase).all_finite


class NotFiniteFlag:
    def __init__(self, device: torch.device, dtypes: set[torch.dtype]) -> None:
        """`dtypes` are those of the tensors that it will check."""
        self.flag = torch.zeros((), device=device)  # 1 from the first bad tensor on
        self._one = torch.ones((), device=device)
        self._has_kernel = all(map(self._kernel_works, dtypes))

    @classmethod
    def for_phase(cls, phase: Phase) -> Self:
        return cls(phase.data.graph.device, {torch.float32, *(parameter.dtype for parameter in phase.parameters)})

    def all_finite(self, tensors: list[Tensor]) -> bool:
        self.check(tensors)
        return not self.flag

    def check(self, tensors: list[Tensor]) -> None:
        if not tensors:
            return
        if self.flag.is_cpu:
            tensors = [tensor.sum() if tensor.numel() > _SUMMED_FROM else tensor for tensor in tensors]
        if self._has_kernel:
            self._kernel(tensors)
        else:
            is_finite = torch.stack([tensor.isfinite().all() for tensor in tensors]).all()
            self.flag.copy_(torch.where(is_finite, self.flag, self._one))

    def _kernel(self, tensors: list[Tensor]) -> None:
        """That of torch's `GradScaler`, which checks all tensors in one call."""
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, self.flag, self._one)

    def _kernel_works(self, dtype: torch.dtype) -> bool:
        good, bad = (torch.full((2,), value, dtype=dtype, device=self.flag.device) for value in (3.0, torch.nan))
        try:
            self._kernel([good])
            passes_good = not self.flag and bool((good == 3).all())
            self._kernel([good, bad])
            return passes_good and bool(self.flag)
        except (AttributeError, RuntimeError, TypeError):
            return False
        finally:
            self.flag.zero_()
