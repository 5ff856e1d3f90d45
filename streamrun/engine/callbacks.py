"""The one interface through which anything hears of training: logs, checkpoints, early stopping and the display."""

from collections.abc import Callable

from streamrun.engine.metrics import Metrics
from streamrun.engine.trainer import Trainer


class Callback:
    """Every method is optional. They are listed in the order in which they are called."""

    # True promises that it leaves the model and the optimizers alone between steps, so that steps may be replayed.
    only_watches = False

    def on_train_start(self, trainer: Trainer) -> None:
        """Training starts, or goes on from a checkpoint."""

    def on_epoch_start(self, trainer: Trainer) -> None:
        """The epoch's batches are about to be drawn."""

    def on_step_start(self, trainer: Trainer) -> None:
        """`trainer.step` counts the steps before this one."""

    def on_step_end(self, trainer: Trainer) -> None:
        """The weights have been updated, and `.grad` still holds the step's gradients."""

    def on_log(self, trainer: Trainer, losses: dict[str, float | None]) -> None:
        """The latest step's losses, after every `training.log_every` steps and after the last."""

    def on_validation_start(self, trainer: Trainer) -> None:
        """The validation split is about to be scored."""

    def on_metrics(self, trainer: Trainer, metrics: Metrics) -> None:
        """A split has been scored: train at the end of an epoch, validation, or test after training."""

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        """The moment to judge the weights. Without a validation split, it comes with each epoch's training metrics."""

    def on_save_point(self, trainer: Trainer) -> None:
        """All that a step leads to is done, so a run could go on from a checkpoint that is saved now."""

    def on_train_end(self, trainer: Trainer) -> None:
        """Training has reached its limit, or was stopped by `trainer.stop`."""

    def on_run_end(self, trainer: Trainer, status: str) -> None:
        """The last call, however the run ends: its status is finished, failed or interrupted."""

    def on_message(self, trainer: Trainer, message: str) -> None:
        """A line of text for the user, at any time."""

    def handlers(self) -> dict[str, Callable[..., None]]:
        """The methods that this callback overrides, so that a step pays nothing for the others."""
        events = [name for name in vars(Callback) if name.startswith("on_")]
        return {name: getattr(self, name) for name in events if getattr(type(self), name) is not vars(Callback)[name]}
