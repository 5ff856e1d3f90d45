"""Watches for anything that Python does to a model, in its steps or between them, that a replay would not repeat."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from streamrun.engine.fast import eligibility
from streamrun.engine.fast.optimizers import FusedUpdate
from streamrun.engine.optim import parameters_of
from streamrun.engine.trainer import Trainer
from streamrun.graph.python_state import CodeRun, PythonState

Result = TypeVar("Result")


class Guard:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, (self.phase,) = trainer, trainer.phases
        self.has_met_new_code = False  # in the last watched step, so that its globals have not yet been compared
        self._code_run = CodeRun()
        self._effect: str | None = None
        self._state: PythonState | None = None
        self._modules: list[nn.Module] = []
        self._optimizer_tensors: list[Tensor] = []

    def watch(self, step: Callable[[], Result]) -> Result:
        """Runs a step, and notes which code it runs and whether that does more than compute."""
        known = len(self._code_run.functions)
        result, self._effect = eligibility.watch_calls(self._code_run, step)
        self.has_met_new_code = len(self._code_run.functions) > known
        return result

    def objection(self) -> str | None:
        """What has happened since the last call that rules out replay. Before the first, caches may still settle."""
        if reason := self._effect or eligibility.hook_blocker(self.trainer):
            return reason
        if self.phase.metrics.gathered:
            return f"'{next(iter(self.phase.metrics.gathered))}' gathers its items in Python"
        return self._change_in_components() or self._change_in_optimizer()

    def kept_tensors(self) -> list[Tensor]:
        """All that the components held at the last `objection`: weights, buffers and plain attributes."""
        assert self._state
        return [tensor for tensor in self._state.tensors if tensor.layout == torch.strided and not tensor.is_meta]

    def optimizer_tensors(self) -> list[Tensor]:
        values = [value for state in self.phase.optimizer.state.values() for value in state.values()]
        return [value for value in values if isinstance(value, Tensor)]

    def _change_in_components(self) -> str | None:
        earlier, model = self._state, self.trainer.model
        modules = [model[name] for name in model]
        if earlier and list(map(id, modules)) != list(map(id, self._modules)):
            return "a callback has replaced a component"
        self._modules = modules
        if earlier:
            self._state = earlier.again()
            if change := self._state.change_since(earlier):
                return f"a component or a callback {change}"
        if not earlier or self.has_met_new_code:
            others = [node.instance for node in eligibility.nodes_of_step(self.trainer)]
            self._state = PythonState([*modules, *others], self._code_run.functions)
        return None

    def _change_in_optimizer(self) -> str | None:
        """Its state may grow, as weights get their first gradients."""
        earlier, self._optimizer_tensors = self._optimizer_tensors, self.optimizer_tensors()
        has_same_weights = list(map(id, parameters_of(self.phase.optimizer))) == list(map(id, self.phase.parameters))
        has_lost_state = FusedUpdate.suits(self.phase.optimizer) and not set(earlier) <= set(self._optimizer_tensors)
        return "a callback has changed the optimizer" if has_lost_state or not has_same_weights else None
