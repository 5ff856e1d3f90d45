"""Components that rearrange a tensor."""

from torch import nn

from streamrun.graph import Floats, Spec

__all__ = ["Flatten"]


class Flatten(nn.Module):
    """One vector for each row, or for each step of a sequence."""

    def __init__(self, x: Spec) -> None:
        super().__init__()
        self.kept = 2 if x.is_sequence else 1

    def forward(self, x: Floats) -> Floats:
        return x.reshape(*x.shape[: self.kept], -1)
