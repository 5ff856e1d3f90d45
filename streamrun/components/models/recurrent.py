"""Recurrent layers."""

from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from streamrun.components.models.layers import Dropout
from streamrun.components.models.packed_lstm import Lanes, PackedLSTM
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
    if cell == "lstm":
        return PackedLSTM(width, size, batch_first=True)
    if cell == "gru":
        return nn.GRU(width, size, batch_first=True)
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
        self.cell, self.size = cell, size
        self.directions = 2 if bidirectional else 1
        # Packed sequences need the lengths on the host, so the second direction is a layer of its own on reversed rows.
        self.layers = nn.ModuleList()
        width = x.width
        for _ in range(layers):
            self.layers.extend(recurrent_layer(cell, width, size) for _ in range(self.directions))
            width = size * self.directions
        self.dropout = Dropout(dropout)
        self.bridge = nn.Linear(initial.width, len(self.layers) * size) if initial else None
        self.initial = nn.Parameter(torch.zeros(1, len(self.layers) * size)) if learn_initial else None

    def forward(self, x: Steps, initial: Vector | None = None) -> States:
        lengths = x.lengths
        first = self.initial if self.bridge is None else self.bridge(initial).tanh()
        in_lanes = first is None and self._gains_from_lanes(x)
        values = self._run_in_lanes(x) if in_lanes else self._run_padded(x, first)
        final = last_step(Padded(values[..., : self.size], lengths))
        if self.directions == 2:
            final = torch.cat([final, values[:, 0, self.size :] * (lengths > 0)[:, None]], 1)
        return States(Padded(values, lengths), final)

    def _gains_from_lanes(self, x: Padded) -> bool:
        takes_lanes = all(isinstance(layer, PackedLSTM) for layer in self.layers)
        return takes_lanes and on_cpu(x.values) and int(x.lengths.min()) < x.values.shape[1]

    def _run_in_lanes(self, x: Padded) -> Tensor:
        lanes = Lanes(x)
        values = lanes.packed(x.values)
        for index in range(0, len(self.layers), self.directions):
            output, _ = self.layers[index](values, gaps=lanes.gaps)
            if self.directions == 2:
                reverse, _ = self.layers[index + 1](values.flip(0), gaps=lanes.gaps.flip(0))
                output = torch.cat([output, reverse.flip(0)], 2)
            values = self.dropout(output)
        return lanes.padded(values)

    def _run_padded(self, x: Padded, first: Tensor | None) -> Tensor:
        values, lengths = x
        states: list[Any] = [None] * len(self.layers)
        if first is not None:
            hiddens = first.expand(values.shape[0], -1).split(self.size, 1)
            states = [first_state(self.cell, hidden) for hidden in hiddens]
        steps = torch.arange(values.shape[1], device=lengths.device)
        backwards = torch.where(x.mask, lengths[:, None] - 1 - steps, steps)[..., None]

        def flipped(sequences: Tensor) -> Tensor:
            """Each row's real steps in reverse, with the padding still at the end."""
            return sequences.gather(1, backwards.expand_as(sequences))

        for index in range(0, len(self.layers), self.directions):
            output, _ = self.layers[index](values, states[index])
            if self.directions == 2:
                reverse, _ = self.layers[index + 1](flipped(values), states[index + 1])
                output = torch.cat([output, flipped(reverse)], 2)
            values = self.dropout(output)
        return values


def first_state(cell: Cell, hidden: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    """A hidden state in the form that the cell takes. An LSTM's cell state starts at zero."""
    hidden = hidden[None].contiguous()
    return (hidden, torch.zeros_like(hidden)) if cell == "lstm" else hidden
