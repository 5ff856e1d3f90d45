"""The learning rate over a run: warm-up, times any torch scheduler. It is replayed on resume, and never saved."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from streamrun.config.checking import check
from streamrun.config.experiment import Experiment
from streamrun.config.values import Probability, Section
from streamrun.engine import factories
from streamrun.errors import Mistake
from streamrun.plugins import Catalog

_FROM_RUN_LENGTH = ("total_steps", "T_max")


class Linear(LRScheduler):
    """Falls from the optimizer's rate to `final` times it, over the run after warm-up."""

    def __init__(self, optimizer: Any, total_steps: int, final: Probability = 0.0) -> None:
        self.total_steps, self.final = total_steps, final
        super().__init__(optimizer)

    def left(self, progress: float) -> float:
        """The share of the fall that is still to come, as `progress` goes from 0 to 1."""
        return 1 - progress

    def get_lr(self) -> list[Any]:
        left = self.left(min(1, self.last_epoch / self.total_steps))
        return [rate * (self.final + (1 - self.final) * left) for rate in self.base_lrs]


class Cosine(Linear):
    def left(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class Timing(Section):
    every: Literal["step", "epoch", "validation"]


@dataclass
class ScheduleChoice:
    choice: factories.Choice
    every: str

    def saved(self) -> dict[str, Any]:
        return self.choice.saved() | {"every": self.every}


def choose_schedule(experiment: Experiment, catalog: Catalog) -> ScheduleChoice | None:
    tree = factories.written(experiment, "schedule")
    if not tree:
        return None
    known = factories.classes_in(lr_scheduler, LRScheduler) | {"linear": Linear, "cosine": Cosine}
    name, target = factories.find(tree, "schedule", known, LRScheduler, catalog)
    parameters = factories.parameters_of(name, target, ("last_epoch", "epochs", "steps_per_epoch"))
    options = parameters.read(tree.without(["type", "every"]), "training.schedule", ["type", "every"], _FROM_RUN_LENGTH)
    if issubclass(target, lr_scheduler.ReduceLROnPlateau):
        if "mode" in tree:
            raise Mistake("the direction comes from training.best, so 'mode' cannot be set here.")
        del options["mode"]
    default = _default_timing(target)
    every = check(Timing, {"every": default} | tree.only(["every"]), "training.schedule").every
    if default == "validation" and every != "validation":
        raise Mistake(f"{name} follows the validation score, so 'every' must be validation.")
    if default != "validation" and every == "validation":
        raise Mistake(f"{name} does not follow the validation score, so 'every' must be step or epoch.")
    return ScheduleChoice(factories.Choice(name, target, parameters, options), every)


def _default_timing(scheduler: type) -> str:
    if issubclass(scheduler, lr_scheduler.ReduceLROnPlateau):
        return "validation"
    if issubclass(scheduler, Linear | lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR):
        return "step"
    return "epoch"


def _make_scheduler(choice: factories.Choice, optimizer: Optimizer, length: int) -> LRScheduler:
    """`length` is how often the scheduler will step."""
    inferred = {name: length for name in _FROM_RUN_LENGTH if name in choice.parameters.arguments}
    try:
        scheduler = choice.target(optimizer, **(inferred | choice.options))
    except (ValueError, TypeError, AttributeError) as error:
        raise Mistake(f"{choice.name} refuses this: {error}") from None
    if getattr(scheduler, "total_steps", length) < length and not isinstance(scheduler, Linear):
        raise Mistake(f"total_steps is less than the run's {length}. Leave it out.")
    return scheduler


class Schedule:
    def __init__(
        self, chosen: ScheduleChoice | None, optimizer: Optimizer, warmup: int, steps: int, epochs: int
    ) -> None:
        """`steps` and `epochs` are the run's length."""
        self.optimizer, self.warmup = optimizer, warmup
        self.every = chosen.every if chosen else None
        self.scheduler: Any = None
        self._scheduler_steps = 0
        self._rates_after_warmup: list[float] = []
        if chosen:
            length = max(1, steps - warmup) if chosen.every == "step" else epochs
            self.scheduler = _make_scheduler(chosen.choice, optimizer, length)

    def prepare(self, step: int, epoch: int, scores: Sequence[float]) -> None:
        """Sets the rates, given the steps and epochs that are done and each validation's score (lower is better)."""
        # Many schedulers start from the rate that they find, so warm-up is taken out of it first.
        if self._rates_after_warmup:
            self._set_rates(self._rates_after_warmup)
            self._rates_after_warmup = []
        if self.every:
            due = {"step": step - self.warmup, "epoch": epoch, "validation": len(scores)}[self.every]
            while self._scheduler_steps < due:
                self._step_scheduler(scores)
        if step + 1 < self.warmup:
            self._rates_after_warmup = [group["lr"] for group in self.optimizer.param_groups]
            self._set_rates([rate * ((step + 1) / self.warmup) for rate in self._rates_after_warmup])

    def _set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _step_scheduler(self, scores: Sequence[float]) -> None:
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            score = scores[self._scheduler_steps]
            if self._scheduler_steps == 0 and score < 0:  # a relative threshold needs the score's own sign
                self.scheduler.mode, self.scheduler.best = "max", -math.inf
            self.scheduler.step(-score if self.scheduler.mode == "max" else score)
        elif self._scheduler_steps == 0:
            with warnings.catch_warnings(action="ignore"):  # on resume, it has not seen the optimizer step
                self.scheduler.step()
        else:
            self.scheduler.step()
        self._scheduler_steps += 1
