"""Recurrent layers."""

from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from streamrun.components.models.layers import Dropout
from streamrun.components.models.packed_lstm import Lanes
from streamrun.components.models.pooling import last_step
from streamrun.graph import Count, Mistake, Padded, Port, Probability, Spec, Steps
from streamrun.graph.tracing import on_cpu

__all__ = ["RNN"]

Cell = Literal["lstm", "gru", "tanh", "relu"]
Vector = Annotated[Tensor, Port("float", "width", matched=False)]


class States(NamedTuple):
    states: Padded
    final: Tensor


def recurrent_layer(cell: Cell, width: int, size: int) -> nn.RNNBase:
    if cell in ("lstm", "gru"):
        return (nn.LSTM if cell == "lstm" else nn.GRU)(width, size, batch_first=True)
    return nn.RNN(width, size, nonlinearity=cell, batch_first=True)


class RNN(nn.Module):
    """Recurrent layers. `states` has the last layer's output at each step, and `final` its output after the whole row.

    The stream at `initial` is projected to the first hidden state of every layer and direction.

    cell: `tanh` and `relu` are the plain cell with that activation.
    size: The width of the state. Both directions together give twice that.
    dropout: Applied to the output of every layer, the last included.
    learn_initial: Learns the first hidden state, which is otherwise zero.
    """

    def __init__(
        self,
        x: Spec,
        initial: Spec | None,
        *,
        size: Count,
        cell: Cell = "lstm",
        layers: Count = 1,
        bidirectional: bool = False,
        dropout: Probability = 0.0,
        learn_initial: bool = False,
    ) -> None:
        super().__init__()
        if initial and learn_initial:
            raise Mistake("'learn_initial' has no effect, since the first state comes from a stream.")
        self.cell, self.size, self.directions = cell, size, 1 + bidirectional
        widths = [x.width, *[size * self.directions] * (layers - 1)]
        # Packed sequences need the lengths on the host, so the second direction is a layer of its own on reversed rows.
        self.layers = nn.ModuleList(
            recurrent_layer(cell, width, size) for width in widths for _ in range(self.directions)
        )
        self.dropout = Dropout(dropout)
        self.bridge = nn.Linear(initial.width, len(self.layers) * size) if initial else None
        self.initial = nn.Parameter(torch.zeros(1, len(self.layers) * size)) if learn_initial else None

    def forward(self, x: Steps, initial: Vector | None = None) -> States:
        values, lengths = x
        first = self.bridge(initial).tanh() if self.bridge else self.initial
        if first is None and self.cell == "lstm" and on_cpu(values) and lengths.min() < values.shape[1]:
            values = self._in_lanes(x)
        else:
            values = self._padded(x, first)
        final = last_step(Padded(values[..., : self.size], lengths))
        if self.directions == 2:
            final = torch.cat([final, values[:, 0, self.size :] * (lengths > 0)[:, None]], 1)
        return States(Padded(values, lengths), final)

    def _in_lanes(self, x: Padded) -> Tensor:
        lanes, layers = Lanes(x), [*self.layers]
        values = lanes.packed(x.values)
        for start in range(0, len(layers), self.directions):
            values = self.dropout(lanes.run(layers[start : start + self.directions], values))
        return lanes.padded(values)

    def _padded(self, x: Padded, first: Tensor | None) -> Tensor:
        values, lengths = x
        firsts = [None] * len(self.layers) if first is None else first.expand(len(values), -1).split(self.size, 1)
        steps = torch.arange(values.shape[1], device=lengths.device)
        back = torch.where(x.mask, lengths[:, None] - 1 - steps, steps)[..., None]
        for start in range(0, len(self.layers), self.directions):
            output = _run(self.layers[start], values, firsts[start])
            if self.directions == 2:
                reverse = _run(self.layers[start + 1], values.gather(1, back.expand_as(values)), firsts[start + 1])
                output = torch.cat([output, reverse.gather(1, back.expand_as(reverse))], 2)
            values = self.dropout(output)
        return values


def first_state(layer: nn.Module, hidden: Tensor | None) -> Any:
    """A hidden state in the form that the layer takes. An LSTM's cell state starts at zero."""
    if hidden is None:
        return None
    hidden = hidden[None].contiguous()
    return (hidden, torch.zeros_like(hidden)) if isinstance(layer, nn.LSTM) else hidden


def _run(layer: nn.Module, values: Tensor, first: Tensor | None) -> Tensor:
    return layer(values, first_state(layer, first))[0]
