"""The multi-layer perceptron."""

from torch import nn

from streamrun.components.models.layers import ACTIVATIONS, Activation, Dropout, Norm
from streamrun.graph import Count, Features, Mistake, OneOrMore, Probability, Size, Spec

__all__ = ["MLP"]


class MLP(nn.Module):
    """Linear layers on the last axis. Each hidden one is followed by norm, activation and dropout.

    size: The width of the output: a number, or a stream such as the target, whose classes or units it then takes.
    hidden: The widths of the hidden layers. With none, this is one linear layer.
    """

    def __init__(
        self,
        x: Spec,
        *,
        size: Size,
        hidden: OneOrMore[Count] = [],  # noqa: B006
        activation: Activation = "relu",
        dropout: Probability = 0.0,
        norm: Norm = "none",
    ) -> None:
        super().__init__()
        if norm == "batch" and x.is_sequence:
            raise Mistake("batch norm would count a sequence's padding. Use norm: layer.")
        if not hidden and (dropout or norm != "none"):
            raise Mistake("'dropout' and 'norm' follow hidden layers, and there are none. Set 'hidden'.")
        self.layers = nn.Sequential()
        width = x.width
        for next_width in hidden:
            self.layers.append(nn.Linear(width, next_width))
            width = next_width
            if norm != "none":
                self.layers.append(nn.BatchNorm1d(width) if norm == "batch" else nn.LayerNorm(width))
            self.layers.append(ACTIVATIONS[activation]())
            if dropout:
                self.layers.append(Dropout(dropout))
        self.layers.append(nn.Linear(width, size))

    def forward(self, x: Features) -> Features:
        return self.layers(x)
