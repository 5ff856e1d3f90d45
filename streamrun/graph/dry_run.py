"""Runs a few rows through one component, to learn its outputs and to catch what would give wrong numbers."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from streamrun.errors import Mistake
from streamrun.graph.calling import adapt_outputs, named_outputs
from streamrun.graph.declaration import LOSS, METRIC, MODEL
from streamrun.graph.node import Node
from streamrun.graph.spec import Spec
from streamrun.graph.values import Gathered, Loss, Padded, Score, Value, map_rows, tensor_of

ROWS = 5
_MORE_PADDING = 2

_READS_BACK = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__"}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_COPIES_FROM_HOST = {"tensor", "_pack_padded_sequence"}


class _Watch(TorchFunctionMode):
    """Sees every torch call: how much is computed, and whether a CUDA graph could replay it."""

    def __init__(self) -> None:
        super().__init__()
        self.elements = 0
        self.blocker: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _READS_BACK | _SHAPED_BY_VALUES | _COPIES_FROM_HOST:
            self.blocker = self.blocker or f"calls {name.strip('_')}(), which waits for the device"
        elif name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices):
                self.blocker = self.blocker or "indexes with a mask, which waits for the device"
        made = result[0] if isinstance(result, tuple) and result else result
        if isinstance(made, Tensor) and made.shape and made.shape[0] % ROWS == 0 and made._base is None:
            self.elements += made.numel()
        return result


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
    """Sets the node's role, call, blocker and footprint. Returns the names of its outputs; a lone one is ""."""
    result, node.blocker, node.footprint = _watched(node, call, values)
    if node.module is not None and not (node.blocker or node.common.freeze):
        with _training(node.module):
            _, node.blocker, _ = _watched(node, call, values)

    is_mean = isinstance(result, Tensor) and result.ndim == 0
    if is_mean:
        twice = [map_rows(lambda rows: torch.cat([rows, rows]), value) for value in values]
        if result != 0 and _same([_seeded(call, twice)], [2 * result]):
            raise Mistake("returns a sum over the rows. Return their mean, or Loss(total, count).")
        call = _as_loss(call)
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
    return list(lenders)


@contextmanager
def _training(module: nn.Module) -> Iterator[None]:
    """Training mode, which leaves no trace in buffers or random state."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            module.train()
            yield
    finally:
        module.eval()
        for name, saved in buffers.items():
            module.get_buffer(name).copy_(saved)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _watched(node: Node, call: Callable[..., Any], values: Sequence[Any]) -> tuple[Any, str | None, float]:
    """A call's result, why a CUDA graph cannot replay it, and the elements that it computes for each row."""
    call(*values)  # lazy layers and caches settle before anything is watched
    before = _python_state(node)
    with _Watch() as watch:
        result = _seeded(call, values)
    changed = "keeps state or draws random numbers in Python" if _python_state(node) != before else None
    return result, watch.blocker or changed, watch.elements / ROWS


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


def _as_loss(call: Callable[..., Any]) -> Callable[..., Loss]:
    def loss(*values: Any) -> Loss:
        rows = tensor_of(values[0]).shape[0]
        return Loss(call(*values) * rows, rows)

    return loss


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


def _python_state(node: Node) -> tuple[Any, ...]:
    parts = node.module.modules() if node.module is not None else [node.instance]
    counters = [
        value for part in parts for value in getattr(part, "__dict__", {}).values() if isinstance(value, int | float)
    ]
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], repr(counters)
