"""Puts together all that training needs. `validate` stops here, so whatever passes it can start."""

import math
from dataclasses import dataclass

from streamrun.config.training import Best
from streamrun.engine import fast
from streamrun.engine.distributed import Distributed
from streamrun.engine.early_stopping import EarlyStopping
from streamrun.engine.evaluate import score_names
from streamrun.engine.frozen import compute_once
from streamrun.engine.loss_weighting import LossWeighting
from streamrun.engine.metrics import MetricAccumulator
from streamrun.engine.monitor import Monitor, make_monitor
from streamrun.engine.optim import make_optimizer, parameter_groups
from streamrun.engine.schedule import Schedule
from streamrun.engine.step import Phase
from streamrun.engine.strategies import DataParallel, Strategy
from streamrun.engine.trainer import Trainer
from streamrun.errors import Mistake, Problems
from streamrun.graph.declaration import LOSS, METRIC
from streamrun.jobs.build import TrainingSetup
from streamrun.jobs.sampling import make_batch_sampler
from streamrun.jobs.splits import encode_splits, step_scorers
from streamrun.loader.encoded_split import EncodedSplit
from streamrun.rundir.logs import PASS_COLUMNS, STEP_COLUMNS


@dataclass
class Assembly:
    trainer: Trainer
    early_stopping: EarlyStopping
    splits: dict[str, EncodedSplit]
    score_names: list[str]
    total_steps: int


def assemble(setup: TrainingSetup, ranks: Distributed, *, to_check: bool = False) -> Assembly:
    """`to_check` spares running frozen components over all rows, which only speeds up training."""
    experiment, graph, model, training = setup.experiment, setup.graph, setup.model, setup.training
    problems = Problems()
    for node in graph.having(LOSS, METRIC):
        if node.name in (*PASS_COLUMNS, *STEP_COLUMNS):
            problems.add(*node.problem("the run's logs have a column of this name. Give it another."))

    splits = sampler = optimizer = None
    with problems.collect():
        splits = encode_splits(setup)
        _require_rows_for_losses(splits["train"])
        sampler = make_batch_sampler(setup, splits["train"])
    with problems.collect(experiment.place("pipeline"), "pipeline"):
        weighting = LossWeighting(graph)
        groups = parameter_groups(graph, weighting.log_variances.values())
        with problems.collect(experiment.place("training.optimizer"), "training.optimizer"):
            optimizer_class = fast.optimizer_class(setup.optimizer.target)
            optimizer = make_optimizer(setup.optimizer, groups, graph.device, optimizer_class)
    if not (splits and sampler and optimizer):
        raise Mistake(*problems.found)

    steps_per_epoch = math.ceil(sampler.length / training.accumulate)
    total_steps = int(min(training.steps or math.inf, (training.epochs or math.inf) * steps_per_epoch))
    with problems.collect(experiment.place("training.schedule"), "training.schedule"):
        epochs = math.ceil(total_steps / steps_per_epoch)
        schedule = Schedule(setup.schedule, optimizer, training.warmup, total_steps, epochs)
        if schedule.every == "validation" and "validation" not in splits:
            raise Mistake("follows the validation score, so it needs a validation split.")
    if "validation" not in splits:
        _refuse_what_needs_validation(setup, problems)
    with problems.collect():
        names = score_names(graph.having(LOSS, METRIC), [data for split, data in splits.items() if split != "train"])
        monitor = Monitor()
        with problems.collect(experiment.place("training.best"), "training.best"):
            monitor = make_monitor(training.best, graph, names)
        early_stopping = EarlyStopping(experiment, graph, names, monitor)
    problems.raise_any()

    if not to_check:
        for data in splits.values():
            compute_once(model, data, training)
    strategy = Strategy(model) if ranks.size == 1 else DataParallel(model, weighting.names, ranks, graph.device)
    train_metrics = MetricAccumulator(step_scorers(graph), graph.device)
    trainer = Trainer(
        model=model,
        phases=[Phase(strategy, splits["train"], weighting, optimizer, schedule, train_metrics, training)],
        train_metrics=train_metrics,
        train_data=splits["train"],
        validation_data=splits.get("validation"),
        sampler=sampler,
        monitor=monitor,
        settings=training,
        ranks=ranks,
        seed=experiment.seed,
    )
    return Assembly(trainer, early_stopping, splits, names, total_steps)


def _require_rows_for_losses(train: EncodedSplit) -> None:
    for node in train.graph.having(LOSS):
        for mask in sorted(node.cover.masks & train.stored.keys()):
            if node.common.loss_weight != 0 and not train.stored[mask].values.any():
                raise Mistake(node.problem(f"would never run: the mask '{mask}' is true for no training row."))


def _refuse_what_needs_validation(setup: TrainingSetup, problems: Problems) -> None:
    training = setup.training
    is_set = {
        "training.best": training.best != Best(),
        "training.early_stopping": bool(training.early_stopping),
        "training.validate_every": bool(training.validate_every),
    }
    for key in filter(is_set.get, is_set):
        problems.add("needs a validation split. Add 'validation: 10%' to a data set.", setup.experiment.place(key), key)
