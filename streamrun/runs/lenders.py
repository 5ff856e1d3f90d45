"""Keeps rows that a loaded run was trained on out of the held-out splits, which the seed draws."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from streamrun.config.checking import check
from streamrun.config.experiment import Experiment
from streamrun.config.tree import shown
from streamrun.data.dataset import Dataset
from streamrun.errors import Mistake, Problems
from streamrun.graph.node import Common, Load
from streamrun.runs.directory import RunDirectory


def lent_seed(experiment: Experiment) -> int | None:
    """For a config that has no seed, that of the first run that it loads from."""
    seeds = (record["config"]["seed"] for _, record in _lenders(experiment))
    return next(seeds, None) if experiment.tree.get("seed") is None else None


def refuse_seen_rows(experiment: Experiment, datasets: Mapping[str, Dataset], problems: Problems) -> None:
    """Where a loaded run had the same files, and did not hold out the same rows of them."""
    for load, record in {load.run: (load, r) for load, r in _lenders(experiment) if not load.allow_seen_rows}.values():
        for (name, recorded), dataset in itertools.product(record["data"].items(), datasets.values()):
            if seen := [split for split in dataset.config.splits if _may_be_seen(dataset, split, recorded)]:
                seed = record["config"]["data"][name].get("seed", record["config"]["seed"])
                message = (
                    f"{shown(load.run)} may have trained on the rows of {' and '.join(seen)}. Split as it did: "
                    f"it named the data set '{name}', and its shares had data.{name}.seed={seed}. "
                    "Where those rows do no harm, set 'allow_seen_rows: true' in 'load'."
                )
                problems.add(message, dataset.config.splits[seen[0]].place, f"data.{dataset.name}")


def _may_be_seen(dataset: Dataset, split: str, recorded: Mapping[str, Any]) -> bool:
    digests = {name: rows["digest"] for name, rows in recorded["splits"].items()}
    if split == "train" or not set(dataset.rows(split).source.fingerprints.values()) & set(recorded["files"].values()):
        return False
    trained, own = digests.pop("train"), dataset.rows(split).digest()
    return own == trained if dataset.owner(split) == split else own not in digests.values()


def _lenders(experiment: Experiment) -> Iterator[tuple[Load, dict[str, Any]]]:
    for tree in experiment.pipeline.values():
        with suppress(Mistake):  # building the graph reports it
            if "load" in tree and (common := check(Common, tree.only(["load", "disable"]), "")).load:
                yield from [] if common.disable else [(common.load, RunDirectory.open(common.load.run).read_record())]
