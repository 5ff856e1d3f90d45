"""Keeps rows that a loaded run was trained on out of the held-out splits, which the seed draws."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from streamrun.config.checking import check
from streamrun.config.experiment import Experiment
from streamrun.data.dataset import Dataset
from streamrun.errors import Mistake
from streamrun.graph.node import Common
from streamrun.runs.directory import RunDirectory


def lent_seed(experiment: Experiment) -> int | None:
    """For a config that has no seed, that of the first run that it loads from."""
    seeds = (record["config"]["seed"] for _, record in _lenders(experiment))
    return next(seeds, None) if experiment.tree.get("seed") is None else None


def note_other_splits(experiment: Experiment, datasets: Mapping[str, Dataset]) -> None:
    """Where a loaded run split the same files otherwise."""
    for run, record in dict(_lenders(experiment)).items():
        for name, recorded in record["data"].items():
            held_out = {rows["digest"] for split, rows in recorded["splits"].items() if split != "train"}
            for dataset in datasets.values():
                source = dataset.rows("train").source
                shares = (split for split in dataset.config.splits if split != dataset.owner(split))
                seen = [split for split in shares if dataset.rows(split).digest() not in held_out]
                if seen and set(source.fingerprints.values()) & set(recorded["files"].values()):
                    source.notes.append(
                        f"The {' and '.join(seen)} scores may be too good: {run} read the same files, and held out "
                        f"other rows. It had the seed {record['config']['seed']}, and named the data set '{name}'."
                    )


def _lenders(experiment: Experiment) -> Iterator[tuple[str, dict[str, Any]]]:
    for tree in experiment.pipeline.values():
        with suppress(Mistake):  # building the graph reports it
            if "load" in tree and (common := check(Common, tree.only(["load", "disable"]), "")).load:
                directory = RunDirectory.open(common.load.run)
                yield from [] if common.disable else [(str(directory), directory.read_record())]
