"""Has a run that loads weights draw the same splits as the run that lends them."""

from contextlib import suppress

from streamrun.config.checking import check
from streamrun.config.experiment import Experiment
from streamrun.errors import Mistake
from streamrun.graph.node import Common
from streamrun.rundir.directory import RunDirectory


def source_run_seed(experiment: Experiment) -> int | None:
    """For a config that has no seed, that of the first run that it loads from."""
    for tree in experiment.pipeline.values() if experiment.tree.get("seed") is None else ():
        with suppress(Mistake):  # building the graph reports it
            common = check(Common, tree.only(["load", "disable"]), "") if "load" in tree else Common()
            if common.load and not common.disable:
                return int(RunDirectory.open(common.load.run).read_record()["config"]["seed"])
    return None
