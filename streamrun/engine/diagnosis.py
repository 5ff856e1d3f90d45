"""Says where a run went wrong: the component, and the rows that it was working on."""

import traceback
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from streamrun.data.plan import Batch
from streamrun.engine.step import NotFinite, Step
from streamrun.errors import Failure
from streamrun.graph.declaration import LOSS, MODEL
from streamrun.graph.program import ComponentError
from streamrun.graph.store import Store
from streamrun.graph.values import Loss, Padded
from streamrun.plugins import users_frames

_ROWS_NAMED = 8


def explain(error: Exception, when: str, store: Store, batches: Sequence[Batch], step: Step | None = None) -> Failure:
    rows = _rows(store, batches)
    if isinstance(error, NotFinite) and step:
        return Failure(f"{when}: {_not_finite(error, step, batches)}")
    cause = error.__cause__ if isinstance(error, ComponentError) and error.__cause__ else error
    where = f" in '{error.node.name}'" if isinstance(error, ComponentError) else ""
    if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(cause):
        advice = (
            "Lower training.batch_size and raise training.accumulate" if step else "Lower training.scoring_batch_size"
        )
        return Failure(f"{when}: out of memory{where}, on {rows}. {advice}.")
    trace = "".join(traceback.format_list(users_frames(cause)))
    return Failure(f"{when}: an error{where}, on {rows}.\n{trace}{type(cause).__name__}: {cause}")


def _not_finite(error: NotFinite, step: Step, batches: Sequence[Batch]) -> str:
    store, routes = step.store, error.routes
    advice = "Try a lower training.optimizer.lr, or training.clip_norm."
    losses = [name for name in step.objective.names if name in routes.streams and _bad_rows(routes.streams[name]).any()]
    for node in store.graph.needed(losses):
        for name in node.outputs if node.role in (MODEL, LOSS) else ():
            if name in routes.streams and (bad := _bad_rows(routes.streams[name])).any():
                positions = batches[-1].positions[routes.chosen(node.cover).cpu().numpy()]
                rows = _named(store, positions if node.role == LOSS else positions[bad.cpu().numpy()])
                spoils = "" if node.role == LOSS else f", and so '{losses[0]}' is not finite"
                return f"'{node.name}' gave NaN or infinity on {rows}{spoils}. {advice}"
    bad_weights = {
        id(w)
        for w, g in zip(step.optimizer.weights, error.gradients, strict=True)
        if g is not None and not g.isfinite().all()
    }
    # Gradients flow backwards, so the last such component is nearest to the cause.
    owners = [node.name for node in store.graph.nodes.values() if any(id(w) in bad_weights for w in node.weights)]
    what = f"the gradient of '{owners[-1]}'" if owners else "a loss"
    return f"{what} is NaN or infinite, on {_rows(store, batches)}. {advice}"


def _bad_rows(value: Tensor | Padded | Loss) -> Tensor:
    if isinstance(value, Loss):
        return ~value.total.isfinite().all()[None]
    if isinstance(value, Padded):
        return (~value.values.isfinite().reshape(*value.mask.shape, -1).all(2) & value.mask).any(1)
    return ~value.isfinite().reshape(len(value), -1).all(1)


def _rows(store: Store, batches: Sequence[Batch]) -> str:
    return _named(store, np.concatenate([batch.positions for batch in batches]))


def _named(store: Store, positions: np.ndarray) -> str:
    """Rows by their number in the source, as exports give them."""
    positions = np.sort(positions)
    counts = tuple(np.diff(np.searchsorted(positions, store.starts)).tolist())
    parts = []
    for name, rows in store.rows_in(Batch(counts, positions)):
        more = f" and {rows.size - _ROWS_NAMED:,} more" if rows.size > _ROWS_NAMED else ""
        parts.append(f"row{'s' * (rows.size > 1)} {', '.join(map(str, rows.numbers[:_ROWS_NAMED]))}{more} of '{name}'")
    return "; ".join(parts) or "no rows"
