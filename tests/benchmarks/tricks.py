"""What each trick in `engine/fast` is worth on a CPU: the same run with it and without it, in turns."""

import statistics

from tests.support import SHARED, read_csv

ROUNDS = 5
PROGRAM = """
from streamrun.cli.shared import load_libraries
load_libraries()
from streamrun.engine.fast import finite, onednn, optimizers, replay
{change}
from streamrun.cli.main import main
main()
"""
OWN_CLASS = "optimizers.without_compiler = lambda chosen: chosen"
# the example, its epochs, what is timed, and the line that takes the trick away
TRICKS = {
    "replay": ("adult", 10, "an epoch", "del replay.Replay.on_train_start"),
    "oneDNN": ("mnist_mlp", 4, "an epoch", "onednn.attach = lambda model: None"),
    "clearing faded momentum": ("mnist_mlp", 8, "an epoch", "del optimizers.ClearFadedMomentum.on_step_start"),
    "a leaner plain step": ("two_tasks", 8, "an epoch", f"del finite.QuickFiniteCheck.on_train_start; {OWN_CLASS}"),
    "not importing the compiler": ("adult", 5, "whole command", OWN_CLASS),
}


def run(bench):
    for trick, (name, epochs, what, removal) in TRICKS.items():
        seconds = {"": [], removal: []}
        for change in [*seconds] * ROUNDS:
            folder, settings = bench.fresh(), ["training.device=cpu", f"training.epochs={epochs}"]
            command = ["train", SHARED / f"examples/{name}.yaml", *settings, "--run-dir", folder]
            process = bench.python("-c", PROGRAM.format(change=change), *command)
            each_epoch = [float(row["seconds"]) for row in read_csv(folder / "metrics.csv") if row["split"] == "train"]
            seconds[change] += each_epoch[1:] if what == "an epoch" else [process.seconds]
        ours, without = (statistics.median(found) for found in seconds.values())
        bench.compare(f"{trick}: {name}, {what}", ours, "without it", without, at_least=1.05)
