"""The training loop. Everything that a step leads to is done before a checkpoint, so resuming is only going on."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from streamrun.config.training import Training
from streamrun.engine.diagnosis import explain_step
from streamrun.engine.distributed import Distributed, RankLost
from streamrun.engine.evaluate import evaluate, summed_over_ranks
from streamrun.engine.metrics import MetricAccumulator, Metrics
from streamrun.engine.monitor import Monitor, ValidationHistory
from streamrun.engine.step import Phase, PlainStep, TrainStep
from streamrun.errors import Failure, counted
from streamrun.graph import random_state
from streamrun.graph.declaration import LOSS, METRIC
from streamrun.graph.model import Model
from streamrun.graph.values import Loss
from streamrun.loader.batch_sampler import Batch, BatchSampler
from streamrun.loader.encoded_split import EncodedSplit


@dataclass
class Progress:
    step: int = 0  # optimizer steps done
    epoch: int = 0  # epochs done
    batch: int = 0  # batches, rows and seconds of the epoch under way
    rows: int = 0
    seconds: float = 0.0
    epoch_start: int = 0  # the step at which it began
    stopped: str | None = None  # why training ended before its limit


class Subscriber(Protocol):
    """What the trainer needs of a callback. `engine.callbacks.Callback` lists the events."""

    only_watches: bool

    def handlers(self) -> dict[str, Callable[..., None]]: ...


@dataclass(eq=False)
class Trainer:
    model: Model
    phases: list[Phase]
    train_metrics: MetricAccumulator  # the phases add to it
    train_data: EncodedSplit
    validation_data: EncodedSplit | None
    sampler: BatchSampler
    monitor: Monitor  # the score that picks the best weights
    settings: Training
    ranks: Distributed
    seed: int
    progress: Progress = field(default_factory=Progress)
    validations: ValidationHistory = field(default_factory=ValidationHistory)
    resumed_random_state: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.graph = self.train_data.graph
        self.train_step: TrainStep = PlainStep(self.phases, self.train_data)  # `engine.fast` may wrap it
        self.is_best = False  # whether the latest validation found the best weights so far
        self.callbacks: list[Subscriber] = []
        self._handlers: dict[str, list[Callable[..., None]]] = defaultdict(list)

    def fit(self) -> None:
        self._start()
        self.emit("on_train_start")
        while not self.finished:
            self.emit("on_epoch_start")
            for batches in self._rest_of_epoch():
                self.emit("on_step_start")
                losses = self._take_step(batches)
                self.emit("on_step_end")

                if self.is_due(self.settings.log_every) or self._is_last_step():
                    self.emit("on_log", self._values_of(losses))
                ends_epoch, is_last = self.progress.batch == self.sampler.length, self._is_last_step()
                train_metrics = self._report_training() if ends_epoch or is_last else None
                validate_every = self.settings.validate_every
                if is_last or (self.is_due(validate_every) if validate_every else ends_epoch):
                    self._validate(train_metrics)
                if self.progress.stopped and not train_metrics:
                    self._report_training()
                if ends_epoch:
                    self._end_epoch()

                self.emit("on_save_point")
                if self.progress.stopped or is_last:
                    break
        self.emit("on_train_end")

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self.progress.step

    @property
    def epoch(self) -> float:
        """The number of epochs done, with the share of the one under way."""
        return self.progress.epoch + self.progress.batch / self.sampler.length

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [phase.optimizer for phase in self.phases]

    @property
    def learning_rate(self) -> float:
        return float(self.optimizers[0].param_groups[0]["lr"])

    @property
    def loss_names(self) -> list[str]:
        """The losses that are trained on."""
        return [name for phase in self.phases for name in phase.weighting.names]

    @property
    def finished(self) -> str | None:
        """Why training has ended, if it has."""
        progress, settings = self.progress, self.settings
        if progress.stopped:
            return progress.stopped
        if settings.steps and progress.step >= settings.steps:
            return f"reached the limit of {counted(settings.steps, 'step')}"
        if settings.epochs and progress.epoch >= settings.epochs:
            return f"reached the limit of {counted(settings.epochs, 'epoch')}"
        return None

    def stop(self, reason: str) -> None:
        """Ends training after this step, which is then validated and saved. Every rank must call it alike."""
        self.progress.stopped = reason

    def is_due(self, every: int | None) -> bool:
        return every is not None and self.progress.step % every == 0

    def add_callback(self, callback: Subscriber) -> None:
        self.callbacks.append(callback)
        for event, handler in callback.handlers().items():
            self._handlers[event].append(handler)

    def emit(self, event: str, *arguments: Any) -> None:
        for handler in self._handlers[event]:
            handler(self, *arguments)

    def say(self, message: str) -> None:
        self.emit("on_message", message)

    def synchronize(self) -> None:
        """Waits for the steps so far, and raises if one of them failed. It comes before anything is reported."""
        started = time.perf_counter()
        self.train_step.synchronize()
        self.progress.seconds += time.perf_counter() - started

    def _start(self) -> None:
        self.ranks.begin_training(self.graph.device, self.settings.rank_timeout)
        for phase in self.phases:
            phase.strategy.start()
        random_state.seed_all(self.graph.device, self.seed, "training", self.step, self.ranks.rank)
        if self.resumed_random_state:
            random_state.set_state(self.graph.device, self.resumed_random_state)
        self.model.train()

    def _rest_of_epoch(self) -> Iterator[list[Batch]]:
        """The batches of each step that is left: several where gradients are accumulated."""
        progress, accumulate = self.progress, self.settings.accumulate
        epoch = self.sampler.epoch(progress.epoch, progress.epoch_start)
        for start in range(progress.batch, len(epoch), accumulate):
            self.train_data.prefetch(epoch.positions, progress.rows)
            yield [epoch[index] for index in range(start, min(start + accumulate, len(epoch)))]

    def _take_step(self, batches: list[Batch]) -> dict[str, Loss]:
        progress, started = self.progress, time.perf_counter()
        for phase in self.phases:
            phase.schedule.prepare(progress.step, progress.epoch, self.validations.history)
            phase.weighting.prepare(progress.step, self.epoch)
        own = self.ranks.portions(batches)
        try:
            losses = self.train_step(own)
        except Failure:
            raise
        except Exception as error:
            raise explain_step(error, progress.step + 1, self.train_data, own, self.ranks) from error
        progress.step += 1
        for batch in batches:
            progress.batch += 1
            progress.rows += len(batch.positions)
        progress.seconds += time.perf_counter() - started
        return losses

    def _is_last_step(self) -> bool:
        progress, settings = self.progress, self.settings
        ends_last_epoch = progress.batch == self.sampler.length and progress.epoch + 1 == settings.epochs
        return bool(progress.stopped) or progress.step == settings.steps or ends_last_epoch

    def _values_of(self, losses: dict[str, Loss]) -> dict[str, float | None]:
        self.synchronize()
        accumulator = MetricAccumulator([self.graph.nodes[name] for name in self.loss_names], self.graph.device)
        accumulator.add_all(losses)
        return accumulator.compute().values

    def _report_training(self) -> Metrics:
        self.synchronize()
        metrics = summed_over_ranks(self.train_metrics, self.ranks).compute()
        metrics = metrics.of("train", self.progress.epoch + 1, self.step)
        metrics.rows, metrics.seconds = self.progress.rows, self.progress.seconds
        self.emit("on_metrics", metrics)
        return metrics

    def _validate(self, train_metrics: Metrics | None) -> None:
        self.synchronize()
        self.ranks.merge_buffers(self.model)
        metrics, self.is_best = train_metrics, False
        if self.validation_data:
            self.emit("on_validation_start")
            metrics = self._evaluate(self.validation_data).of("validation", self.progress.epoch + 1, self.step)
            self.is_best = self.validations.add(self.monitor.of(metrics))
            self.emit("on_metrics", metrics)
        if not self.validations.history:  # without a validation score, the latest weights are the best
            self.is_best = True
        self.emit("on_validation_end", metrics)

    def _evaluate(self, data: EncodedSplit) -> Metrics:
        try:
            return evaluate(self.model, data, self.graph.having(LOSS, METRIC), self.settings, self.ranks)
        except RankLost:
            raise
        except Failure as failure:
            raise Failure(f"After step {self.step:,}: {failure}") from failure
        finally:
            self.model.train()

    def _end_epoch(self) -> None:
        progress = self.progress
        progress.epoch, progress.epoch_start = progress.epoch + 1, progress.step
        progress.batch, progress.rows, progress.seconds = 0, 0, 0.0
        self.train_metrics.reset()
