"""The part of the page about one run: its graph, and what its best weights get wrong."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from streamrun.engine.device import torch_settings
from streamrun.errors import Failure, Mistake
from streamrun.graph.declaration import LOSS
from streamrun.jobs.exports import unlabelled
from streamrun.jobs.listener import Listener
from streamrun.jobs.trained_run import TrainedRun
from streamrun.rundir.summary import Summary, cell_text
from streamrun.tools.draw import as_svg, boxes_of
from streamrun.tools.report.findings import Findings, examine
from streamrun.tools.report.markup import Markup, note, prose, table, tag

MOST_CLASSES_IN_MATRIX = 25
MOST_CLASSES_IN_LIST = 200
MOST_COLUMNS = 20
LONGEST_TEXT = 400
THUMBNAIL = 128


class _Notes(Listener):
    def __init__(self) -> None:
        self.said: list[str] = []

    def say(self, message: str) -> None:
        self.said.append(message)


def details(summary: Summary, split: str | None, worst: int, listener: Listener) -> Iterator[Markup]:
    """What cannot be had any more, such as data that is gone, gives way to a note."""
    try:
        yield from _details(summary, split, worst)
    except (Mistake, Failure) as error:
        listener.say(f"{summary.directory} is reported only in part: {error}")
        yield note(f"No more can be shown of this run: {error}")


def _details(summary: Summary, split: str | None, worst: int) -> Iterator[Markup]:
    run = TrainedRun(summary.directory.path, {"training.device": "auto"})
    graph, training = run.setup.graph, run.setup.experiment.training
    yield tag("div", Markup(as_svg(boxes_of(graph))), class_="scroll graph")
    split = split or next((name for name in ("test", "validation") if name in summary.scores), "train")
    rows = run.rows(split, notes := _Notes())
    yield from map(note, notes.said)
    with torch_settings(training, graph.device):
        for loss in graph.having(LOSS):
            covered = {
                name: rows[name] for i, name in enumerate(graph.datasets) if i in loss.cover.datasets and name in rows
            }
            if not covered or unlabelled(graph, loss.name, covered) or getattr(loss.instance, "compares_rows", False):
                continue
            findings = examine(graph, loss, covered, training, worst)
            where = f"{split}, {loss.name}" if len(graph.having(LOSS)) > 1 else split
            if findings.confusion:
                yield tag("div", _confusion(findings, where), _class_scores(findings, where), class_="beside")
            if findings.worst:
                yield tag("h3", f"The {len(findings.worst)} worst of {findings.rows:,} rows ({where})")
                yield _worst(findings)


def _confusion(findings: Findings, where: str) -> Markup:
    scores = findings.class_scores()
    labels = sorted(list(scores)[:MOST_CLASSES_IN_MATRIX])
    names = [_class_name(scores[label].name, 24) for label in labels]
    guessed = [*names, "(others)"] if len(labels) < len(scores) else names
    rows: list[list[Markup]] = []
    for name, label in zip(names, labels, strict=True):
        counts, items = [findings.confusion[label, guess] for guess in labels], scores[label].items
        counts += [items - sum(counts)] * (len(guessed) - len(names))
        cells = (_shaded(count, items, column == len(rows)) for column, count in enumerate(counts))
        rows.append([tag("th", name), *cells])
    kind = "matrix upright" if sum(map(len, names)) > 50 else "matrix"
    matrix = table(["true ↓ predicted →", *(tag("span", name) for name in guessed)], rows, kind)
    return tag("div", tag("h3", f"Confusion ({where})"), matrix, _shortened(len(labels), len(scores)))


def _shaded(count: int, items: int, is_right: bool) -> Markup:
    if not count:
        return tag("td", 0, class_="zero")
    colour = f"rgba({'42,111,219' if is_right else '209,52,75'},{0.75 * (count / items) ** 0.5:.2f})"
    return tag("td", f"{count:,}", style=f"background:{colour}")


def _class_name(name: str, length: int) -> str:
    return _cut(name if name.isprintable() and name == name.strip() else repr(name), length)


def _class_scores(findings: Findings, where: str) -> Markup:
    scores = findings.class_scores()
    fits = len(scores) <= MOST_CLASSES_IN_MATRIX  # then they stand in the matrix's order
    rows = [
        [_class_name(name, 60), f"{items:,}", *("" if share is None else f"{share:.3f}" for share in shares)]
        for name, items, *shares in map(
            scores.__getitem__, sorted(scores) if fits else list(scores)[:MOST_CLASSES_IN_LIST]
        )
    ]
    listed = table(["class", "count", "precision", "recall", "F1"], rows, "numbers")
    return tag(
        "div", tag("h3", f"Scores by class ({where})"), listed, _shortened(len(rows), len(scores)), class_="tall"
    )


def _shortened(shown: int, total: int) -> str:
    return note(f"The {shown} most frequent of {total:,} classes.") if shown < total else ""


def _worst(findings: Findings) -> Markup:
    first = findings.worst[0]
    images = [name for name, value in first.items() if isinstance(value, np.ndarray)]
    names = [name for name in first if name not in images]
    # The verdict comes before the inputs, since a wide table is cut and scrolled.
    keys = names.index("row") + 1
    header = [*names[:keys], *reversed(names[keys:][-3:]), *names[keys:][:-3]][:MOST_COLUMNS]
    if not images:
        return table(header, ([prose(_text(row[name])) for name in header] for row in findings.worst))
    cards = []
    for row in findings.worst:
        facts = (tag("div", tag("span", name), " ", _text(row[name])) for name in header)
        cards.append(tag("div", *(_image(row[name]) for name in images), *facts))
    return tag("div", *cards, class_="cards")


def _text(value: Any) -> str:
    items = value[:LONGEST_TEXT] if isinstance(value, list) else [value]
    characters = " " in items and all(isinstance(item, str) and len(item) == 1 for item in items)
    return _cut(("" if characters else " ").join(cell_text(item, 4) for item in items), LONGEST_TEXT)


def _image(pixels: np.ndarray) -> Markup:
    pixels = np.nan_to_num(pixels)
    if pixels.min() < 0 or pixels.max() > 1:  # normalised for the model
        pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    values = (pixels * 255).round().astype(np.uint8)
    image = Image.fromarray(values[0] if len(values) == 1 else values.transpose(1, 2, 0))
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(content := io.BytesIO(), "PNG")
    return tag("img", src=f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}", alt="input")


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
