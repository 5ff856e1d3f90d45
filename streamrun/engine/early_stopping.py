"""Ends training before its limit: at a target score, or when the score no longer improves."""

from collections.abc import Sequence

from streamrun.config.experiment import Experiment
from streamrun.config.training import Best
from streamrun.engine.callbacks import Callback
from streamrun.engine.metrics import Metrics
from streamrun.engine.monitor import Monitor, ValidationHistory, make_monitor
from streamrun.engine.trainer import Trainer
from streamrun.errors import Problems, counted
from streamrun.graph.graph import Graph


class EarlyStopping(Callback):
    """`training.early_stopping` and `training.stop_at`."""

    only_watches = True

    def __init__(self, experiment: Experiment, graph: Graph, score_names: Sequence[str], best: Monitor) -> None:
        training, problems = experiment.training, Problems()
        self.rule, self.monitor = training.early_stopping, best
        if self.rule and (self.rule.metric or self.rule.mode):
            with problems.collect(experiment.place("training.early_stopping"), "training.early_stopping"):
                watched = Best(metric=self.rule.metric or best.name, mode=self.rule.mode)
                self.monitor = make_monitor(watched, graph, score_names)
        self.targets: list[tuple[Monitor, float]] = []
        for name, target in training.stop_at.items():
            with problems.collect(experiment.place("training.stop_at"), "training.stop_at"):
                mode = training.best.mode if name == best.name else None
                self.targets.append((make_monitor(Best(metric=name, mode=mode), graph, score_names), target))
        problems.raise_any()

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        if _waits_for_curriculum(trainer):
            return
        if reason := self._reached_target(metrics) or self._ran_out_of_patience(metrics, trainer.validations):
            trainer.stop(reason)

    def _reached_target(self, metrics: Metrics) -> str | None:
        for monitor, target in self.targets:
            score = monitor.of(metrics)
            if score is not None and score <= monitor.sign * target:
                return f"{monitor} reached the target of {target:g}"
        return None

    def _ran_out_of_patience(self, metrics: Metrics, state: ValidationHistory) -> str | None:
        score = self.monitor.of(metrics)
        if self.rule is None or score is None:
            return None
        if state.to_beat is None or score < state.to_beat - self.rule.min_delta:
            state.to_beat, state.without_gain = score, 0
        else:
            state.without_gain += 1
        if state.without_gain < self.rule.patience:
            return None
        return f"stopped early: {self.monitor} did not improve in {counted(state.without_gain, 'validation')}"


def _waits_for_curriculum(trainer: Trainer) -> bool:
    """While a ramp is still moving, the task is not yet the one that the scores are meant for."""
    ramps = [*trainer.settings.ramps(), *(ramp for phase in trainer.phases for ramp in phase.weighting.ramps.values())]
    return trainer.settings.finish_curriculum and any(ramp.progress(trainer.step, trainer.epoch) < 1 for ramp in ramps)
