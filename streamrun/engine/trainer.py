"""The training loop. Everything that a step leads to is done before a checkpoint, so resuming is only going on."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from torch import Tensor

from streamrun.config.training import Training
from streamrun.engine.diagnosis import explain, require_finite
from streamrun.engine.distributed import RankLost
from streamrun.engine.early_stopping import Judge, Standing
from streamrun.engine.evaluate import combined, score
from streamrun.engine.fast import replay, tape
from streamrun.engine.fast.replay import Fed
from streamrun.engine.metrics import MetricAccumulator, Metrics
from streamrun.engine.schedule import Schedule
from streamrun.engine.step import Step
from streamrun.errors import Failure
from streamrun.graph import random_state
from streamrun.graph.declaration import LOSS, METRIC
from streamrun.graph.values import Loss
from streamrun.loader.batch_sampler import Batch, BatchSampler, Epoch
from streamrun.loader.encoded_split import EncodedSplit

SAVE = 1  # an observer's wish for a checkpoint. A greater one is the number of a signal, and also stops the loop.
_FADE_STEPS = 128  # too few for momentum to fall from what is cleared to a denormal

Stepper = Callable[[Fed], dict[str, Loss]]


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
    def passed(self, split: str, epoch: int, step: int, scores: Metrics, is_best: bool = False) -> None: ...
    def save(self, state: dict[str, Any], scores: Metrics | None, is_best: bool) -> None: ...
    def wants(self) -> int:
        """0, `SAVE`, or the number of a signal. It is asked on every step."""


@dataclass
class Trainer:
    step: Step
    plan: BatchSampler
    schedule: Schedule
    judge: Judge
    validation: EncodedSplit | None
    training: Training
    seed: int
    progress: Progress = field(default_factory=Progress)
    standing: Standing = field(default_factory=Standing)

    def __post_init__(self) -> None:
        self.store, self.graph, self.ranks = self.step.store, self.step.store.graph, self.step.ranks
        self.ramps = [*self.training.ramps(), *self.step.objective.ramps.values()]
        self._unchecked: list[list[Batch]] = []  # the steps whose outcome is still on the device
        self._random: dict[str, Any] | None = None

    def run(self, observer: Observer) -> int:
        """Trains until there is a `reason` to end, and returns 0. Or returns the signal that stopped it first."""
        now = self.progress
        random_state.seed_all(self.graph.device, self.seed, "training", now.step, self.ranks.rank)
        if self._random:
            random_state.set_state(self.graph.device, self._random)
        self.ranks.wish = observer.wants
        take_step = self._stepper(observer)
        self.graph.set_training(True)
        while not self.reason():
            epoch, number = self.plan.epoch(now.epoch, now.epoch_start), now.epoch
            while now.epoch == number and not self.reason():
                losses, wish = self._train_until(self._next_duty(), epoch, take_step)
                self._do_duties(observer, losses, len(epoch), saves=bool(wish))
                if wish > SAVE:
                    return wish
            del epoch  # two plans of many rows need not be in memory at once
        return 0

    def _train_until(self, last_step: int, epoch: Epoch, take_step: Stepper) -> tuple[dict[str, Loss], int]:
        """Takes steps up to that one, the end of the epoch or a wish. Returns the last losses, and the wish."""
        now, length, accumulate, started = self.progress, len(epoch), self.training.accumulate, time.perf_counter()
        while True:
            batches = [epoch[index] for index in range(now.batch, min(now.batch + accumulate, length))]
            self.schedule.prepare(now.step, now.epoch, self.standing.history)
            if now.step % _FADE_STEPS == 0:
                self.step.optimizer.clear_faded_momentum()
            self.step.objective.prepare(now.step, now.epoch + now.batch / length)
            self.store.prefetch(epoch.positions, now.rows)
            losses = self._train_on(batches, take_step, now.step + 1)
            now.step += 1
            for batch in batches:
                now.batch += 1
                now.rows += len(batch.positions)
            if (wish := self.ranks.wanted()) or now.step == last_step or now.batch == length:
                break
        self._check_device()
        now.seconds += time.perf_counter() - started
        return losses, wish

    def _next_duty(self) -> int:
        """The next step after which there is something to log, validate or save."""
        step, training = self.progress.step, self.training
        periods = (training.log_every, training.validate_every, training.checkpoint_every, training.steps)
        return min(step + period - step % period for period in periods if period)

    def _do_duties(self, observer: Observer, losses: dict[str, Loss], length: int, saves: bool) -> None:
        now, training, number = self.progress, self.training, self.progress.epoch + 1
        ends_epoch = now.batch == length
        is_last = now.step == training.steps or (ends_epoch and number == training.epochs)
        judges = is_last or (self.is_due(training.validate_every) if training.validate_every else ends_epoch)

        if is_last or self.is_due(training.log_every):
            observer.stepped(number, now.step, self._values(losses), self.step.optimizer.rates[0])
        scores = self._report_training(observer) if ends_epoch or is_last else None
        is_best = False
        if judges:
            self.ranks.merge_buffers(self.graph.modules().values())
            if self.validation:
                scores = self._validate(self.validation)
                is_best = self.judge.is_best(scores, self.standing)
                observer.passed("validation", number, now.step, scores, is_best)
            is_best |= not self.standing.history  # without a validation score, the latest weights are the best
            if scores and self._curriculum_done(now.epoch + now.batch / length):
                now.stopped = self.judge.reason_to_stop(scores, self.standing)
            if now.stopped and not (ends_epoch or is_last):
                self._report_training(observer)
        if ends_epoch:
            now.epoch, now.epoch_start, now.batch, now.rows, now.seconds = number, now.step, 0, 0, 0.0
            self.step.accumulator.clear()
        if saves or judges or self.is_due(training.checkpoint_every):
            self._save(observer, scores if judges else None, is_best)

    def _save(self, observer: Observer, scores: Metrics | None, is_best: bool) -> None:
        require_finite(self.graph, f"Step {self.progress.step:,}")
        observer.save(self.state(), scores, is_best)

    def is_due(self, every: int | None) -> bool:
        return every is not None and self.progress.step % every == 0

    def reason(self) -> str | None:
        """Why training has ended, if it has."""
        now, training = self.progress, self.training
        if training.steps and now.step >= training.steps:
            return now.stopped or f"reached the limit of {training.steps:,} step{'s' * (training.steps > 1)}"
        if training.epochs and now.epoch >= training.epochs:
            return now.stopped or f"reached the limit of {training.epochs:,} epoch{'s' * (training.epochs > 1)}"
        return now.stopped

    def state(self) -> dict[str, Any]:
        """All but the weights."""
        own = {"random": random_state.get_state(self.graph.device), "tally": self.step.accumulator.state()}
        if not self.ranks.is_main:
            own["buffers"] = {name: buffer.cpu() for name, buffer in self._buffers().items()}
        return {
            "progress": asdict(self.progress),
            "standing": vars(self.standing),
            "optimizer": dict(zip(self._weight_names(), self.step.optimizer.state(), strict=True)),
            "loss_weights": self.step.objective.log_variances,
            "ranks": self.ranks.gather(own),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.progress, self.standing = Progress(**state["progress"]), Standing(**state["standing"])
        # Counted anew, since a step's rows may now come in more and smaller batches.
        done = (self.progress.step - self.progress.epoch_start) * self.training.accumulate
        self.progress.batch = min(done, self.plan.length - 1)
        self.step.optimizer.load([state["optimizer"][name] for name in self._weight_names()])
        for name, value in state["loss_weights"].items():
            self.step.objective.log_variances[name].detach().copy_(value)
        for own in state["ranks"][self.ranks.rank :: self.ranks.size]:
            self.step.accumulator.absorb(own["tally"])
        if len(state["ranks"]) == self.ranks.size and self.progress.step:
            own, buffers = state["ranks"][self.ranks.rank], self._buffers()
            self._random = own["random"]
            for name, value in own.get("buffers", {}).items():
                buffers[name].copy_(value)

    def blocker(self) -> str | None:
        """Why the step cannot be a CUDA graph."""
        reasons = {
            "training.capture is false": not self.training.capture,
            "several ranks agree on the host after each step": self.ranks.size > 1,
            "the optimizer cannot be captured": not self.step.optimizer.capturable,
            "the schedule moves the momentum (set cycle_momentum: false)": self.schedule.moves_momentum,
        }
        return next((reason for reason, holds in reasons.items() if holds), self.step.program.blocker())

    def _stepper(self, observer: Observer) -> Stepper:
        device, step = self.graph.device, self.step
        if not step.deferred:
            if self.training.capture and self.ranks.size == 1 and tape.suits(step.program, self.training):
                step.derive = replay.Replayer(step.derive, device, tape.TapeRecorder(), observer.say)
            return step
        if blocker := self.blocker():
            observer.say(f"The step runs without a CUDA graph: {blocker}.")
            return self._step_eagerly
        self.store.bucketed = True
        step.optimizer.keep_rates_on_device()
        return replay.Replayer(step, device, replay.CudaRecorder(), observer.say)

    def _step_eagerly(self, fed: Fed) -> dict[str, Loss]:
        return self.step(replay.on_device(fed, self.graph.device))

    def _train_on(self, batches: list[Batch], take_step: Stepper, number: int) -> dict[str, Loss]:
        if self.step.deferred:
            self._unchecked.append(batches)
        if self.ranks.size > 1:
            batches = [batch.portion(self.ranks.rank, self.ranks.size) for batch in batches]
        try:
            return take_step([self.store.feed(batch) for batch in batches])
        except RankLost:
            raise
        except Exception as error:
            raise explain(error, f"Step {number:,}", self.store, batches, self.step) from error

    def _check_device(self) -> None:
        """The one read from a GPU. If a step was skipped as not finite, it is run again in the open to say why."""
        unchecked, self._unchecked = self._unchecked, []
        if unchecked and (skipped := int(self.step.skipped)):
            self.step.deferred, number = False, self.progress.step - skipped + 1
            self.step.broken.zero_()
            self._train_on(unchecked[-skipped], self._step_eagerly, number)
            error = FloatingPointError("a loss or gradient was NaN or infinite, and was not when run again")
            raise explain(error, f"Step {number:,}", self.store, unchecked[-skipped])

    def _values(self, losses: dict[str, Loss]) -> dict[str, float | None]:
        accumulator = MetricAccumulator(
            (self.graph.nodes[name] for name in self.step.objective.names), self.graph.device
        )
        accumulator.add_all(losses)
        return accumulator.scores().values

    def _report_training(self, observer: Observer) -> Metrics:
        scores = combined(self.step.accumulator, self.ranks).scores()
        scores.rows, scores.seconds = self.progress.rows, self.progress.seconds
        observer.passed("train", self.progress.epoch + 1, self.progress.step, scores)
        return scores

    def _validate(self, store: EncodedSplit) -> Metrics:
        try:
            return score(store, self.graph.having(LOSS, METRIC), self.training, self.ranks)
        except RankLost:
            raise
        except Failure as failure:
            raise Failure(f"After step {self.progress.step:,}: {failure}") from failure
        finally:
            self.graph.set_training(True)

    def _curriculum_done(self, epoch: float) -> bool:
        waits = self.training.finish_curriculum
        return not waits or all(ramp.progress(self.progress.step, epoch) == 1 for ramp in self.ramps)

    def _weight_names(self) -> list[str]:
        """The optimizer's state goes by name, since a component's `lr` changes the order of its weights."""
        modules = self.graph.modules().items()
        names = {id(weight): key for name, module in modules for key, weight in module.named_parameters(name)}
        names |= {id(weight): name for name, weight in self.step.objective.log_variances.items()}
        return [names[id(weight)] for weight in self.step.optimizer.weights]

    def _buffers(self) -> dict[str, Tensor]:
        modules = self.graph.modules().items()
        return {key: buffer for name, module in modules for key, buffer in module.named_buffers(name)}
