"""An epoch of the two-task example beside Lightning with CombinedLoader, and the share of a step that routing takes."""

import itertools
import json
import time
from statistics import median

from tests.benchmarks.training import steady
from tests.support import SHARED, read_csv

EXAMPLE = SHARED / "examples/two_tasks.yaml"


def run(bench, epochs=5):
    bench.streamrun(
        "train", EXAMPLE, "training.device=cpu", f"training.epochs={epochs}", "--run-dir", run := bench.fresh()
    )
    ours = steady([float(row["seconds"]) for row in read_csv(run / "metrics.csv") if row["split"] == "train"])
    printed = bench.python("-m", "tests.benchmarks.multi_task_peer", SHARED / "data", epochs).stdout
    theirs = steady(json.loads(printed.splitlines()[-1]))
    bench.compare("two_tasks, cpu: an epoch", ours, "Lightning with CombinedLoader", theirs, 2.5)
    share = float(bench.python("-m", "tests.benchmarks.multi_task").stdout)
    bench.report("two_tasks, cpu: routing's share of a step", 100 * share, "%", at_most=5)


def routing_share():
    """With every component returning a stored answer, routing is the time that goes when it is switched off: finding
    each stream's rows, cutting the inputs, and the backward pass through those cuts."""
    import torch

    from streamrun.engine.device import torch_settings
    from streamrun.engine.distributed import Distributed
    from streamrun.graph.model import Model
    from streamrun.jobs.assemble import assemble
    from streamrun.jobs.build import prepare

    setup = prepare(EXAMPLE, ["training.device=cpu"])
    with torch_settings(setup.experiment.training, setup.graph.device):
        trainer = assemble(setup, Distributed()).trainer
        store, outputs, epoch = trainer.train_data, tuple(trainer.train_metrics.nodes), trainer.sampler.epoch(0)
        batches = [epoch[index] for index in range(len(epoch))]
        stored = store.streams(store.feed(batches[0]))
        answers, inputs = trainer.model.train()(stored, outputs, batches[0].counts), []

        class Stubbed(Model):
            def run_component(self, node, values):
                inputs.extend(values)
                return answers[node.name]

        models = {routed: Stubbed(setup.graph) for routed in (True, False)}
        models[False]._planner.plan(outputs, tuple(stored)).is_routed = False
        trainer.model.train()

        def without_components(batch, routed):
            inputs.clear()
            positions = torch.from_numpy(batch.positions)
            for name, own in store.stored.items():
                own.values.index_select(0, store._index(name, batch.counts, positions) if routed else positions[:0])
            models[routed](stored, outputs, batch.counts)
            for cut in inputs:
                if type(backward := getattr(cut, "grad_fn", None)).__name__.startswith("Slice"):
                    backward(cut.detach())

        # Each follows a real step, and so meets the caches as that leaves them.
        steps, rests = [], {True: [], False: []}
        for batch, routed in itertools.product(batches, rests):
            steps.append(_seconds(trainer.train_step, [batch]))
            rests[routed].append(_seconds(without_components, batch, routed))
        return (median(rests[True]) - median(rests[False])) / median(steps)


def _seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


if __name__ == "__main__":
    print(routing_share())
