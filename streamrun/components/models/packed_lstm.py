"""An LSTM on a CPU that spends no time on padding. Packed sequences would lose oneDNN's kernel, which is faster."""

import heapq
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from streamrun.graph import Padded

_CLOSING_WEIGHT = -1e12  # drives any gate to exactly 0


class Lanes:
    """A batch's rows one after another in a few lanes, with a gap between each two. A packed tensor has time first."""

    def __init__(self, x: Padded) -> None:
        lengths = x.lengths.numpy()
        steps = np.arange(x.values.shape[1])
        count = math.ceil((lengths + 1).sum() / (lengths.max() + 1))
        # The longest row goes first, and each into the lane that is shortest so far.
        ends = [(0, lane) for lane in range(count)]
        starts = np.empty_like(lengths)
        for row in np.argsort(-lengths, kind="stable").tolist():
            end, lane = ends[0]
            starts[row] = end * count + lane
            heapq.heapreplace(ends, (end + int(lengths[row]) + 1, lane))
        longest, _ = max(ends)
        time = math.ceil(longest / 4) * 4  # oneDNN compiles a kernel for each shape, so it should meet few
        real = steps < lengths[:, None]
        places = np.where(real, starts[:, None] + steps * count, 0)
        sources = np.full(time * count, -1)
        sources[places[real]] = np.flatnonzero(real)
        self.shape = (time, count)
        self.places = torch.from_numpy(places)  # where each padded step lies in the lanes
        self.sources = torch.from_numpy(sources.clip(0))  # the padded step that each place in the lanes holds
        self.gaps = torch.from_numpy(sources < 0).view(time, count, 1)

    def packed(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.sources).unflatten(0, self.shape)

    def padded(self, packed: Tensor) -> Tensor:
        return packed.flatten(0, 1).index_select(0, self.places.flatten()).unflatten(0, self.places.shape)


class PackedLSTM(nn.LSTM):
    """An `nn.LSTM` of one layer and direction that also takes lanes, if it is given their `gaps`.

    The gaps become one more input feature, whose weights close every gate. That leaves a state of exactly zero, so
    each row starts afresh.
    """

    def forward(self, input: Any, hx: Any = None, gaps: Tensor | None = None) -> Any:
        if gaps is None:
            return super().forward(input, hx)
        input_weight, *others = self.all_weights[0]
        weights = [nn.functional.pad(input_weight, (0, 1), value=_CLOSING_WEIGHT), *others]
        zeros = input.new_zeros(1, input.shape[1], self.hidden_size)
        output, hidden, cell = torch.lstm(
            torch.cat([input, gaps], 2),
            (zeros, zeros),
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=self.training,
            bidirectional=False,
            batch_first=False,
        )
        return output, (hidden, cell)
