"""What every component must do. Each check returns what is wrong, or None."""

from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from streamrun.config.signature import evaluated
from streamrun.errors import counted
from streamrun.graph.declaration import ENCODER, EXPORTER, LOSS, METRIC, MODEL
from streamrun.graph.dry_run import spec_of
from streamrun.graph.ports import Port
from streamrun.graph.values import Gathered, Padded, Value, tensor_of
from streamrun.jobs.exports import run_exporter, streams_for
from streamrun.loader.encoded_split import EncodedSplit
from streamrun.testing.trial import NAME, Trial, part_of, unpadded

Results = dict[str, list[Tensor]]


def ports(trial: Trial) -> str | None:
    for rows, training in [(1, False), (trial.size, False), (1, True), (trial.size, True)]:
        outputs = trial.outputs(trial.inputs(slice(rows)), training)
        for (name, output), port in zip(outputs.items(), _declared_ports(trial), strict=True):
            spec, built = spec_of(output), trial.graph.specs[name]
            when = f"on {counted(rows, 'row')} in {'training' if training else 'evaluation'} mode"
            if len(tensor_of(output)) != rows or spec.shape != built.shape:
                return f"'{name}' was built as {built}, and has the shape {list(tensor_of(output).shape)} {when}."
            if port.sizes(spec) is None:
                return f"'{name}' is declared as {port}, and is {spec} {when}."
    return None


def gradients(trial: Trial) -> str | None:
    values = trial.inputs()
    float_inputs = [tensor for tensor in map(tensor_of, values) if tensor.is_floating_point()]
    for tensor in float_inputs:
        tensor.requires_grad_()
    outputs = _float_outputs(trial, values)
    weights = {}
    if trial.node.module is not None:
        weights = {name: weight for name, weight in trial.node.module.named_parameters() if weight.requires_grad}
    if not outputs or not (float_inputs or weights):
        return None

    # A plain sum would have no gradient behind a softmax or a norm, so each element gets a random factor.
    total = torch.stack([(output * (0.5 + torch.rand_like(output))).sum() for output in outputs]).sum()
    if not total.requires_grad:
        return "no gradient flows through it."
    found = torch.autograd.grad(total, [*weights.values(), *float_inputs], allow_unused=True)
    of_weights, of_inputs = found[: len(weights)], found[len(weights) :]
    unreached = [name for name, gradient in zip(weights, of_weights, strict=True) if gradient is None]
    if unreached:
        return f"no gradient reaches its weights: {', '.join(unreached)}."
    if not all(gradient is None or gradient.isfinite().all() for gradient in found):
        return "a gradient is NaN or infinite."
    if float_inputs and not any(gradient is not None and gradient.any() for gradient in of_inputs):
        return "no gradient reaches its inputs, so nothing upstream of it would learn."
    return None


def saving(trial: Trial) -> str | None:
    if trial.node.role == ENCODER:
        problem = _difference(trial.encoded(slice(None)), trial.reopened().encoded(slice(None)))
        return f"rebuilt from what `fit` returned, {problem} Keep all that `encode` needs in that." if problem else None
    with torch.no_grad():  # stands in for training: the weights move, and so does any running state
        for weight in trial.node.weights:
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=0.01)
        trial.outputs(trial.inputs(), training=True)
    problem = _difference(trial.results(trial.inputs()), trial.reopened().results(trial.inputs()))
    return f"saved and loaded, {problem} Keep its state in parameters and buffers." if problem else None


def batch(trial: Trial) -> str | None:
    rows = [slice(row, row + 1) for row in range(trial.size)]
    if trial.node.role == ENCODER:
        problem = _difference(trial.encoded(slice(None)), trial.encoded(*rows))
    elif trial.node.hooks.compares_rows:
        return None
    else:
        values = trial.inputs()
        alone = [[part_of(value, row) for value in values] for row in rows]
        problem = _difference(trial.results(values), trial.results(*alone))
    return f"given one row at a time, {problem}" if problem else None


def padding(trial: Trial) -> str | None:
    values = trial.inputs()
    repadded = [_with_other_padding(value) for value in values]
    problem = _difference(trial.results(values), trial.results(repadded))
    return f"with other values in the padding, {problem}" if problem else None


def capture(trial: Trial) -> str | None:
    if trial.node.declaration.returns is Gathered:  # left out of the training step
        return None
    blocker = trial.node.capture_blocker
    return f"it {blocker}, so a step that runs it cannot be replayed." if blocker else None


def writing(trial: Trial) -> str | None:
    data = EncodedSplit(trial.graph, trial.rows, streams_for(trial.graph, trial.node, trial.rows))
    said: list[str] = []
    file = run_exporter(trial.setup, trial.node, data, "train", trial.folder, said.append)
    if file is None:
        return None if said else "it neither says anything nor returns a path."
    return None if file.exists() else f"it returns {file}, which it did not write."


# Each check, with the roles that it applies to.
CHECKS: dict[Callable[[Trial], str | None], tuple[str, ...]] = {
    ports: (MODEL,),
    gradients: (MODEL, LOSS),
    saving: (ENCODER, MODEL, LOSS, METRIC),
    batch: (ENCODER, MODEL, LOSS, METRIC),
    padding: (MODEL, LOSS, METRIC),
    capture: (MODEL, LOSS, METRIC),
    writing: (EXPORTER,),
}


def _float_outputs(trial: Trial, values: list[Value]) -> list[Tensor]:
    """What a gradient can start from in training mode: a loss's total, or each output without its padding."""
    outputs = trial.outputs(values, training=True).values()
    if trial.node.role == LOSS:
        tensors = [loss.total for loss in outputs]
    else:
        tensors = [torch.cat([row.ravel() for row in unpadded(output)]) for output in outputs]
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def _declared_ports(trial: Trial) -> list[Port]:
    declaration = trial.node.declaration
    assert declaration.function
    if declaration.outputs:
        hints = get_type_hints(declaration.returns, include_extras=True)
        # The stream `name.field` is that field, and the bare `name` is the first.
        fields = [stream.partition(".")[2] or declaration.outputs[0] for stream in trial.node.outputs]
        annotations = [hints.get(field) for field in fields]
    else:
        written = getattr(declaration.function, "__annotations__", {}).get("return")
        annotations = [evaluated(written, declaration.function)] * len(trial.node.outputs)
    return [_port_in(annotation) for annotation in annotations]


def _port_in(annotation: Any) -> Port:
    extras = get_args(annotation) if get_origin(annotation) is Annotated else ()
    return next((extra for extra in extras if isinstance(extra, Port)), Port())


def _with_other_padding(value: Value) -> Value:
    """Longer, and full of large numbers or of ids that real steps have."""
    if not isinstance(value, Padded):
        return value
    real = value.values[value.mask]
    rows, time = value.values.shape[:2]
    other = real[torch.randint(len(real), (rows, time + 3))]
    result = Padded(other * 100 if other.is_floating_point() else other, value.lengths)
    result.values[result.mask] = real
    return result


def _difference(expected: Results, found: Results) -> str | None:
    for name in expected:
        stream = "its result" if name == NAME else f"'{name}'"
        if len(expected[name]) != len(found[name]):
            return f"{stream} has {len(found[name])} rows in place of {len(expected[name])}."
        for row, (old, new) in enumerate(zip(expected[name], found[name], strict=True)):
            what = f"row {row} of {stream}" if len(expected[name]) > 1 else stream
            if old.shape != new.shape:
                return f"{what} has the shape {list(new.shape)} in place of {list(old.shape)}."
            if not torch.allclose(old.double(), new.double(), rtol=1e-4, atol=1e-5, equal_nan=True):
                return f"{what} changes by up to {(old.double() - new.double()).abs().max():.3g}."
    return None
