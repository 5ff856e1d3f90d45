import torch
from torch import nn

from streamrun.graph import Features, Probability, Spec


class Centre(nn.Module):
    """Subtracts a running mean, and applies a learned gain."""

    def __init__(self, x: Spec, *, momentum: Probability = 0.1) -> None:
        super().__init__()
        self.momentum = momentum
        self.gain = nn.Parameter(torch.ones(x.width))
        self.register_buffer("mean", torch.zeros(x.width))

    def forward(self, x: Features) -> Features:
        if self.training:
            self.mean.lerp_(x.detach().mean(0), self.momentum)
        return (x - self.mean) * self.gain
