"""Times the parts of a training loop by wrapping them, so that a run without a profile pays nothing."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from streamrun.engine.trainer import Trainer
from streamrun.graph.declaration import LOSS, METRIC, MODEL

MAX_EVENTS = 50_000

DATA, OPTIMIZER, VALIDATION, OUTPUT, REST = "data", "optimizer", "validation", "logs and checkpoints", "the step itself"
FORWARD, BACKWARD = "forward", "backward"

Part = tuple[str, str]  # a component and FORWARD or BACKWARD, or a part of the loop and ""


class Profiler:
    """The clock always runs for exactly one part, so the parts add up to the whole."""

    def __init__(self, loop: Trainer) -> None:
        self.seconds: Counter[Part] = Counter()
        self.events: list[dict[str, Any]] = []
        self.blocker = loop.blocker()
        self._device, self._part = loop.graph.device, (REST, "")
        self._origin = self._since = time.perf_counter()
        loop.training = loop.training.model_copy(update={"capture": False})  # a replayed graph has no parts
        self._wrap(loop.plan, "epoch", (DATA, ""))
        self._wrap(loop.store, "feed", (DATA, ""))
        self._wrap(loop.store, "streams", (DATA, ""))
        self._wrap(loop.step, "_backward", (REST, ""))
        self._wrap(loop.step.optimizer, "apply", (OPTIMIZER, ""))
        self._wrap(loop, "_do_duties", (OUTPUT, ""))
        self._wrap(loop, "_validate", (VALIDATION, ""))
        for node in loop.graph.having(MODEL, LOSS, METRIC):
            self._wrap(node, "call", (node.name, FORWARD))

    def switch(self, part: Part) -> Part:
        """Returns the part that had the clock."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now, before = time.perf_counter(), self._part
        self.seconds[before] += now - self._since  # type: ignore[assignment]
        if len(self.events) < MAX_EVENTS and before[0] != REST:
            times = {"ts": (self._since - self._origin) * 1e6, "dur": (now - self._since) * 1e6}
            self.events.append({"name": " ".join(before).strip(), "ph": "X", "pid": 0, "tid": 0, **times})
        self._part, self._since = part, now
        return before

    def _wrap(self, owner: Any, method: str, part: Part) -> None:
        function: Callable[..., Any] = getattr(owner, method)

        def timed(*arguments: Any, **named: Any) -> Any:
            if part[1] and self._part[0] != REST:  # within validation or an export, which count as a whole
                return function(*arguments, **named)
            before = self.switch(part)
            try:
                result = function(*arguments, **named)
            finally:
                self.switch(before)
            if part[1]:
                self._mark_backward(result, part[0])
            return result

        setattr(owner, method, timed)

    def _mark_backward(self, output: Any, name: str) -> None:
        """Autograd runs the latest operations first, so a component has the clock until the next is reached."""
        if isinstance(output, Tensor) and output.grad_fn is not None:
            output.grad_fn.register_prehook(lambda _: self.switch((name, BACKWARD)) and None)
        for part in output if isinstance(output, tuple) else ():
            self._mark_backward(part, name)
