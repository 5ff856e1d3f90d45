"""Losses and metrics that return one number, the mean over their rows, as torch's own do."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from streamrun.errors import Mistake
from streamrun.graph.node import Adapter, Call
from streamrun.graph.spec import Scale
from streamrun.graph.values import Loss, Padded, Score, map_rows, rows_at, tensor_of


def as_sums(call: Call, values: Sequence[Any]) -> Adapter:
    """Makes it a loss if a gradient flows through it on these rows, and otherwise a metric."""
    with torch.enable_grad(), torch.random.fork_rng(devices=[]):
        tracked = [map_rows(_with_gradient, value) for value in values]
        kind = Loss if call(*tracked).requires_grad else Score
    _require_mean(call, values, kind is Loss)

    def adapter(mean: Call) -> Call:
        def sums(*values: Any) -> Loss | Score:
            rows = tensor_of(values[0]).shape[0]
            return kind(mean(*values) * rows, rows)

        return sums

    return adapter


def in_own_units(scales: Sequence[Scale | None]) -> Adapter:
    """One number cannot be turned back into the target's units, so its inputs are."""

    @functools.cache  # a replayed step cannot copy from the host
    def constants(scale: Scale, device: torch.device) -> tuple[Tensor, ...]:
        return torch.tensor(scale, dtype=torch.float32, device=device).unbind()

    def restored(value: Any, scale: Scale | None) -> Any:
        if scale is None:
            return value
        mean, std = constants(scale, tensor_of(value).device)
        own = tensor_of(value).float() * std + mean
        return Padded(own, value.lengths) if isinstance(value, Padded) else own

    def adapter(call: Call) -> Call:
        return lambda *values: call(*map(restored, values, scales))

    return adapter


def _with_gradient(rows: Tensor) -> Tensor:
    return rows.detach().requires_grad_(rows.is_floating_point())


def _require_mean(call: Call, values: Sequence[Any], is_loss: bool) -> None:
    """A loss may compare rows on purpose, as a contrastive one does."""

    def on(rows: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            result: Tensor = call(*(rows_at(value, rows) for value in values))
        return result.double()

    rows = torch.arange(len(tensor_of(values[0])))
    whole = on(rows)
    if whole != 0 and on(rows.repeat(2)).isclose(2 * whole, rtol=1e-3, atol=0):
        raise Mistake("returns a sum over the rows. Return their mean, or Loss(total, count).")
    shapes = {value.shape[1:] for value in values if isinstance(value, Tensor) and value.is_floating_point()}
    may_broadcast = {(), (1,)} <= shapes
    if is_loss and not may_broadcast:
        return
    if torch.stack([on(row.repeat(2)) for row in rows]).mean().isclose(whole, rtol=1e-3, atol=1e-5, equal_nan=True):
        return
    if may_broadcast:
        raise Mistake(
            "gets a float and a float[1], and broadcasts each row against all the others. "
            "Give both one shape, as with {type: reshape, shape: 1}."
        )
    raise Mistake("is no mean over the rows, so the batch size would change it. Return a Score or a Gathered.")
