"""An epoch of the LSTM examples and of a 4-layer transformer, beside Lightning."""

import json
import random
import statistics

from tests.benchmarks.training import ROUNDS, steady
from tests.support import SHARED, read_csv

MESSAGES = SHARED / "data/sms-spam/SMSSpamCollection"
TREEBANK = SHARED / "data/ud-english-ewt/en_ewt-ud-dev.conllu"

TRANSFORMER = """
extends: {example}
data:
  messages: {{train: {file}}}
pipeline:
  words: {{max_length: 128}}
  embedded: {{size: 256}}
  states: {{type: transformer, layers: 4, heads: 4, hidden: 1024, dropout: 0.1, positions: sinusoidal}}
  message: {{mode: mean}}
training:
  optimizer: {{lr: 3e-4}}
"""


def run(bench):
    import torch

    on_device(bench, "cpu", 3, 200)
    if torch.cuda.is_available():
        on_device(bench, "cuda", 5, 5000)
    else:
        bench.not_run("sequences, cuda", "no GPU")


def on_device(bench, device, epochs, transformer_rows):
    def turn(config, peer, file):
        settings = f"training.device={device}", f"training.epochs={epochs}"
        bench.streamrun("train", config, *settings, "--run-dir", folder := bench.fresh())
        ours = steady([float(row["seconds"]) for row in read_csv(folder / "metrics.csv") if row["split"] == "train"])
        printed = bench.python("-m", "tests.benchmarks.sequence_peers", peer, file, epochs, device).stdout
        return ours, steady(json.loads(printed.splitlines()[-1]))

    def compare(work, config, peer, file, on_cpu, on_gpu):
        ours, theirs = map(statistics.median, zip(*(turn(config, peer, file) for _ in range(ROUNDS)), strict=True))
        bench.compare(f"{work}, {device}: an epoch", ours, "Lightning", theirs, on_cpu if device == "cpu" else on_gpu)

    example = SHARED / "examples/sms.yaml"
    compare("sms", example, "sms", MESSAGES, 2, 10)
    compare("tagging", SHARED / "examples/tagging.yaml", "tagging", TREEBANK, 2, 10)

    draw, words = random.Random(1), [f"w{number}" for number in range(8000)]
    texts = {
        "SMS messages": MESSAGES.read_text("utf-8").splitlines()[:transformer_rows],
        "128 words a row": [f"{row % 2}\t{' '.join(draw.choices(words, k=128))}" for row in range(transformer_rows)],
    }
    for name, lines in texts.items():
        (file := bench.fresh("texts")).write_text("\n".join(lines), "utf-8")
        (config := file.with_suffix(".yaml")).write_text(TRANSFORMER.format(example=example, file=file))
        compare(f"4-layer transformer, {name}", config, "transformer", file, 1.5, 2)
