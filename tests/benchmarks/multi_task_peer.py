"""The two-task example in Lightning as people write it: a DataLoader for each task, joined by CombinedLoader.

python -m tests.benchmarks.multi_task_peer DATA_FOLDER EPOCHS
Prints JSON with the seconds of each epoch's training.
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, random_split

PAD = 0
QUOTAS, LOSS_WEIGHTS = {"spam": 24, "language": 8}, {"spam": 1.0, "language": 0.5}


class TwoTasks(lightning.LightningModule):
    def __init__(self, words, classes):
        super().__init__()
        self.embed = nn.Embedding(words, 64)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.heads = nn.ModuleDict({task: nn.Linear(64, len(names)) for task, names in classes.items()})
        self.seconds = []

    def training_step(self, batch):
        total = 0
        for task, (ids, labels) in batch.items():
            real = (ids != PAD)[..., None]
            logits = self.heads[task]((self.embed(ids) * real).sum(1) / real.sum(1))
            self.log(f"{task}_loss", loss := cross_entropy(logits, labels))
            self.log(f"{task}_accuracy", (logits.argmax(1) == labels).float().mean())
            total = total + LOSS_WEIGHTS[task] * loss
        return total

    def on_train_epoch_start(self):
        self.started = time.perf_counter()

    def on_train_epoch_end(self):
        self.seconds.append(time.perf_counter() - self.started)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def collate(rows):
    ids, labels = zip(*rows, strict=True)
    return pad_sequence(ids, True, PAD), torch.tensor(labels)


def main(folder, epochs):
    torch.manual_seed(1)
    files = sorted(folder.glob("langid/*.txt"))
    tasks = {
        "spam": [
            line.split("\t", 1) for line in (folder / "sms-spam/SMSSpamCollection").read_text("utf-8").splitlines()
        ],
        "language": [(file.stem, line) for file in files for line in file.read_text("utf-8").splitlines()],
    }
    classes = {task: sorted({label for label, _ in rows}) for task, rows in tasks.items()}
    known, loaders = {}, {}
    for task, rows in tasks.items():
        data = []
        for label, text in random_split(rows, [0.8, 0.2])[0]:
            words = re.findall(r"\w+|[^\w\s]", text.lower())[:64]
            ids = [known.setdefault(word, len(known) + 1) for word in words]
            data.append((torch.tensor(ids), classes[task].index(label)))
        loaders[task] = DataLoader(data, QUOTAS[task], shuffle=True, collate_fn=collate)
    with tempfile.TemporaryDirectory() as logs:
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=logs,
        )
        trainer.fit(model := TwoTasks(len(known) + 1, classes), CombinedLoader(loaders, "max_size_cycle"))
    print(json.dumps(model.seconds))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
