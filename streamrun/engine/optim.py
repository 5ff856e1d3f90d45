"""Makes the torch optimizer that a config names, and restores its state."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from streamrun.config.experiment import Experiment
from streamrun.engine import factories
from streamrun.errors import Mistake
from streamrun.graph.graph import Graph
from streamrun.plugins import Catalog

_SET_BY_ENGINE = ("foreach", "fused", "capturable", "differentiable")


def choose_optimizer(experiment: Experiment, catalog: Catalog) -> factories.Choice:
    tree, known = factories.written(experiment, "optimizer"), factories.classes_in(torch.optim, Optimizer)
    name, target = factories.find(tree, "optimizer", known, Optimizer, catalog, default="adam")
    parameters = factories.parameters_of(name, target, _SET_BY_ENGINE)
    options = parameters.read(tree.without(["type"]), "training.optimizer", ["type"])
    return factories.Choice(name, target, parameters, options)


def parameter_groups(graph: Graph, learned_loss_weights: Iterable[Tensor]) -> list[dict[str, Any]]:
    """A group for each learning rate that the components set, and the learned loss weights last."""
    by_rate: dict[float | None, list[Tensor]] = {None: []}
    seen: set[Tensor] = set()
    for node in graph.nodes.values():
        for parameter in node.weights:
            if parameter.requires_grad and parameter not in seen:
                seen.add(parameter)
                by_rate.setdefault(node.common.lr, []).append(parameter)
    if not seen:
        raise Mistake("there are no weights to train: no component has any that are not frozen.")
    groups: list[dict[str, Any]] = []
    for rate, parameters in by_rate.items():
        if parameters:
            groups.append({"params": parameters} if rate is None else {"params": parameters, "lr": rate})
    if learned := list(learned_loss_weights):
        groups.append({"params": learned, "weight_decay": 0.0})
    return groups


def make_optimizer(
    choice: factories.Choice, groups: list[dict[str, Any]], device: torch.device, stand_in: type | None = None
) -> Optimizer:
    """With torch's fused kernel where there is one. `stand_in` is a subclass to use in place of the chosen class."""
    is_plain_sgd = choice.target is torch.optim.SGD and not choice.options.get("dampening")
    is_adam = choice.target in (torch.optim.Adam, torch.optim.AdamW)
    is_cpu_adagrad = choice.target is torch.optim.Adagrad and device.type == "cpu"
    options = choice.options | {"fused": True} if is_plain_sgd or is_adam or is_cpu_adagrad else choice.options
    try:
        optimizer: Optimizer = (stand_in or choice.target)(groups, **options)
    except (ValueError, RuntimeError, AssertionError) as error:
        raise Mistake(f"{choice.name} refuses this: {error}") from None
    if is_plain_sgd and choice.options.get("momentum"):
        # The fused kernel fails where only some weights have had a gradient. Undampened, zero is the same start.
        for parameter in parameters_of(optimizer):
            optimizer.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
    return optimizer


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def load_optimizer_state(optimizer: Optimizer, states: Sequence[dict[str, Any]]) -> None:
    """`states` has an entry for each parameter. The groups keep their settings, which a resumed run may change."""
    by_index = {index: state for index, state in enumerate(states) if state}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": by_index})
    for parameter in parameters_of(optimizer):
        if parameter.is_contiguous():
            continue
        # A checkpoint's tensors are contiguous, and fused kernels need them to lie in memory as the weight does.
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
