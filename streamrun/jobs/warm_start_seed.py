"""A run that loads weights takes its source run's seed, so that both draw the same splits."""

from contextlib import suppress

from streamrun.config.checking import check
from streamrun.config.experiment import Experiment
from streamrun.errors import Mistake
from streamrun.graph.node import Common
from streamrun.rundir.directory import RunDirectory


def source_run_seed(experiment: Experiment) -> int | None:
    """For a config that has no seed, that of the first run that it loads from."""
    if experiment.tree.get("seed") is not None:
        return None
    for tree in experiment.pipeline.values():
        if "load" not in tree:
            continue
        with suppress(Mistake):  # building the graph reports it
            common = check(Common, tree.only(["load", "disable"]), "")
            if common.load and not common.disable:
                return int(RunDirectory.open(common.load.run).read_record()["config"]["seed"])
    return None
