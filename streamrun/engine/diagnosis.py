"""Says where a run went wrong: the component, and the rows that it was working on."""

import traceback
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from streamrun.engine.optim import Optimizer
from streamrun.engine.schedule import Schedule
from streamrun.engine.step import NotFinite, Step
from streamrun.errors import Failure
from streamrun.graph.declaration import LOSS, MODEL
from streamrun.graph.graph import Graph
from streamrun.graph.model import ComponentError
from streamrun.graph.values import Loss, Padded
from streamrun.loader.batch_sampler import Batch
from streamrun.loader.encoded_split import EncodedSplit
from streamrun.plugins import users_frames

_ROWS_NAMED = 8
_DIVERGED = "Try a lower training.optimizer.lr, or training.clip_norm."


def explain(
    error: Exception, when: str, store: EncodedSplit, batches: Sequence[Batch], step: Step | None = None
) -> Failure:
    """`batches` are those in hand, if any were. `step` is given if the error came from within it."""
    if isinstance(error, NotFinite) and step:
        # Every rank is here. The one that held the bad rows knows most.
        found = step.ranks.gather((_not_finite(error, step, batches), batches))
        everyones = [batch for _, own in found for batch in own]
        what = next((cause for cause, _ in found if cause), None) or _bad_gradient(error, step, everyones)
        return Failure(f"{when}: {what}. {_DIVERGED}")
    cause = error.__cause__ if isinstance(error, ComponentError) and error.__cause__ else error
    where = _culprit(error, store.graph) + (f", on {_rows(store, batches)}" if batches else "")
    if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(cause):
        advice = (
            "Divide training.batch_size and multiply training.accumulate by the same number"
            if step
            else "Lower training.scoring_batch_size"
        )
        return Failure(f"{when}: out of memory{where}. {advice}.")
    trace = "".join(traceback.format_list(users_frames(cause)))
    return Failure(f"{when}: an error{where}.\n{trace}{type(cause).__name__}: {cause}")


def require_finite(graph: Graph, when: str) -> None:
    """Finite gradients can still overflow a weight, and such weights must never replace a good checkpoint."""
    for node in graph.nodes.values():
        extremes = [x for w in node.weights if w.requires_grad and w.numel() for x in torch.aminmax(w.detach())]
        if extremes and not torch.stack(extremes).isfinite().all():
            raise Failure(f"{when}: the optimizer made the weights of '{node.name}' NaN or infinite. {_DIVERGED}")


def _culprit(error: Exception, graph: Graph) -> str:
    """The outermost component, optimizer or schedule that the exception came through."""
    if isinstance(error, ComponentError):
        return f" in '{error.node.name}'"
    names = {id(node.instance): f" in '{node.name}'" for node in reversed(graph.nodes.values())}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if isinstance(owner, Optimizer | Schedule):
            return f" in the {type(owner).__name__.lower()}"
        if id(owner) in names:
            return names[id(owner)]
    return ""


def _not_finite(error: NotFinite, step: Step, batches: Sequence[Batch]) -> str | None:
    """The first stream that is not finite."""
    store, routes = step.store, error.routes
    losses = [name for name in step.objective.names if name in routes.streams and _bad_rows(routes.streams[name]).any()]
    for node in store.graph.needed(losses):
        for name in node.outputs if node.role in (MODEL, LOSS) else ():
            if name in routes.streams and (bad := _bad_rows(routes.streams[name])).any():
                positions = batches[-1].positions[routes.chosen(node.cover).cpu().numpy()]
                rows = _named(store, positions if node.role == LOSS else positions[bad.cpu().numpy()])
                spoils = "" if node.role == LOSS else f", and so '{losses[0]}' is not finite"
                return f"'{node.name}' gave NaN or infinity on {rows}{spoils}"
    return None


def _bad_gradient(error: NotFinite, step: Step, batches: Sequence[Batch]) -> str:
    store = step.store
    bad_weights = {
        id(w)
        for w, g in zip(step.optimizer.weights, error.gradients, strict=True)
        if g is not None and not g.to_dense().isfinite().all()
    }
    # Gradients flow backwards, so the last such component is nearest to the cause.
    owners = [node.name for node in store.graph.nodes.values() if any(id(w) in bad_weights for w in node.weights)]
    what = f"the gradient of '{owners[-1]}'" if owners else "a loss"
    return f"{what} is NaN or infinite, on {_rows(store, batches)}"


def _bad_rows(value: Tensor | Padded | Loss) -> Tensor:
    if isinstance(value, Loss):
        return ~value.total.isfinite().all()[None]
    if isinstance(value, Padded):
        return (~value.values.isfinite().reshape(*value.mask.shape, -1).all(2) & value.mask).any(1)
    return ~value.isfinite().reshape(len(value), -1).all(1)


def _rows(store: EncodedSplit, batches: Sequence[Batch]) -> str:
    return _named(store, np.concatenate([batch.positions for batch in batches]))


def _named(store: EncodedSplit, positions: np.ndarray) -> str:
    """Rows by their number in the source, as exports give them."""
    positions = np.sort(positions)
    counts = tuple(np.diff(np.searchsorted(positions, store.starts)).tolist())
    parts = []
    for name, rows in store.rows_in(Batch(counts, positions)):
        more = f" and {rows.size - _ROWS_NAMED:,} more" if rows.size > _ROWS_NAMED else ""
        parts.append(f"row{'s' * (rows.size > 1)} {', '.join(map(str, rows.numbers[:_ROWS_NAMED]))}{more} of '{name}'")
    return "; ".join(parts) or "no rows"
