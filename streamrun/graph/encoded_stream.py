"""One stream's encoded rows, from which a batch's rows are gathered."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamrun.graph.packing import Encoded
from streamrun.graph.values import Padded, Ragged, Value


class EncodedStream:
    def __init__(self, encoded: Encoded, expand: Callable[[Tensor], Tensor] | None = None) -> None:
        self.expand = expand
        self.on_host = False  # too large for the device, so that each batch is gathered here and sent
        self.is_sequence = isinstance(encoded, Ragged)
        if isinstance(encoded, Ragged):
            self.values, self.lengths = encoded
            self.host_lengths = self.lengths.numpy()
            self.max_length = int(self.host_lengths.max(initial=1))
            self.starts = self.lengths.cumsum(0) - self.lengths
            if not len(self.values):
                self.values = self.values.new_zeros(1, *self.values.shape[1:])
        else:
            self.values = encoded

    def to(self, device: torch.device) -> None:
        self.values = self.values.to(device)
        if self.is_sequence:
            self.lengths, self.starts = self.lengths.to(device), self.starts.to(device)

    def longest(self, index: np.ndarray) -> int:
        return int(self.host_lengths[index].max(initial=1)) if self.is_sequence else 0

    def gather(self, index: Tensor, time: int) -> Value:
        if not self.is_sequence:
            return self.values.index_select(0, index)
        lengths, steps = self.lengths.index_select(0, index), torch.arange(time, device=index.device)
        real = steps < lengths[:, None]
        places = (self.starts.index_select(0, index)[:, None] + steps) * real
        values = self.values.index_select(0, places.view(-1)).view(*places.shape, *self.values.shape[1:])
        return Padded(values * real.view(*real.shape, *[1] * (values.ndim - 2)), lengths)

    def expanded(self, value: Any) -> Value:
        return value if self.expand is None else self.expand(value)
