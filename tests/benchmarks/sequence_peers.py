"""The sequence models in Lightning as people write them: a DataLoader that pads, packed LSTMs, torch's transformer.

python -m tests.benchmarks.sequence_peers sms|tagging|transformer FILE EPOCHS DEVICE
Prints JSON with the seconds of each epoch's training.
"""

import json
import math
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, random_split

from tests.benchmarks.peers import clock

PAD, IGNORED = 0, -100


def messages(path, max_length):
    rows = (line.split("\t", 1) for line in path.read_text("utf-8").splitlines())
    return [(re.findall(r"\w+|[^\w\s]", text.lower())[:max_length], [kind]) for kind, text in rows]


def sentences(path):
    blocks = (block.splitlines() for block in path.read_text("utf-8").strip().split("\n\n"))
    words = ([line.split("\t") for line in block if line.split("\t")[0].isdigit()] for block in blocks)
    return [([word[1].lower() for word in own], [word[3] for word in own]) for own in words]


class Recurrent(nn.Module):
    def __init__(self, words, classes, size, dropout, pooled):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(words, 64), nn.LSTM(64, size, batch_first=True, bidirectional=True)
        self.dropout, self.out, self.pooled = nn.Dropout(dropout), nn.Linear(2 * size, classes), pooled

    def forward(self, ids, lengths):
        states = self.rnn(pack_padded_sequence(self.embed(ids), lengths, True, enforce_sorted=False))[0]
        if self.pooled:
            return self.out(pad_packed_sequence(states, True, -math.inf)[0].max(1).values)
        return self.out(self.dropout(pad_packed_sequence(states, True)[0]))


class Transformer(nn.Module):
    def __init__(self, words, classes):
        super().__init__()
        self.embed, self.out = nn.Embedding(words, 256), nn.Linear(256, classes)
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True, norm_first=True)
        self.body = nn.TransformerEncoder(layer, 4, nn.LayerNorm(256), enable_nested_tensor=False)
        nn.init.normal_(self.embed.weight, std=0.1)
        angles = torch.arange(128)[:, None] / 10_000 ** (torch.arange(0, 256, 2) / 256)
        self.register_buffer("waves", torch.stack([angles.sin(), angles.cos()], 2).flatten(1))

    def forward(self, ids, lengths):
        real = (ids != PAD)[..., None]
        states = self.body(self.embed(ids) * 16 + self.waves[: ids.shape[1]], src_key_padding_mask=ids == PAD)
        return self.out((states * real).sum(1) / real.sum(1))


class Model(lightning.LightningModule):
    def __init__(self, net, lr):
        super().__init__()
        self.net, self.lr, self.seconds = net, lr, []

    def training_step(self, batch):
        ids, lengths, labels = batch
        logits, labels = self.net(ids, lengths).flatten(0, -2), labels.flatten()
        self.log("loss", loss := nn.functional.cross_entropy(logits, labels))
        self.log("accuracy", (logits.argmax(1) == labels).sum() / (labels != IGNORED).sum())
        return loss

    def on_train_epoch_start(self):
        self.started = clock()

    def on_train_epoch_end(self):
        self.seconds.append(clock() - self.started)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def collate(rows):
    ids, labels = zip(*rows, strict=True)
    return pad_sequence(ids, True, PAD), [len(row) for row in ids], pad_sequence(labels, True, IGNORED)


def main(workload, path, epochs, device):
    torch.manual_seed(1)
    tagging, attends = workload == "tagging", workload == "transformer"
    rows = sentences(Path(path)) if tagging else messages(Path(path), 128 if attends else 64)
    held_out = round(len(rows) / 10) * (1 if tagging else 2)
    train = random_split(rows, [len(rows) - held_out, held_out])[0]
    counts = Counter(word for words, _ in train for word in words)
    known = {word: index for index, word in enumerate((word for word, count in counts.items() if count > 1), 2)}
    classes = sorted({label for _, labels in rows for label in labels})
    data = [
        (torch.tensor([known.get(word, 1) for word in words]), torch.tensor([*map(classes.index, labels)]))
        for words, labels in train
    ]
    sizes = len(known) + 2, len(classes)
    net = Transformer(*sizes) if attends else Recurrent(*sizes, *((128, 0.3, False) if tagging else (64, 0.0, True)))
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            max_epochs=int(epochs),
            accelerator=device,
            devices=1,
            enable_progress_bar=False,
            enable_checkpointing=False,
            logger=lightning.pytorch.loggers.CSVLogger(folder),
        )
        trainer.fit(model := Model(net, 3e-4 if attends else 3e-3), DataLoader(data, 32, True, collate_fn=collate))
    sys.stdout.write("\n" + json.dumps(model.seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
