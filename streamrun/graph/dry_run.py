"""Runs a few rows through one component, to learn its outputs and to catch what would give wrong numbers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from streamrun.errors import Mistake
from streamrun.graph import random_state
from streamrun.graph.calling import as_streams, named_outputs
from streamrun.graph.declaration import LOSS, METRIC, MODEL
from streamrun.graph.node import Call, Node
from streamrun.graph.python_state import CodeRun, PythonState
from streamrun.graph.scalar_losses import as_sums
from streamrun.graph.spec import Spec
from streamrun.graph.tracing import OpTracer, WatchedTensor, is_view
from streamrun.graph.values import Gathered, Loss, Padded, Partial, Score, Value, tensor_of

ROWS = 5
_MORE_PADDING = 2


def spec_of(value: Value) -> Spec:
    tensor = tensor_of(value)
    element = "float" if tensor.is_floating_point() else "int"
    if tensor.dtype == torch.bool:
        element = "bool"
    return Spec(element, (None, *tensor.shape[2:]) if isinstance(value, Padded) else tuple(tensor.shape[1:]))


def blank_rows(spec: Spec) -> Value:
    """Rows that stand in for real ones, where a run is opened without its data."""
    dtype = {"float": torch.float32, "bool": torch.bool}.get(spec.element, torch.int64)
    values = torch.zeros(ROWS, *(size or 2 for size in spec.shape), dtype=dtype)
    return Padded(values, torch.full((ROWS,), 2)) if spec.is_sequence else values


def dry_run(node: Node, values: Sequence[Any]) -> list[str]:
    """Fills in what a node learns from running. Returns the names of its outputs; a lone one is ""."""
    code_run = CodeRun()
    if code_run.watch(lambda: _changes_inputs(node, values)):
        node.adapters.append(_on_copies)
    result, tracer = _traced(node, values, code_run)
    node.activations_per_row = tracer.elements / ROWS
    if tracer.drops_out:
        raise Mistake("applies dropout when scoring too. Use nn.Dropout, or pass training=self.training.")
    if node.module is not None and not node.common.freeze:
        with _training(node.module):
            _traced(node, values, code_run)

    node.is_mean = isinstance(result, Tensor) and result.ndim == 0
    if node.is_mean:
        node.takes_scores = any(is_view(scores, _tensor_in(values[0])) for scores in tracer.scores)
        node.adapters.append(as_sums(node.adapted(node.instance), values))
        result = _with_same_draws(node, values)
    wider = result
    if any(isinstance(value, Padded) for value in values):
        wider = _with_same_draws(node, [_padded_further(value) for value in values])

    if isinstance(result, Loss | Score | Gathered):
        node.role = LOSS if isinstance(result, Loss) else METRIC
        if not isinstance(result, Gathered) and not _same(result, wider):
            raise _padding_mistake(node)
        return [""]

    outputs, wider_outputs = named_outputs(result), named_outputs(wider)
    if not outputs:
        raise Mistake("returns no tensor.")
    for port in list(outputs)[1:]:
        if tensor_of(outputs[port]).shape[:1] != (ROWS,):  # no stream, such as the state of torch's recurrent layers
            del outputs[port]
    lengths_from = {port: _lengths_from(node, outputs[port], wider_outputs[port], values) for port in outputs}
    if lengths_from != {"": None}:
        node.adapters.append(partial(as_streams, lengths_from))
    node.role = MODEL
    node.ending = tracer.ending(tensor_of(next(iter(outputs.values()))))
    return list(outputs)


def _changes_inputs(node: Node, values: Sequence[Any]) -> bool:
    copies = [_copy(value) for value in values]
    watched = [WatchedTensor(_tensor_in(value)) for value in copies if value is not None]
    node.call(*copies)  # this also lets lazy layers and caches settle before anything is traced
    if node.module is not None and not node.common.freeze:
        with _training(node.module):
            node.call(*copies)
    return any(tensor.was_changed() for tensor in watched)


def _on_copies(call: Call) -> Call:
    """Other components and exports read the same streams."""
    return lambda *values: call(*map(_copy, values))


def _copy(value: Any) -> Any:
    if isinstance(value, Padded | Partial):
        return value._replace(values=_copy(value.values))
    return None if value is None else value.clone()


def _tensor_in(value: Value | Partial) -> Tensor:
    return value if isinstance(value, Tensor) else _tensor_in(value.values)


@contextmanager
def _training(module: nn.Module) -> Iterator[None]:
    """Training mode, which leaves no trace in buffers or random state."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    try:
        with random_state.preserved():
            module.train()
            yield
    finally:
        module.eval()
        for name, saved in buffers.items():
            module.get_buffer(name).copy_(saved)


def _traced(node: Node, values: Sequence[Any], code_run: CodeRun) -> tuple[Any, OpTracer]:
    """Runs the component, and notes on the node what would keep a step from being replayed."""
    tracer, before = OpTracer(ROWS), PythonState([node.instance], code_run.functions)
    result = tracer.trace(lambda: _with_same_draws(node, values))
    after = before.again()
    node.keeps_python_state |= after.has_other_values(before)
    node.capture_blocker = node.capture_blocker or tracer.capture_blocker or after.change_since(before)
    return result, tracer


def _lengths_from(node: Node, output: Any, wider: Any, values: Sequence[Any]) -> int | None:
    """Which input's lengths a plain tensor has, if it is a sequence."""
    if not isinstance(output, Tensor | Padded):
        raise Mistake(f"should return a tensor, and returns {type(output).__name__}.")
    if tensor_of(output).shape[:1] != (ROWS,):
        raise Mistake(
            f"should keep the rows on the first axis, and made {list(tensor_of(output).shape)} of {ROWS} rows."
        )
    index = None
    if isinstance(output, Tensor) and output.shape != wider.shape:
        times = [value.values.shape[1] if isinstance(value, Padded) else None for value in values]
        if output.shape[1] not in times or output.shape[2:] != wider.shape[2:]:
            raise _padding_mistake(node)
        index = times.index(output.shape[1])
        output, wider = Padded(output, values[index].lengths), Padded(wider, values[index].lengths)
    if not _same([_without_padding(output)], [_without_padding(wider)]):
        raise _padding_mistake(node)
    return index


def _without_padding(value: Value) -> Tensor:
    return value.values[value.mask] if isinstance(value, Padded) else value


def _padding_mistake(node: Node) -> Mistake:
    return Mistake(
        f"{node.declaration.name} lets padding reach its result, so a row would depend on its batch mates. "
        "Pool the sequence first, or take it as Padded and use its lengths."
    )


def _with_same_draws(node: Node, values: Sequence[Any]) -> Any:
    with torch.random.fork_rng(devices=[]):
        return node.call(*values)


def _padded_further(value: Any) -> Any:
    if not isinstance(value, Padded):
        return value
    after = (0, 0) * (value.values.ndim - 2) + (0, _MORE_PADDING)
    filler = 0.5 if value.values.is_floating_point() else 0
    return Padded(pad(value.values, after, value=filler), value.lengths)


def _same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    pairs = [[torch.as_tensor(value).double() for value in pair] for pair in zip(first, second, strict=True)]
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True) for a, b in pairs)
