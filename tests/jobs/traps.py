"""A user's module that goes wrong on request. TRAP is `what:step` or `what:step:rank`."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import Tensor, nn

from streamrun.graph import Column, Features, Ragged


def sprung(step):
    what, at, *rank = os.environ.get("TRAP", ":0").split(":")
    return what if step == int(at) and (not rank or int(rank[0]) == torch.distributed.get_rank()) else None


class Trap(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, x: Features) -> Features:
        if not (self.training and torch.is_grad_enabled()):  # the dry run has no gradients
            return x
        self.steps += 1
        match sprung(int(self.steps)):
            case "nan":
                return x.index_fill(0, torch.tensor([2]), torch.nan)
            case "gradient":
                return x + (x - x.detach()).abs().sqrt()
            case "raise":
                raise ValueError("the trap has sprung")
            case "memory":
                torch.empty(2**58)
            case "hang":
                Path("hanging").write_text(str(os.getpid()))
                while not Path("released").exists():
                    time.sleep(0.01)
            case name if name:
                os.kill(os.getpid(), getattr(signal, name))
        return x


class Stumbling(torch.optim.SGD):
    calls = 0

    def step(self, closure=None):
        self.calls += 1
        if sprung(-self.calls) == "raise":
            raise KeyError("the optimizer has stumbled")
        super().step()
        if sprung(-self.calls) == "overflow":
            self.param_groups[0]["params"][0].data.fill_(torch.inf)


class Unsteady:
    """An encoder with a part that runs on each batch."""

    def encode(self, column: Column):
        return Ragged(column.numbers().reshape(-1, 1), torch.ones(len(column.numbers())))

    def expand(self, value) -> Tensor:
        if os.environ.get("TRAP") == "encoder:0" and torch.is_grad_enabled():
            raise OSError("the encoder has stumbled")
        return value
