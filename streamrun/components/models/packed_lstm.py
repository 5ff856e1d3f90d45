"""An LSTM on a CPU that spends no time on padding. Packed sequences would lose oneDNN's kernel, which is faster."""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamrun.graph import Padded

_SHUT = -1e12


class Lanes:
    """A batch's rows one after another in a few lanes, with a gap between each two.

    One more input feature marks the gaps, and its weights shut every gate. That leaves a state of exactly zero, in
    either direction, so each row starts afresh.
    """

    def __init__(self, x: Padded) -> None:
        lengths, time = x.lengths.numpy(), x.values.shape[1]
        count = -(-int((lengths + 1).sum()) // (int(lengths.max()) + 1))
        ends, firsts = [(0, lane) for lane in range(count)], np.empty_like(lengths)
        for row in np.argsort(-lengths, kind="stable").tolist():
            end, lane = ends[0]
            firsts[row] = end * count + lane
            heapq.heapreplace(ends, (end + int(lengths[row]) + 1, lane))
        # Rounded up, since oneDNN compiles a kernel for each shape.
        self.shape = (-(-max(ends)[0] // 4) * 4, count)
        real = np.arange(time) < lengths[:, None]
        places = (firsts[:, None] + np.arange(time) * count) * real
        sources = np.full(self.shape[0] * count, -1)
        sources[places[real]] = np.flatnonzero(real)
        self.places, self.sources = torch.from_numpy(places), torch.from_numpy(sources.clip(0))
        self.gaps = torch.from_numpy(sources < 0).view(*self.shape, 1)

    def packed(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.sources).unflatten(0, self.shape)

    def padded(self, packed: Tensor) -> Tensor:
        return packed.flatten(0, 1).index_select(0, self.places.flatten()).unflatten(0, self.places.shape)

    def run(self, directions: Sequence[Any], packed: Tensor) -> Tensor:
        """One layer, given as an `nn.LSTM` for each direction."""
        weights = []
        for layer in directions:
            from_input, *others = layer.all_weights[0]
            weights += [torch.nn.functional.pad(from_input, (0, 1), value=_SHUT), *others]
        zeros = packed.new_zeros(len(directions), self.shape[1], layer.hidden_size)
        marked = torch.cat([packed, self.gaps], 2)
        return torch.lstm(marked, (zeros, zeros), weights, True, 1, 0.0, layer.training, len(directions) == 2, False)[0]
