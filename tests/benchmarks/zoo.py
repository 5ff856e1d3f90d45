"""Every config and example that trains, as a whole command with an empty cache: its times, and its test score."""

import json
import os
import tarfile

from tests.support import ROOT, SHARED

# The scores to reach. A negative bound is an upper one.
EXAMPLES = {
    "adult": {"accuracy": 0.85},
    "wine": {"rmse": -0.77},
    "mnist_mlp": {"accuracy": 0.97},
    "mnist_convnet": {"accuracy": 0.98},
    "sms": {"accuracy": 0.98},
    "tagging": {"accuracy": 0.835},
    "two_tasks": {"spam_accuracy": 0.975, "language_accuracy": 0.93},
}
CONFIGS = {
    "digits": {"accuracy": 0.95},
    "tagging_characters": {"accuracy": 0.895},
    "language_identification": {"accuracy": 0.98},
    "shakespeare_lstm": {"loss": -1.75},
    "shakespeare_transformer": {"loss": -1.95},
    "translation": {"bleu": 14},
    "mnist_lenet5": {"accuracy": 0.99},
    "sms_minilm": {"accuracy": 0.98},
    "easy_vqa": {"accuracy": 0.97},
    "easy_vqa_fusions": {"accuracy": 0.85},
}


def run(bench):
    """STREAMRUN_ZOO picks the experiments whose names hold any of its words."""
    examples = [(SHARED / f"examples/{name}.yaml", bounds) for name, bounds in EXAMPLES.items()]
    configs = [
        (file, CONFIGS.get(file.parent.name) or CONFIGS.get(file.stem, {}))
        for file in sorted(ROOT.glob("configs/**/*.yaml"))
    ]
    for file, bounds in examples + configs:
        name = str(file.relative_to(ROOT if file.is_relative_to(ROOT) else SHARED))
        if not any(word in name for word in os.environ.get("STREAMRUN_ZOO", "").split() or [""]):
            continue
        data = image_folder(bench) if file.stem == "image_folder_resnet" else SHARED / "data"
        overrides = [f"parameters.data_dir={data}"] * (file.is_relative_to(ROOT) and "builtin:" not in file.read_text())
        os.environ["STREAMRUN_CACHE"] = str(bench.fresh("cache"))
        seconds = bench.streamrun("train", file, *overrides, "--run-dir", folder := bench.fresh()).seconds
        record = json.loads((folder / "run.json").read_text())
        scores = record["scores"]["test"]
        named = bounds or [key for key in scores if "loss" not in key]
        missed = any(scores[key] < bound if bound > 0 else scores[key] > -bound for key, bound in bounds.items())
        shown = ", ".join(f"{key} {scores[key]:.4g}" for key in named)
        bench.report(f"{name}: {shown}{' (score MISSED)' * missed}", seconds, at_most=300)
        os.environ["STREAMRUN_CACHE"] = str(bench.fresh("cache"))
        small = bench.streamrun("train", file, *overrides, *a_hundredth(record), "--run-dir", bench.fresh())
        bench.report(f"{name}: a hundredth of the rows", small.seconds)


def a_hundredth(record):
    """So few rows may lack a class."""
    for name, dataset in record["data"].items():
        for split, found in dataset["splits"].items():
            yield f"data.{name}.{split}.limit={-(-found['rows'] // 100)}"
    for name, entry in record["config"]["pipeline"].items():
        if entry.get("type") == "labels":
            yield f"pipeline.{name}.unknown=wrong"


def image_folder(bench):
    """easy-VQA's 200 test pictures, in a folder for each colour."""
    colours = {"red", "green", "blue", "black", "gray", "teal", "brown", "yellow"}
    with tarfile.open(SHARED / "data/easy-vqa/easy-vqa.tar.gz") as archive:
        files = {
            member.name.removeprefix("./"): archive.extractfile(member).read() for member in archive if member.isfile()
        }
    for _, answer, number in json.loads(files["test/questions.json"]):
        if answer in colours:
            (folder := bench.folder / "images" / answer).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.png").write_bytes(files[f"test/images/{number}.png"])
    return bench.folder
