"""Runs a few rows through one component, to learn its outputs and to catch what would give wrong numbers."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from streamrun.errors import Mistake
from streamrun.graph.calling import adapt_outputs, named_outputs
from streamrun.graph.declaration import LOSS, METRIC, MODEL
from streamrun.graph.node import Node
from streamrun.graph.scalar_losses import as_sums
from streamrun.graph.spec import Spec
from streamrun.graph.tracing import OpTracer, is_view
from streamrun.graph.values import Gathered, Loss, Padded, Partial, Score, Value, tensor_of

ROWS = 5
_MORE_PADDING = 2


def spec_of(value: Value) -> Spec:
    tensor = tensor_of(value)
    element = "float" if tensor.is_floating_point() else "bool" if tensor.dtype == torch.bool else "int"
    return Spec(element, (None, *tensor.shape[2:]) if isinstance(value, Padded) else tuple(tensor.shape[1:]))


def blank_rows(spec: Spec) -> Value:
    """Rows that stand in for real ones, where a run is opened without its data."""
    dtype = {"float": torch.float32, "bool": torch.bool}.get(spec.element, torch.int64)
    values = torch.zeros(ROWS, *(size or 2 for size in spec.shape), dtype=dtype)
    return Padded(values, torch.full((ROWS,), 2)) if spec.is_sequence else values


def dry_run(node: Node, call: Callable[..., Any], values: Sequence[Any]) -> list[str]:
    """Fills in what a node learns from running. Returns the names of its outputs; a lone one is ""."""
    if _changes_inputs(node, call, values):
        call = _on_copies(call)
    result, watch = _watched(node, call, values)
    node.blocker, node.activations_per_row = watch.blocker, watch.elements / ROWS
    if watch.drops_out:
        raise Mistake("applies dropout when scoring too. Use nn.Dropout, or pass training=self.training.")
    if node.module is not None and not (node.blocker or node.common.freeze):
        with _training(node.module):
            node.blocker = _watched(node, call, values)[1].blocker

    node.is_mean = isinstance(result, Tensor) and result.ndim == 0
    if node.is_mean:
        node.takes_scores = any(is_view(scores, _tensor_in(values[0])) for scores in watch.scores)
        call = as_sums(call, values)
        result = _seeded(call, values)
    wider = _seeded(call, [*map(_padded_further, values)]) if any(isinstance(v, Padded) for v in values) else result

    if isinstance(result, Loss | Score | Gathered):
        node.role, node.call = LOSS if isinstance(result, Loss) else METRIC, call
        if not isinstance(result, Gathered) and not _same(result, wider):
            raise _padding_mistake(node)
        return [""]
    outputs, wider_outputs = named_outputs(result), named_outputs(wider)
    for port in list(outputs)[1:]:
        if tensor_of(outputs[port]).shape[:1] != (ROWS,):  # no stream, such as the state of torch's recurrent layers
            del outputs[port]
    lenders = {port: _lender(node, output, wider_outputs[port], values) for port, output in outputs.items()}
    if not lenders:
        raise Mistake("returns no tensor.")
    node.role, node.call = MODEL, adapt_outputs(call, lenders)
    node.ending = watch.ending(tensor_of(next(iter(outputs.values()))))
    return list(lenders)


def _changes_inputs(node: Node, call: Callable[..., Any], values: Sequence[Any]) -> bool:
    copies = [*map(_copy, values)]
    call(*copies)  # this also lets lazy layers and caches settle before anything is watched
    if node.module is not None and not node.common.freeze:
        with _training(node.module):
            call(*copies)
    return any(_tensor_in(value)._version for value in copies if value is not None)


def _on_copies(call: Callable[..., Any]) -> Callable[..., Any]:
    """Other components and exports read the same streams."""
    return lambda *values: call(*map(_copy, values))


def _copy(value: Any) -> Any:
    if isinstance(value, Padded | Partial):
        return value._replace(values=_copy(value.values))
    return None if value is None else value.clone()


def _tensor_in(value: Value | Partial) -> Tensor:
    return value if isinstance(value, Tensor) else _tensor_in(value.values)


@contextmanager
def random_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _training(module: nn.Module) -> Iterator[None]:
    """Training mode, which leaves no trace in buffers or random state."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    try:
        with random_state_kept():
            module.train()
            yield
    finally:
        module.eval()
        for name, saved in buffers.items():
            module.get_buffer(name).copy_(saved)


def _watched(node: Node, call: Callable[..., Any], values: Sequence[Any]) -> tuple[Any, OpTracer]:
    before, tensors = _python_state(node), _kept_tensors(node)
    with OpTracer(ROWS) as watch:
        result = _seeded(call, values)
    if _python_state(node) != before:
        watch.blocker = watch.blocker or "keeps state or draws random numbers in Python"
    if any(tensors.get(key) is not tensor for key, tensor in _kept_tensors(node).items()):
        watch.blocker = watch.blocker or "replaces a tensor that it keeps, in place of changing it with copy_()"
    return result, watch


def _lender(node: Node, output: Any, wider: Any, values: Sequence[Any]) -> int | None:
    """Which input's lengths a plain tensor has, if it is a sequence."""
    if not isinstance(output, Tensor | Padded):
        raise Mistake(f"should return a tensor, and returns {type(output).__name__}.")
    if tensor_of(output).shape[:1] != (ROWS,):
        raise Mistake(
            f"should keep the rows on the first axis, and made {list(tensor_of(output).shape)} of {ROWS} rows."
        )
    lender = None
    if isinstance(output, Tensor) and output.shape != wider.shape:
        times = [value.values.shape[1] if isinstance(value, Padded) else None for value in values]
        if output.shape[1] not in times or output.shape[2:] != wider.shape[2:]:
            raise _padding_mistake(node)
        lender = times.index(output.shape[1])
        output, wider = (Padded(tensor, values[lender].lengths) for tensor in (output, wider))
    if not _same(*([value.values[value.mask] if isinstance(value, Padded) else value] for value in (output, wider))):
        raise _padding_mistake(node)
    return lender


def _padding_mistake(node: Node) -> Mistake:
    return Mistake(
        f"{node.declaration.name} lets padding reach its result, so a row would depend on its batch mates. "
        "Pool the sequence first, or take it as Padded and use its lengths."
    )


def _seeded(call: Callable[..., Any], values: Sequence[Any]) -> Any:
    with torch.random.fork_rng(devices=[]):
        return call(*values)


def _padded_further(value: Any) -> Any:
    if not isinstance(value, Padded):
        return value
    after = (0, 0) * (value.values.ndim - 2) + (0, _MORE_PADDING)
    return Padded(pad(value.values, after, value=0.5 * value.values.is_floating_point()), value.lengths)


def _same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    pairs = [[torch.as_tensor(value).double() for value in pair] for pair in zip(first, second, strict=True)]
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True) for a, b in pairs)


def _attributes(node: Node) -> Iterator[tuple[tuple[int, str], Any]]:
    for part in node.module.modules() if node.module is not None else [node.instance]:
        own = getattr(part, "__dict__", {})
        yield from (((id(part), name), value) for name, value in (own | own.get("_buffers", {})).items())


def _kept_tensors(node: Node) -> dict[tuple[int, str], Tensor]:
    return {key: value for key, value in _attributes(node) if isinstance(value, Tensor)}


def _python_state(node: Node) -> tuple[Any, ...]:
    counters = [value for _, value in _attributes(node) if isinstance(value, int | float)]
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], repr(counters)
