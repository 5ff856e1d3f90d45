"""What a checkpoint holds of a trainer besides the weights. These keys are part of the stored format."""

from dataclasses import asdict
from typing import Any

from torch import Tensor

from streamrun.engine.monitor import ValidationHistory
from streamrun.engine.optim import load_optimizer_state
from streamrun.engine.trainer import Progress, Trainer
from streamrun.graph import random_state


def trainer_state(trainer: Trainer) -> dict[str, Any]:
    """Every rank must call it, since each adds its random state and its share of the epoch's metrics."""
    own = {"random": random_state.get_state(trainer.graph.device), "tally": trainer.train_metrics.state_dict()}
    if not trainer.ranks.is_main:
        own["buffers"] = {name: buffer.cpu() for name, buffer in trainer.model.named_buffers()}
    names = _parameter_names(trainer)
    return {
        "progress": asdict(trainer.progress),
        "standing": asdict(trainer.validations),
        "optimizer": {
            names[parameter]: dict(phase.optimizer.state.get(parameter, {}))
            for phase in trainer.phases
            for parameter in phase.parameters
        },
        "loss_weights": learned_log_variances(trainer),
        "ranks": trainer.ranks.gather(own),
    }


def restore_trainer(trainer: Trainer, state: dict[str, Any]) -> None:
    progress, ranks = Progress(**state["progress"]), trainer.ranks
    # Counted anew, since a step's rows may now come in more and smaller batches.
    batches_done = (progress.step - progress.epoch_start) * trainer.settings.accumulate
    progress.batch = min(batches_done, trainer.sampler.length - 1)
    trainer.progress, trainer.validations = progress, ValidationHistory(**state["standing"])

    names = _parameter_names(trainer)
    for phase in trainer.phases:
        load_optimizer_state(phase.optimizer, [state["optimizer"][names[parameter]] for parameter in phase.parameters])
    for name, log_variance in learned_log_variances(trainer).items():
        log_variance.detach().copy_(state["loss_weights"][name])

    # The number of ranks may have changed. Then the sums are dealt out anew, and the rest starts afresh.
    for saved in state["ranks"][ranks.rank :: ranks.size]:
        trainer.train_metrics.merge(saved["tally"])
    if len(state["ranks"]) == ranks.size and progress.step:
        own, buffers = state["ranks"][ranks.rank], dict(trainer.model.named_buffers())
        trainer.resumed_random_state = own["random"]
        for name, value in own.get("buffers", {}).items():
            if name in buffers:  # a buffer that two components share is listed once
                buffers[name].copy_(value)


def learned_log_variances(trainer: Trainer) -> dict[str, Tensor]:
    return {name: value for phase in trainer.phases for name, value in phase.weighting.log_variances.items()}


def _parameter_names(trainer: Trainer) -> dict[Tensor, str]:
    """The optimizer's state goes by name, since a component's `lr` changes the order of the parameters."""
    names: dict[Tensor, str] = {}
    for component in trainer.model:
        names |= {parameter: name for name, parameter in trainer.model[component].named_parameters(component)}
    return names | {value: name for name, value in learned_log_variances(trainer).items()}
