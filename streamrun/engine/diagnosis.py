"""Says where a run went wrong: the component, and the rows that it was working on."""

import traceback
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from streamrun.engine.distributed import Distributed
from streamrun.engine.schedule import Schedule
from streamrun.errors import Failure
from streamrun.graph.declaration import LOSS, MODEL
from streamrun.graph.graph import Graph
from streamrun.graph.model import ComponentError
from streamrun.graph.routing import Routes
from streamrun.graph.values import Loss, Padded
from streamrun.loader.batch_sampler import Batch
from streamrun.loader.encoded_split import EncodedSplit
from streamrun.plugins import users_frames

_ROWS_NAMED = 8
_DIVERGED = "Try a lower training.optimizer.lr, or training.clip_norm."
_SMALLER_STEPS = "Divide training.batch_size and multiply training.accumulate by the same number."
_SMALLER_SCORING = "Lower training.scoring_batch_size."


class NotFinite(Exception):
    """A loss or a gradient is NaN or infinite. The weights have not been touched."""

    def __init__(self, routes: Routes, loss_names: Sequence[str]) -> None:
        """`routes` holds the streams of the step's last batch."""
        super().__init__()
        self.routes, self.loss_names = routes, loss_names


def explain_step(
    error: Exception, step: int, data: EncodedSplit, batches: Sequence[Batch], ranks: Distributed
) -> Failure:
    """For an error within a training step. `batches` are this rank's."""
    when = f"Step {step:,}"
    if not isinstance(error, NotFinite):
        return explain(error, when, data, batches, _SMALLER_STEPS)
    # Every rank is here. The one that held the bad rows knows most.
    found = ranks.gather((_first_bad_stream(error, data, batches[-1]), batches))
    causes = [cause for cause, _ in found if cause]
    cause = causes[0] if causes else _bad_gradient(data, [batch for _, own in found for batch in own])
    return Failure(f"{when}: {cause}. {_DIVERGED}")


def explain(
    error: Exception, when: str, data: EncodedSplit, batches: Sequence[Batch], memory_advice: str = _SMALLER_SCORING
) -> Failure:
    """`batches` are those in hand, if any were."""
    cause = error.__cause__ if isinstance(error, ComponentError) and error.__cause__ else error
    where = _culprit(error, data.graph)
    if batches:
        where += f", on {_rows(data, batches)}"
    # On a CPU, torch raises no class of its own for it.
    if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(cause):
        return Failure(f"{when}: out of memory{where}. {memory_advice}")
    trace = "".join(traceback.format_list(users_frames(cause)))
    return Failure(f"{when}: an error{where}.\n{trace}{type(cause).__name__}: {cause}")


def require_finite_weights(graph: Graph, when: str) -> None:
    """Finite gradients can still overflow a weight, and such weights must never replace a good checkpoint."""
    for node in graph.nodes.values():
        trained = [weight.detach() for weight in node.weights if weight.requires_grad and weight.numel()]
        extremes = [extreme for weight in trained for extreme in torch.aminmax(weight)]
        if extremes and not torch.stack(extremes).isfinite().all():
            raise Failure(f"{when}: the optimizer made the weights of '{node.name}' NaN or infinite. {_DIVERGED}")


def _culprit(error: Exception, graph: Graph) -> str:
    """The outermost component, optimizer or schedule that the exception came through."""
    if isinstance(error, ComponentError):
        return f" in '{error.name}'"
    names = {id(node.instance): node.name for node in reversed(graph.nodes.values())}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if isinstance(owner, torch.optim.Optimizer):
            return " in the optimizer"
        if isinstance(owner, Schedule):
            return " in the schedule"
        if id(owner) in names:
            return f" in '{names[id(owner)]}'"
    return ""


def _first_bad_stream(error: NotFinite, data: EncodedSplit, batch: Batch) -> str | None:
    routes = error.routes
    spoilt = [name for name in error.loss_names if name in routes.streams and _bad_rows(routes.streams[name]).any()]
    for node in data.graph.needed(spoilt):
        if node.role not in (MODEL, LOSS):
            continue
        for name in node.outputs:
            if name not in routes.streams:
                continue
            bad = _bad_rows(routes.streams[name]).cpu().numpy()
            if not bad.any():
                continue
            positions = batch.positions[routes.chosen(node.cover).cpu().numpy()]
            if node.role == LOSS:
                return f"'{node.name}' gave NaN or infinity on {_named(data, positions)}"
            rows = _named(data, positions[bad])
            return f"'{node.name}' gave NaN or infinity on {rows}, and so '{spoilt[0]}' is not finite"
    return None


def _bad_gradient(data: EncodedSplit, batches: Sequence[Batch]) -> str:
    what = "a loss"
    for node in data.graph.nodes.values():
        # Gradients flow backwards, so the last such component is nearest to the cause.
        if any(weight.grad is not None and not weight.grad.isfinite().all() for weight in node.weights):
            what = f"the gradient of '{node.name}'"
    return f"{what} is NaN or infinite, on {_rows(data, batches)}"


def _bad_rows(value: Tensor | Padded | Loss) -> Tensor:
    if isinstance(value, Loss):
        return ~value.total.isfinite().all()[None]
    if isinstance(value, Padded):
        return (~value.values.isfinite().reshape(*value.mask.shape, -1).all(2) & value.mask).any(1)
    return ~value.isfinite().reshape(len(value), -1).all(1)


def _rows(data: EncodedSplit, batches: Sequence[Batch]) -> str:
    return _named(data, np.concatenate([batch.positions for batch in batches]))


def _named(data: EncodedSplit, positions: np.ndarray) -> str:
    """Rows by their number in the source, as exports give them."""
    positions = np.sort(positions)
    counts = tuple(np.diff(np.searchsorted(positions, data.starts)).tolist())
    parts = []
    for name, rows in data.rows_in(Batch(counts, positions)):
        numbers = ", ".join(map(str, rows.numbers[:_ROWS_NAMED]))
        if rows.size > _ROWS_NAMED:
            numbers += f" and {rows.size - _ROWS_NAMED:,} more"
        parts.append(f"{'row' if rows.size == 1 else 'rows'} {numbers} of '{name}'")
    return "; ".join(parts) or "no rows"
