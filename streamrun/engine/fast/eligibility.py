"""What rules out replaying a step. A replay repeats kernels and runs no Python, so Python must have nothing to add."""

import importlib
import io
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from streamrun.engine.optim import needs_closure
from streamrun.engine.trainer import Trainer
from streamrun.graph.declaration import ENCODER
from streamrun.graph.node import Node
from streamrun.graph.python_state import CodeRun

Result = TypeVar("Result")

_EVENTS_OF_EACH_STEP = {"on_step_start", "on_step_end", "on_save_point"}
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TALKS_TO_THE_WORLD = {"time", "posix", "nt", "io", "_io"}  # modules of functions that are written in C
_BUILTINS_WITH_EFFECTS = (print, input, breakpoint)
_READS_MEMORY = {"item", "tolist", "numpy"}


class NotReplayable(Exception):
    """Its text says why."""


def nodes_of_step(trainer: Trainer) -> list[Node]:
    """The components whose code runs in a step."""
    stored = trainer.train_data.stored
    nodes = trainer.graph.needed(trainer.train_metrics.nodes, stored)
    expanding = [trainer.graph.producers[name] for name, stream in stored.items() if stream.expand]
    return expanding + [node for node in nodes if node.role != ENCODER]


def known_blocker(trainer: Trainer) -> str | None:
    """What the config and the dry run show."""
    if not trainer.settings.capture:
        return "training.capture is false"
    if trainer.ranks.size > 1:
        return "several ranks agree on the host in each step"
    if len(trainer.phases) > 1 or needs_closure(trainer.optimizers[0]):
        return "it runs the model more than once"
    for node in trainer.graph.needed(trainer.train_metrics.nodes, trainer.train_data.stored):
        if node.cover.masks:
            return f"'{node.name}' runs on the rows that a mask picks"
        if node.capture_blocker:
            return f"'{node.name}' {node.capture_blocker}"
    return hook_blocker(trainer)


def callback_blocker(trainer: Trainer) -> str | None:
    for callback in trainer.callbacks:
        if not callback.only_watches and callback.handlers().keys() & _EVENTS_OF_EACH_STEP:
            return f"the callback {type(callback).__name__} gets the model between steps"
    return None


def hook_blocker(trainer: Trainer) -> str | None:
    try:
        return _first_hooks(trainer)
    except AttributeError:
        return "this version of torch does not show which hooks there are"


def _first_hooks(trainer: Trainer) -> str | None:
    if any(getattr(torch_module, f"_global{kind}") for kind in _MODULE_HOOKS) or _has_hooks(trainer.model):
        return "the model has hooks"
    for name in trainer.model:
        if any(map(_has_hooks, trainer.model[name].modules())):
            return f"'{name}' has hooks"
    optimizer = trainer.optimizers[0]
    own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    shared = importlib.import_module("torch.optim.optimizer")  # torch.optim deletes this name
    if own_hooks or shared._global_optimizer_pre_hooks or shared._global_optimizer_post_hooks:
        return "the optimizer has hooks"
    return None


def _has_hooks(module: nn.Module) -> bool:
    if any(getattr(module, kind) for kind in _MODULE_HOOKS):
        return True
    return any(each._backward_hooks or each._post_accumulate_grad_hooks for each in module.parameters(recurse=False))


def watch_calls(code_run: CodeRun, step: Callable[[], Result]) -> tuple[Result, str | None]:
    """Runs a step. Also returns the first thing that it did besides computing, such as printing or reading a clock."""
    found = ["a profiler is running"] if sys.getprofile() else []

    def note(frame: FrameType, called: Any) -> None:
        if not found and _has_effect(called):
            found.append(f"{frame.f_code.co_qualname} calls {called.__name__}()")

    result = code_run.watch(step, note)
    return result, found[0] if found else None


def _has_effect(called: Any) -> bool:
    owner = getattr(called, "__self__", None)
    if isinstance(owner, Tensor):
        return called.__name__ in _READS_MEMORY
    if isinstance(owner, io.IOBase):
        return True
    return called in _BUILTINS_WITH_EFFECTS or getattr(called, "__module__", None) in _TALKS_TO_THE_WORLD
