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
from streamrun.jobs.predict import Predictor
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
    """If the run cannot be loaded or scored any more, as when its data is gone, a note says so."""
    try:
        yield from _details(summary, split, worst)
    except (Mistake, Failure) as error:
        listener.say(f"{summary.directory} is reported only in part: {error}")
        yield note(f"No more can be shown of this run: {error}")


def _details(summary: Summary, split: str | None, worst: int) -> Iterator[Markup]:
    notes = _Notes()
    predictor = Predictor.open(summary.directory.path, {"training.device": "auto"}, notes)
    graph, training = predictor.graph, predictor.training
    yield tag("div", Markup(as_svg(boxes_of(graph))), class_="scroll graph")
    split = split or next((name for name in ("test", "validation") if name in summary.scores), "train")
    rows = predictor.split_rows(split)
    yield from map(note, notes.said)
    with torch_settings(training, graph.device):
        for loss in graph.having(LOSS):
            datasets = [name for index, name in enumerate(graph.datasets) if index in loss.cover.datasets]
            covered = {name: rows[name] for name in datasets if name in rows}
            if not covered or unlabelled(graph, loss.name, covered) or loss.hooks.compares_rows:
                continue
            findings = examine(predictor.setup, loss, covered, worst)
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
    has_others = len(labels) < len(scores)
    rows = []
    for row, label in enumerate(labels):
        items = scores[label].items
        counts = [findings.confusion[label, predicted] for predicted in labels]
        if has_others:
            counts.append(items - sum(counts))
        cells = [_shaded(count, items, is_right=column == row) for column, count in enumerate(counts)]
        rows.append([tag("th", names[row]), *cells])
    header = [*names, "(others)"] if has_others else names
    kind = "matrix upright" if sum(map(len, names)) > 50 else "matrix"
    matrix = table(["true ↓ predicted →", *(tag("span", name) for name in header)], rows, kind)
    return tag("div", tag("h3", f"Confusion ({where})"), matrix, _shortened(len(labels), len(scores)))


def _shaded(count: int, items: int, is_right: bool) -> Markup:
    if not count:
        return tag("td", 0, class_="zero")
    blue_or_red = "42,111,219" if is_right else "209,52,75"
    opacity = 0.75 * (count / items) ** 0.5
    return tag("td", f"{count:,}", style=f"background:rgba({blue_or_red},{opacity:.2f})")


def _class_name(name: str, length: int) -> str:
    """A name that would be invisible, such as a space, is shown in quotes."""
    return _cut(name if name.isprintable() and name == name.strip() else repr(name), length)


def _class_scores(findings: Findings, where: str) -> Markup:
    scores = findings.class_scores()
    # Where the matrix shows every class, the list has the same order.
    labels = sorted(scores) if len(scores) <= MOST_CLASSES_IN_MATRIX else list(scores)[:MOST_CLASSES_IN_LIST]
    rows = []
    for label in labels:
        score = scores[label]
        shares = ["" if share is None else f"{share:.3f}" for share in (score.precision, score.recall, score.f1)]
        rows.append([_class_name(score.name, 60), f"{score.items:,}", *shares])
    heading = tag("h3", f"Scores by class ({where})")
    listed = table(["class", "count", "precision", "recall", "F1"], rows, "numbers")
    return tag("div", heading, listed, _shortened(len(rows), len(scores)), class_="tall")


def _shortened(shown: int, total: int) -> str:
    return note(f"The {shown} most frequent of {total:,} classes.") if shown < total else ""


def _worst(findings: Findings) -> Markup:
    first = findings.worst[0]
    images = [name for name, value in first.items() if isinstance(value, np.ndarray)]
    names = [name for name in first if name not in images]
    # The last three are the target, the prediction and the loss. They go first, since a wide table is cut off.
    key_count = names.index("row") + 1
    keys, values = names[:key_count], names[key_count:]
    header = [*keys, *reversed(values[-3:]), *values[:-3]][:MOST_COLUMNS]
    if not images:
        return table(header, ([prose(_text(row[name])) for name in header] for row in findings.worst))
    cards = []
    for row in findings.worst:
        facts = (tag("div", tag("span", name), " ", _text(row[name])) for name in header)
        cards.append(tag("div", *(_image(row[name]) for name in images), *facts))
    return tag("div", *cards, class_="cards")


def _text(value: Any) -> str:
    items = value[:LONGEST_TEXT] if isinstance(value, list) else [value]
    is_characters = " " in items and all(isinstance(item, str) and len(item) == 1 for item in items)
    separator = "" if is_characters else " "
    return _cut(separator.join(cell_text(item, 4) for item in items), LONGEST_TEXT)


def _image(pixels: np.ndarray) -> Markup:
    pixels = np.nan_to_num(pixels)
    if pixels.min() < 0 or pixels.max() > 1:  # normalised for the model
        pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    values = (pixels * 255).round().astype(np.uint8)
    image = Image.fromarray(values[0] if len(values) == 1 else values.transpose(1, 2, 0))
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    content = io.BytesIO()
    image.save(content, "PNG")
    return tag("img", src=f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}", alt="input")


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
