"""Checks a recording against the plain step, from the same state and on a batch that it was not recorded on."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from streamrun.engine.step import Phase
from streamrun.graph import random_state
from streamrun.graph.values import Loss

# On a GPU, some kernels sum in an order of their own, and Adam magnifies the difference where a gradient is all noise.
_GPU_TOLERANCE = 0.05

Groups = dict[str, list[Tensor]]  # by what a message calls them


class Outcome(NamedTuple):
    """Copies of all that a step gave and changed."""

    tensors: Groups
    random_state: dict[str, Any]


class Snapshot:
    """The tensors that a step may change, as they are now."""

    def __init__(self, phase: Phase, live: Groups) -> None:
        self.phase, self.device, self.live = phase, phase.data.graph.device, live
        self.saved = _copies(live)
        self.random_state = random_state.get_state(self.device)

    @torch.no_grad()
    def restore(self) -> None:
        for name, tensors in self.live.items():
            for tensor, saved in zip(tensors, self.saved[name], strict=True):
                if not _are_equal(tensor, saved):  # a constant may be one that cannot be written to
                    tensor.copy_(saved)
        random_state.set_state(self.device, self.random_state)

    def outcome_of(self, step: Callable[[], dict[str, Loss]]) -> Outcome:
        """Takes the step from the saved state."""
        self.restore()
        results = self._results(step())
        return Outcome(_copies(results), random_state.get_state(self.device))

    def difference(self, replayed: Outcome, losses: dict[str, Loss]) -> str | None:
        """What a replay gave otherwise than the plain step, which has just run and returned these losses."""
        for name, plain in self._results(losses).items():
            if len(plain) != len(replayed.tensors[name]) or not self._agree(plain, replayed.tensors[name], name):
                return name
        now = random_state.get_state(self.device)
        if any(not now[kind].equal(replayed.random_state[kind]) for kind in ("cpu", self.device.type)):
            return "random numbers"
        return None

    def _results(self, losses: dict[str, Loss]) -> Groups:
        return {"losses": [loss.total for loss in losses.values()], "gradients": self.phase.gradients(), **self.live}

    @torch.no_grad()
    def _agree(self, plain: list[Tensor], replayed: list[Tensor], name: str) -> bool:
        """Exactly on a CPU. On a GPU, within a small part of what the step itself changed."""
        if all(map(_are_equal, plain, replayed)):
            return True
        if self.device.type == "cpu":
            return False
        before = self.saved.get(name) or [torch.zeros_like(tensor) for tensor in plain]
        return _distance(plain, replayed) <= _GPU_TOLERANCE * _distance(plain, before)


def size_in_bytes(groups: Groups) -> int:
    return sum(tensor.nbytes for tensors in groups.values() for tensor in tensors)


def _copies(groups: Groups) -> Groups:
    return {name: [tensor.detach().clone() for tensor in tensors] for name, tensors in groups.items()}


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.equal(second):
        return True
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())


def _distance(first: Iterable[Tensor], second: Iterable[Tensor]) -> float:
    # Equal infinities, as in an attention mask, are no distance apart.
    differences = (torch.where(a == b, 0.0, a.double() - b.double()) for a, b in zip(first, second, strict=True))
    return float(sum(float(difference.square().sum()) for difference in differences) ** 0.5)
