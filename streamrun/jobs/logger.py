"""The callbacks that report on training: to the run's log files, and to a `Listener`."""

from streamrun.engine.callbacks import Callback
from streamrun.engine.metrics import Metrics
from streamrun.engine.trainer import Trainer
from streamrun.jobs.listener import Listener
from streamrun.rundir.directory import RunDirectory
from streamrun.rundir.logs import PASS_COLUMNS, STEP_COLUMNS, LogFile


class RunLogger(Callback):
    """Writes run.log, metrics.csv and steps.csv."""

    only_watches = True

    def __init__(self, directory: RunDirectory, score_names: list[str], lines: dict[str, int]) -> None:
        """`lines` are those of each CSV that the checkpoint had seen. The rest will be written again."""
        self.score_names = score_names
        self.log = LogFile(directory.log)
        self.metrics = LogFile(directory.metrics, keep_lines=lines.get("metrics", 0))
        self.steps = LogFile(directory.steps, keep_lines=lines.get("steps", 0))

    def on_train_start(self, trainer: Trainer) -> None:
        if not self.metrics.lines:
            self.metrics.write_row([*PASS_COLUMNS, *self.score_names])
        if not self.steps.lines:
            self.steps.write_row([*STEP_COLUMNS, *trainer.loss_names])

    def on_log(self, trainer: Trainer, losses: dict[str, float | None]) -> None:
        self.steps.write_row([trainer.progress.epoch + 1, trainer.step, trainer.learning_rate, *losses.values()])

    def on_metrics(self, trainer: Trainer, metrics: Metrics) -> None:
        values = [metrics.values.get(name) for name in self.score_names]
        seconds = f"{metrics.seconds:.4f}"
        self.metrics.write_row([metrics.epoch, metrics.step, metrics.split, metrics.rows, seconds, *values])
        if metrics.split != "test":  # that one stands in the run's summary
            mark = "  (best)" if metrics.split == "validation" and trainer.is_best else ""
            trainer.say(
                f"epoch {metrics.epoch}, step {metrics.step:,}  {metrics.split:<10}  {metrics.describe()}{mark}"
            )

    def on_message(self, trainer: Trainer, message: str) -> None:
        self.log.write_line(message)

    def line_counts(self) -> dict[str, int]:
        return {"metrics": self.metrics.lines, "steps": self.steps.lines}

    def sync(self) -> None:
        self.metrics.sync()
        self.steps.sync()

    def close(self) -> None:
        for log in (self.log, self.metrics, self.steps):
            log.close()


class ListenerCallback(Callback):
    """Passes events on to a `Listener`, such as the progress bar."""

    only_watches = True

    def __init__(self, listener: Listener, total_steps: int) -> None:
        self.listener, self.total_steps = listener, total_steps
        self._is_training = False
        self._last_validation: dict[str, float | None] = {}

    def on_train_start(self, trainer: Trainer) -> None:
        self._is_training = True
        self.listener.training(trainer.progress, self.total_steps)

    def on_log(self, trainer: Trainer, losses: dict[str, float | None]) -> None:
        self.listener.stepped(trainer.progress.epoch + 1, trainer.step, losses, trainer.learning_rate)
        self.listener.live(losses | self._last_validation)

    def on_metrics(self, trainer: Trainer, metrics: Metrics) -> None:
        self.listener.passed(metrics.split, metrics.epoch, metrics.step, metrics)
        if metrics.split == "validation":
            whole = {name: value for name, value in metrics.values.items() if "/" not in name}
            self._last_validation = {f"validation {name}": value for name, value in whole.items()}

    def on_train_end(self, trainer: Trainer) -> None:
        self._is_training = False
        self.listener.trained()

    def on_run_end(self, trainer: Trainer, status: str) -> None:
        if self._is_training:
            self.listener.trained()
        self.listener.closed(status)

    def on_message(self, trainer: Trainer, message: str) -> None:
        self.listener.say(message)
