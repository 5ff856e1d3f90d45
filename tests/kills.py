"""Kills runs with SIGKILL at seeded random moments, resumes them, and compares each with the unbroken run.

python -m tests.kills [KILLS] [SEED]
"""

import contextlib
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from streamrun.rundir import checkpoints
from tests.processes import Command, record, remains, until
from tests.support import SHARED

# Short runs of the examples, with dropout, a schedule and checkpoints within epochs.
COMMON = ["training.epochs=3", "training.schedule=cosine", "training.log_every=1", "training.checkpoint_every=7"]
COMMON += ["training.keep=2", "training.device=cpu", "training.threads=1"]
EXAMPLES = {
    "adult": ["training.limit=30", "pipeline.logits.dropout=0.1"],
    "sms": ["training.limit=10", "pipeline.states.dropout=0.1", "pipeline.states.size=16"],
    "two_tasks": ["training.limit=15", "pipeline.spam_logits.hidden=[16]", "pipeline.spam_logits.dropout=0.1"],
}


def start(example, run):
    return Command("train", SHARED / "examples" / f"{example}.yaml", *COMMON, *EXAMPLES[example], "--run-dir", run)


def kill(example, run, logged_bytes, draw):
    """Returns False if the run was quicker. Moments go by progress, so that a busy machine does not bunch them."""
    command, steps = start(example, run), run / "steps.csv"
    share = draw.uniform(-0.1, 1.1)  # beyond the ends lie the making of the directory, and the exports

    def is_there():
        if share < 0:
            return run.exists()
        return steps.exists() and steps.stat().st_size >= min(1, share) * logged_bytes

    until(lambda: is_there() or not command.process.is_alive(), pause=0.001)
    time.sleep(draw.uniform(0, 0.01))
    command.process.kill()
    assert command.wait() in (0, -signal.SIGKILL), command.output
    return not (run / "run.json").exists() or record(run)["status"] != "finished"


def phase(run, last_step):
    if not (run / "run.json").exists():
        return "before run.json"
    if not (last := run / "checkpoints" / "last.safetensors").exists():
        return "before the first checkpoint"
    return "after the last step" if checkpoints.read(last)[1]["step"] == last_step else "between checkpoints"


def kill_and_resume(kills, seed, folder):
    """Yields the example, the phase in which it was killed, and the parts that differ from the unbroken run's."""
    draw, unbroken = random.Random(seed), {}
    for number in range(kills):
        example, run = list(EXAMPLES)[number % len(EXAMPLES)], folder / "killed"
        if example not in unbroken:
            start(example, folder / example).ends()
            unbroken[example] = remains(folder / example)
        expected = unbroken[example]
        while not kill(example, run, len(expected["steps.csv"]), draw):
            shutil.rmtree(run)
        when = phase(run, expected["last.safetensors"][0])
        by_name = number % 2 and (run / "config.yaml").exists()
        (Command("train", "--resume", run) if by_name else start(example, run)).ends()
        found = remains(run)
        yield example, when, [part for part in expected | found if expected.get(part) != found.get(part)]
        shutil.rmtree(run)


def main(kills=100, seed=0):
    phases, identical = Counter(), 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for example, when, differences in kill_and_resume(kills, seed, Path(folder)):
            print(f"{example:<10} {when:<28} {'DIFFERS in ' + ', '.join(differences) if differences else 'identical'}")
            phases[when] += 1
            identical += not differences
    print(f"{identical} of {kills} identical. Killed: {', '.join(f'{n} {when}' for when, n in phases.most_common())}.")
    return identical != kills


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
