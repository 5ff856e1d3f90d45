"""Event files for TensorBoard."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streamrun.errors import import_extra
from streamrun.trackers import RunInfo, Tracker

__all__ = ["Tensorboard"]


class Tensorboard(Tracker):
    """Writes event files into the run's `tensorboard` folder.

    histograms: Adds histograms of each weight and its gradient, after each epoch.
    """

    def __init__(self, *, histograms: bool = False) -> None:
        import_extra("tensorboard", "tensorboard")
        self.wants_tensors = histograms
        self.writer: Any = None

    def start(self, run: RunInfo) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(run.directory / "tensorboard"), purge_step=run.step + 1, flush_secs=10)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def tensors(self, step: int, values: Mapping[str, np.ndarray]) -> None:
        for name, array in values.items():
            self.writer.add_histogram(name, array, step, bins=64)

    def close(self, status: str) -> None:
        self.writer.close()
