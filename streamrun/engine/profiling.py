"""Times the parts of training through its events and torch's hooks, so that a run without a profile pays nothing."""

import time
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from streamrun.engine.callbacks import Callback
from streamrun.engine.metrics import Metrics
from streamrun.engine.trainer import Trainer
from streamrun.graph.declaration import LOSS, METRIC, MODEL
from streamrun.graph.node import Call

MAX_EVENTS = 50_000
FORWARD, BACKWARD = "forward", "backward"


class Part(NamedTuple):
    name: str
    direction: str = ""  # FORWARD or BACKWARD where the name is a component's


BUILDING = Part("reading, encoding and building")
DATA = Part("data")
STEP = Part("the step itself")
OPTIMIZER = Part("optimizer")
VALIDATION = Part("validation")
OUTPUT = Part("logs and checkpoints")
TESTING = Part("test and exports")


class Profiler(Callback):
    """The clock always runs for exactly one part, so the parts add up to the whole. It must be the first callback."""

    def __init__(self) -> None:
        self.seconds: defaultdict[Part, float] = defaultdict(float)
        self.events: list[dict[str, Any]] = []  # in the format of a Chrome trace
        self._part, self._device = BUILDING, torch.device("cpu")
        self._origin = self._since = time.perf_counter()

    def on_train_start(self, trainer: Trainer) -> None:
        self._device = trainer.graph.device
        for node in trainer.graph.having(MODEL, LOSS, METRIC):
            node.adapters.append(partial(self._timed, node.name))
        for phase in trainer.phases:
            torch.autograd.graph.register_multi_grad_hook(phase.parameters, lambda _: self.switch(STEP))
            phase.optimizer.register_step_pre_hook(lambda *_: self.switch(OPTIMIZER))
        self.switch(OUTPUT)

    def on_epoch_start(self, trainer: Trainer) -> None:
        self.switch(DATA)

    def on_step_start(self, trainer: Trainer) -> None:
        self.switch(DATA)

    def on_step_end(self, trainer: Trainer) -> None:
        self.switch(OUTPUT)

    def on_validation_start(self, trainer: Trainer) -> None:
        self.switch(VALIDATION)

    def on_metrics(self, trainer: Trainer, metrics: Metrics) -> None:
        if self._part == VALIDATION:
            self.switch(OUTPUT)

    def on_train_end(self, trainer: Trainer) -> None:
        self.switch(TESTING)

    def on_run_end(self, trainer: Trainer, status: str) -> None:
        self.switch(TESTING)

    def switch(self, part: Part) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now = time.perf_counter()
        self.seconds[self._part] += now - self._since
        if len(self.events) < MAX_EVENTS and self._part != STEP:
            times = {"ts": (self._since - self._origin) * 1e6, "dur": (now - self._since) * 1e6}
            self.events.append({"name": " ".join(self._part).strip(), "ph": "X", "pid": 0, "tid": 0, **times})
        self._part, self._since = part, now

    def _timed(self, name: str, call: Call) -> Call:
        if self._part in (VALIDATION, TESTING):  # each of these counts as a whole
            return call

        def timed(*values: Any) -> Any:
            self.switch(Part(name, FORWARD))
            result = call(*values)
            self.switch(STEP)
            self._mark_backward(result, name)
            return result

        return timed

    def _mark_backward(self, output: Any, name: str) -> None:
        """Autograd runs the latest operations first, so a component has the clock until the next is reached."""
        if isinstance(output, Tensor) and output.grad_fn is not None:
            output.grad_fn.register_prehook(lambda _: self.switch(Part(name, BACKWARD)))
        elif isinstance(output, tuple):
            for part in output:
                self._mark_backward(part, name)
