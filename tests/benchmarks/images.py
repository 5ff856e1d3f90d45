"""Epochs over a folder of JPEGs, beside a DataLoader with Pillow. The model is tiny, so the data decides."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

IMAGES, CLASSES, STORED, SIDE, EPOCHS = 10_000, 10, (320, 240), 64, 4

CONFIG = f"""\
seed: 1
data:
  photos: {{train: photos}}
pipeline:
  pixels: {{type: image, inputs: image, shape: {SIDE}}}
  flat: {{type: flatten, inputs: pixels}}
  target: {{type: labels, inputs: label}}
  logits: {{type: mlp, inputs: flat, size: target}}
  loss: {{type: cross_entropy, inputs: [logits, target]}}
training: {{epochs: {EPOCHS}, device: cpu}}
"""


def run(bench, images=IMAGES):
    from tests.support import read_csv

    write_photos(bench.folder / "photos", images)
    (config := bench.folder / "photos.yaml").write_text(CONFIG)
    first = bench.streamrun("train", config, "--run-dir", folder := bench.fresh())
    again = bench.streamrun("train", config, "--run-dir", bench.fresh())
    peer = bench.python("-m", "tests.benchmarks.images", bench.folder / "photos")
    ours = [float(row["seconds"]) for row in read_csv(folder / "metrics.csv")]
    work, name = f"{images:,} JPEGs", "DataLoader with Pillow"
    epochs = (statistics.median(seconds[1:]) for seconds in (ours, json.loads(peer.stdout)))
    bench.compare(f"{work}: an epoch after the first", next(epochs), name, next(epochs), 5)
    bench.compare(f"{work}: whole command, {EPOCHS} epochs", first.seconds, name, peer.seconds)
    bench.compare(f"{work}: the same again", again.seconds, name, peer.seconds)


def write_photos(folder, images):
    """Smooth random colours, which compress about as photos do."""
    import numpy as np
    from PIL import Image

    random = np.random.default_rng(0)
    for number in range(images):
        (own := folder / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(256, size=(24, 32, 3), dtype=np.uint8))
        coarse.resize(STORED, Image.Resampling.BILINEAR).save(own / f"{number}.jpg", quality=85)


class Photos:
    def __init__(self, folder):
        self.files = sorted(Path(folder).glob("*/*.jpg"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        import numpy as np
        import torch
        from PIL import Image

        image = Image.open(file := self.files[index]).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, int(file.parent.name)


def peer_epochs(folder):
    import torch

    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(1)  # the workers need the cores more than this model does
    loader = torch.utils.data.DataLoader(Photos(folder), 64, shuffle=True, num_workers=cores, persistent_workers=True)
    model = torch.nn.Linear(3 * SIDE * SIDE, CLASSES)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(EPOCHS):
        start = time.perf_counter()
        for pixels, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(pixels.flatten(1)), labels).backward()
            optimizer.step()
        yield time.perf_counter() - start


if __name__ == "__main__":
    print(json.dumps(list(peer_epochs(sys.argv[1]))))
