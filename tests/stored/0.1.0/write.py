"""Wrote the data, runs and sweep beside it. It must be run on commit 4c47a72, which is release 0.1.0:

    PYTHONPATH=CHECKOUT_OF_4c47a72 python tests/stored/0.1.0/write.py

Do not run it to make a test pass: users have such runs too.

| folder           | holds                                                                      |
| experiments/     | The configs, a user's module, and invented data                            |
| stopped/NAME/    | The directory of a run or sweep that SIGTERM stopped within an epoch       |
| scored/NAME/     | What `test --json` and `export-streams` gave for that stopped run          |
| unbroken/NAME/   | The logs, exports and final weights of the same command, left to finish    |

Runs hold absolute paths. In the stored copies, PROJECT_FOLDER stands for the folder that they were written in.
"""

import csv
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from safetensors.numpy import load_file, save_file

HERE = Path(__file__).absolute().parent
SETTINGS = ["training.log_every=1", "training.device=cpu", "training.threads=1"]
# The command, its further arguments, and the step after which it is stopped.
JOBS = {
    "table": ("train", [], 7),
    "text": ("train", [], 7),
    "two_tasks": ("train", [], 16),
    "own_module": ("train", [], 6),
    "two_ranks": ("train", ["--devices", "2"], 5),
    "sweep": ("sweep", ["training.optimizer.lr=0.02,0.3,0.1", "--jobs", "1"], 6),
}
STOPPED_TRIAL = "002"


def write_csv(path, header, rows):
    with path.open("w", newline="") as stream:
        csv.writer(stream, lineterminator="\n").writerows([header, *rows])


def invent_home(draw):
    """Its cells, some of them missing, and its price."""
    area, age = draw.randint(30, 150), draw.randint(0, 90)
    district = draw.choice(["north", "harbour", "old town"])
    price = area / 40 - age / 100 + len(district) / 10 + draw.gauss(0, 0.1)
    return ["" if draw.random() < 0.08 else cell for cell in (area, age, district)], round(price, 2)


def invent_review(draw):
    mood = draw.choice(["pleased", "cross"])
    words = draw.choices(["the", "room", "food", "was", "very", "and", "our", "view"], k=draw.randint(1, 7))
    telling = ["Lovely", "warm", "quiet"] if mood == "pleased" else ["Awful", "cold", "loud"]
    words.insert(draw.randint(0, len(words)), draw.choice(telling))
    return " ".join(words), mood


def write_data(folder):
    draw = random.Random(0)
    columns = ["area", "age", "district"]
    flats = [invent_home(draw) for _ in range(100)]
    houses = [invent_home(draw) for _ in range(80)]
    write_csv(folder / "flats.csv", [*columns, "price"], [[*cells, price] for cells, price in flats])
    sales = [[*cells, "yes" if price < 2.5 else "no"] for cells, price in houses]
    write_csv(folder / "houses.csv", [*columns, "sold"], sales)
    write_csv(folder / "reviews.csv", ["text", "mood"], [invent_review(draw) for _ in range(100)])


def streamrun(*arguments, stop_after=0):
    """Runs a command in a process of its own, and returns its standard output."""
    command = [sys.executable, "-B", HERE / "write.py", str(stop_after), *map(str, arguments)]
    environment = os.environ | {"STREAMRUN_CACHE": os.path.abspath("cache")}
    ended = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    assert ended.returncode == (128 + signal.SIGTERM if stop_after else 0), arguments
    return ended.stdout


def run_and_stop(stop_after, arguments):
    from streamrun.runs.recorder import Recorder

    from streamrun.cli.main import cli

    log_step = Recorder.stepped

    def log_step_and_stop(recorder, epoch, step, *values):
        log_step(recorder, epoch, step, *values)
        # A run that gets a signal takes one more step.
        if step != stop_after - 1:
            return
        if arguments[0] == "train":
            signal.raise_signal(signal.SIGTERM)
        elif recorder.directory.path.name == STOPPED_TRIAL:
            os.kill(os.getppid(), signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)

    Recorder.stepped = log_step_and_stop
    cli(arguments, prog_name="streamrun")


def write_runs():
    shutil.copytree(HERE / "experiments", "experiments")
    for name, (command, options, stop_after) in JOBS.items():
        arguments = [command, f"experiments/{name}.yaml", *SETTINGS, *options, "--run-dir"]
        streamrun(*arguments, f"unbroken/{name}")
        streamrun(*arguments, f"stopped/{name}", stop_after=stop_after)
        if command == "train":
            scored = Path("scored", name)
            scored.mkdir(parents=True)
            (scored / "test.json").write_text(streamrun("test", f"stopped/{name}", "--json"))
            streamrun("export-streams", f"stopped/{name}", "--output", scored / "predictions.csv")


def store_runs():
    for checkpoint in Path("unbroken").rglob("last.safetensors"):
        weights = {name: array for name, array in load_file(checkpoint).items() if not name.startswith("#")}
        save_file(weights, checkpoint.parent.with_name("weights.safetensors"))
    for pattern in ("config.yaml", "run.json", "sweep.json"):
        for file in Path("stopped").rglob(pattern):
            file.write_text(file.read_text().replace(os.getcwd(), "PROJECT_FOLDER"))

    all_but_results = shutil.ignore_patterns("checkpoints", "run.*", "sweep.*", "*.yaml", "*.py")
    for folder, left_out in {"stopped": None, "scored": None, "unbroken": all_but_results}.items():
        shutil.rmtree(HERE / folder, ignore_errors=True)
        shutil.copytree(folder, HERE / folder, ignore=left_out)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run_and_stop(int(sys.argv[1]), sys.argv[2:])
    else:
        write_data(HERE / "experiments")
        with tempfile.TemporaryDirectory() as project_folder, chdir(project_folder):
            write_runs()
            store_runs()
