"""Puts together all that training needs. `validate` stops here, so whatever passes it can start."""

import math
from dataclasses import dataclass

from streamrun.engine.distributed import Distributed
from streamrun.engine.early_stopping import Judge
from streamrun.engine.evaluate import score_names
from streamrun.engine.frozen import compute_once
from streamrun.engine.loss_weighting import Objective
from streamrun.engine.optim import Optimizer
from streamrun.engine.schedule import Schedule
from streamrun.engine.step import Step
from streamrun.engine.trainer import Trainer
from streamrun.errors import Mistake, Problems
from streamrun.graph.declaration import LOSS, METRIC
from streamrun.graph.values import Gathered
from streamrun.jobs.build import Setup
from streamrun.jobs.exports import exporters_by_split, streams_for, unlabelled
from streamrun.jobs.sampling import make_batch_sampler
from streamrun.loader.encoded_split import EncodedSplit

PASS_COLUMNS = ("epoch", "step", "split", "rows", "seconds")
STEP_COLUMNS = ("epoch", "step", "lr")


@dataclass
class Assembly:
    loop: Trainer
    stores: dict[str, EncodedSplit]
    score_names: list[str]
    total_steps: int


def encode_splits(setup: Setup) -> dict[str, EncodedSplit]:
    """Encodes every split for its losses, metrics and exporters, which finds bad cells before the first step."""
    graph, problems = setup.graph, Problems()
    exporters = exporters_by_split(setup)
    stores = {}
    for split in setup.splits:
        rows = setup.rows(split)
        streams = [stream for node in exporters.get(split, ()) for stream in streams_for(graph, node, rows)]
        # A test split that is only there to be exported may lack its labels.
        scored = (
            n.name
            for n in graph.having(LOSS, METRIC)
            if not (split == "test" and streams and unlabelled(graph, n.name, rows))
            # No step computes these, so their inputs need not be gathered for each.
            and not (split == "train" and n.declaration.returns is Gathered)
        )
        with problems.collect():
            stores[split] = EncodedSplit(graph, rows, [*scored, *streams])
            _refuse_gaps_in_means(stores[split], split)
    problems.raise_any()
    return stores


def _refuse_gaps_in_means(store: EncodedSplit, split: str) -> None:
    """A mean over all rows cannot leave any out."""
    for node in store.graph.needed(store.wanted):
        for name in node.sources if node.is_mean and not node.cover.masks else ():
            if not (stored := store.stored.get(name)) or stored.expand:
                continue
            has_ids = store.graph.specs[name].vocabulary and not stored.values.is_floating_point()
            if gaps := int((stored.values < 0 if has_ids else stored.values.isnan()).sum()):
                message = f"returns a mean over all its rows, and '{name}' lacks {gaps:,} of its values in {split}."
                hint = "Use a built-in loss or metric, return a total and a count, or pick the rows with 'when'."
                raise Mistake(node.problem(f"{message} {hint}"))


def data_notes(stores: dict[str, EncodedSplit]) -> list[str]:
    sources = dict.fromkeys(rows.source for store in stores.values() for rows in store.rows.values())
    of_cells = (
        f"{split}: {count:,} cell{'s' * (count > 1)} {what}."
        for split, store in stores.items()
        for what, count in store.notes.items()
    )
    once = dict.fromkeys(name for store in stores.values() for name in store.computed_once)
    of_frozen = (f"'{name}' is frozen and its inputs are fixed, so it is computed once for each row." for name in once)
    return [*(note for source in sources for note in source.notes), *of_cells, *of_frozen]


def _require_rows_for_losses(train: EncodedSplit) -> None:
    for node in train.graph.having(LOSS):
        for mask in sorted(node.cover.masks & train.stored.keys()):
            if node.common.loss_weight != 0 and not train.stored[mask].values.any():
                raise Mistake(node.problem(f"would never run: the mask '{mask}' is true for no training row."))


def assemble(setup: Setup, ranks: Distributed, *, to_check: bool = False) -> Assembly:
    """`to_check` spares running frozen components over all rows, which only speeds up training."""
    experiment, graph, problems = setup.experiment, setup.graph, Problems()
    training, scorers = experiment.training, graph.having(LOSS, METRIC)
    for node in scorers:
        if node.name in (*PASS_COLUMNS, *STEP_COLUMNS):
            problems.add(*node.problem("the run's logs have a column of this name. Give it another."))
    stores = plan = optimizer = None
    with problems.collect():
        stores = encode_splits(setup)
        _require_rows_for_losses(stores["train"])
        plan = make_batch_sampler(setup, stores["train"])
    with problems.collect(experiment.place("pipeline"), "pipeline"):
        groups = (objective := Objective(graph)).weight_groups()
        with problems.collect(experiment.place("training.optimizer"), "training.optimizer"):
            optimizer = Optimizer(setup.optimizer, groups, graph.device)
    if not (stores and plan and optimizer):
        raise Mistake(*problems.found)

    steps_per_epoch = math.ceil(plan.length / training.accumulate)
    steps = min(filter(None, [training.steps, training.epochs and training.epochs * steps_per_epoch]))
    with problems.collect(experiment.place("training.schedule"), "training.schedule"):
        schedule = Schedule(setup.schedule, optimizer, training.warmup, steps, math.ceil(steps / steps_per_epoch))
        if schedule.every == "validation" and "validation" not in stores:
            raise Mistake("follows the validation score, so it needs a validation split.")
    with problems.collect():
        names = score_names(scorers, (store for split, store in stores.items() if split != "train"))
        judge = Judge(experiment, graph, names, "validation" in stores)
    problems.raise_any()
    for store in () if to_check else stores.values():
        compute_once(store, training)
    step = Step(stores["train"], objective, optimizer, training, ranks)
    return Assembly(
        Trainer(step, plan, schedule, judge, stores.get("validation"), training, experiment.seed), stores, names, steps
    )
