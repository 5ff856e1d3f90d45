"""The training loop. Everything that a step leads to is done before a checkpoint, so resuming is only going on."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from streamrun.config.training import Training
from streamrun.data.plan import Batch, Plan
from streamrun.engine import random_state
from streamrun.engine.capture import CudaRecorder, Replayer, on_device
from streamrun.engine.diagnosis import explain
from streamrun.engine.passes import combined, score
from streamrun.engine.schedule import Schedule
from streamrun.engine.step import Fed, Step
from streamrun.engine.stopping import Judge, Standing
from streamrun.engine.tally import Scores, Tally
from streamrun.errors import Failure
from streamrun.graph.declaration import LOSS, METRIC
from streamrun.graph.store import Store
from streamrun.graph.values import Loss


@dataclass
class Progress:
    step: int = 0  # optimizer steps done
    epoch: int = 0  # epochs done
    batch: int = 0  # batches, rows and seconds of the epoch under way
    rows: int = 0
    seconds: float = 0.0
    epoch_start: int = 0  # the step at which it began
    stopped: str | None = None  # why training ended before its limit


class Observer(Protocol):
    """What the loop tells the world. It calls every rank's observer alike."""

    def say(self, message: str) -> None: ...
    def stepped(self, epoch: int, step: int, losses: dict[str, float | None], rate: float) -> None: ...
    def passed(self, split: str, epoch: int, step: int, scores: Scores, is_best: bool = False) -> None: ...
    def save(self, state: dict[str, Any], scores: Scores | None, is_best: bool) -> None: ...
    def wants(self) -> str | None:
        """ "save" or "stop", if the clock or a signal asks for it. All ranks must give one answer."""


@dataclass
class Loop:
    step: Step
    plan: Plan
    schedule: Schedule
    judge: Judge
    validation: Store | None
    training: Training
    seed: int
    progress: Progress = field(default_factory=Progress)
    standing: Standing = field(default_factory=Standing)

    def __post_init__(self) -> None:
        self.store, self.graph, self.ranks = self.step.store, self.step.store.graph, self.step.ranks
        self.ramps = [*self.training.ramps(), *self.step.objective.ramps.values()]
        self._unchecked: list[list[Batch]] = []  # the steps whose outcome is still on the device
        self._random: dict[str, Any] | None = None

    def run(self, observer: Observer) -> str | None:
        """Returns why training ended, or None if the observer stopped it."""
        now, training = self.progress, self.training
        random_state.seed_all(self.graph.device, self.seed, "training", now.step, self.ranks.rank)
        if self._random:
            random_state.set_state(self.graph.device, self._random)
        take_step = self._stepper(observer)
        self.graph.set_training(True)
        while not self.reason():
            epoch, number, clock = self.plan.epoch(now.epoch, now.epoch_start), now.epoch + 1, time.perf_counter()
            while now.epoch < number and not self.reason():
                batches = [epoch[i] for i in range(now.batch, min(now.batch + training.accumulate, len(epoch)))]
                self.schedule.prepare(now.step, now.epoch, self.standing.history)
                self.step.objective.prepare(now.step, now.epoch + now.batch / len(epoch))
                losses = self._train_on(batches, take_step)
                now.step, now.batch = now.step + 1, now.batch + len(batches)
                now.rows += sum(len(batch.positions) for batch in batches)
                ends_epoch, wanted = now.batch == len(epoch), observer.wants()
                is_last = now.step == training.steps or (ends_epoch and number == training.epochs)
                validates = is_last or (now.step % every == 0 if (every := training.validate_every) else ends_epoch)
                saves = validates or wanted or ((every := training.checkpoint_every) and now.step % every == 0)
                logs = now.step % training.log_every == 0
                if not (ends_epoch or saves or logs):
                    continue
                self._check_device()
                if logs or is_last:
                    observer.stepped(number, now.step, self._values(losses), self.step.optimizer.rates[0])
                now.seconds += time.perf_counter() - clock
                scores = self._report_training(observer, number) if ends_epoch or is_last else None
                is_best = False
                if validates and self.validation:
                    scores = self._validate(self.validation)
                    is_best = self.judge.is_best(scores, self.standing)
                    observer.passed("validation", number, now.step, scores, is_best)
                if validates and scores and self._curriculum_done(now.epoch + now.batch / len(epoch)):
                    now.stopped = self.judge.reason_to_stop(scores, self.standing)
                    if now.stopped and not (ends_epoch or is_last):
                        self._report_training(observer, number)
                if ends_epoch:
                    now.epoch, now.epoch_start, now.batch, now.rows, now.seconds = number, now.step, 0, 0, 0.0
                    self.step.tally.clear()
                if saves:
                    # Without a validation score, the latest weights are the best.
                    is_best |= bool(validates and not self.standing.history)
                    observer.save(self.state(), scores if validates else None, is_best)
                if wanted == "stop" and not self.reason():
                    return None
                clock = time.perf_counter()
        return self.reason()

    def reason(self) -> str | None:
        now, training = self.progress, self.training
        if training.steps and now.step >= training.steps:
            return now.stopped or f"reached the limit of {training.steps:,} step{'s' * (training.steps > 1)}"
        if training.epochs and now.epoch >= training.epochs:
            return now.stopped or f"reached the limit of {training.epochs:,} epoch{'s' * (training.epochs > 1)}"
        return now.stopped

    def state(self) -> dict[str, Any]:
        """All but the weights."""
        own = {"random": random_state.get_state(self.graph.device), "tally": self.step.tally.state()}
        return {
            "progress": asdict(self.progress),
            "standing": asdict(self.standing),
            "optimizer": self.step.optimizer.state(),
            "loss_weights": self.step.objective.log_variances,
            "ranks": self.ranks.gather(own),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.progress, self.standing = Progress(**state["progress"]), Standing(**state["standing"])
        self.step.optimizer.load(state["optimizer"])
        for name, value in state["loss_weights"].items():
            self.step.objective.log_variances[name].detach().copy_(value)
        for own in state["ranks"][self.ranks.rank :: self.ranks.size]:
            self.step.tally.absorb(own["tally"])
        if len(state["ranks"]) == self.ranks.size:
            self._random = state["ranks"][self.ranks.rank]["random"]

    def blocker(self) -> str | None:
        """Why the step cannot be a CUDA graph."""
        reasons = {
            "training.capture is false": not self.training.capture,
            "several ranks agree on the host after each step": self.ranks.size > 1,
            "the optimizer cannot be captured": not self.step.optimizer.capturable,
            "the schedule moves the momentum (set cycle_momentum: false)": self.schedule.moves_momentum,
        }
        return next((reason for reason, holds in reasons.items() if holds), self.step.program.blocker())

    def _stepper(self, observer: Observer) -> Callable[[Fed], dict[str, Loss]]:
        if self.graph.device.type == "cpu":
            return self.step
        if blocker := self.blocker():
            observer.say(f"The step runs without a CUDA graph: {blocker}.")
            return lambda fed: self.step(on_device(fed, self.graph.device))
        return Replayer(self.step, CudaRecorder(), observer.say)

    def _train_on(
        self, batches: list[Batch], take_step: Callable[[Fed], dict[str, Loss]], ago: int = -1
    ) -> dict[str, Loss]:
        own = [batch.portion(self.ranks.rank, self.ranks.size) for batch in batches] if self.ranks.size > 1 else batches
        if self.step.deferred:
            self._unchecked.append(batches)
        try:
            return take_step([self.store.feed(batch) for batch in own])
        except Exception as error:
            raise explain(error, f"Step {self.progress.step - ago:,}", self.store, own, self.step) from error

    def _check_device(self) -> None:
        """The one read from a GPU. If a step was skipped as not finite, it is run again in the open to say why."""
        unchecked, self._unchecked = self._unchecked, []
        if unchecked and (skipped := int(self.step.skipped)):
            self.step.deferred = False
            self.step.broken.zero_()
            self._train_on(unchecked[-skipped], lambda fed: self.step(on_device(fed, self.graph.device)), skipped - 1)
            error = FloatingPointError("a loss or gradient was NaN or infinite, and was not when run again")
            raise explain(error, f"Step {self.progress.step - skipped + 1:,}", self.store, unchecked[-skipped])

    def _values(self, losses: dict[str, Loss]) -> dict[str, float | None]:
        tally = Tally((self.graph.nodes[name] for name in self.step.objective.names), self.graph.device)
        tally.add_all(losses)
        return tally.scores().values

    def _report_training(self, observer: Observer, epoch: int) -> Scores:
        scores = combined(self.step.tally, self.ranks).scores()
        scores.rows, scores.seconds = self.progress.rows, self.progress.seconds
        observer.passed("train", epoch, self.progress.step, scores)
        return scores

    def _validate(self, store: Store) -> Scores:
        self.ranks.share([buffer for module in self.graph.modules().values() for buffer in module.buffers()])
        try:
            return score(store, self.graph.having(LOSS, METRIC), self.training, self.ranks)
        except Failure as failure:
            raise Failure(f"After step {self.progress.step:,}: {failure}") from failure
        finally:
            self.graph.set_training(True)

    def _curriculum_done(self, epoch: float) -> bool:
        waits = self.training.finish_curriculum
        return not waits or all(ramp.progress(self.progress.step, epoch) == 1 for ramp in self.ramps)
