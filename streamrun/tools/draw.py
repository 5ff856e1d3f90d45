"""A built graph as Mermaid, DOT or SVG."""

import re
from collections.abc import Callable
from html import escape
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from streamrun.errors import Mistake
from streamrun.graph.declaration import ENCODER, EXPORTER, LOSS, METRIC, MODEL
from streamrun.graph.graph import Graph
from streamrun.graph.wiring import column_of

DATA = "data"
FILLS = {DATA: "#f1f3f5", ENCODER: "#e3f2e6", MODEL: "#dfeafc", LOSS: "#fde5e1", METRIC: "#fdf2d3", EXPORTER: "#eee6f7"}
LONGEST_LINE = 36
MOST_COLUMNS = 4

# In pixels.
_CHARACTER_WIDTH = 7.3
_LINE_HEIGHT = 16
_PADDING = 8
_GAP_ACROSS = 40
_GAP_DOWN = 14


class Box(NamedTuple):
    role: str
    lines: list[str]
    inputs: list[int]  # the indices of earlier boxes


class _Place(NamedTuple):
    """A place in a layer of the SVG. It holds a box, or a lane in which that box's arrows pass through the layer."""

    box: int
    layer: int
    is_lane: bool


def boxes_of(graph: Graph) -> list[Box]:
    """The boxes in running order. Columns that go to the same components share a box."""
    nodes = [node for node in graph.nodes.values() if not column_of(node.name)]
    reads = {node.name: [*node.sources, node.mask] if node.mask else list(node.sources) for node in nodes}
    readers: dict[str, list[str]] = {}
    for name, streams in reads.items():
        for stream in filter(column_of, streams):
            readers.setdefault(stream, []).append(name)
    groups: dict[tuple[str, ...], list[str]] = {}
    for stream, names in readers.items():
        groups.setdefault(tuple(names), []).append(stream)

    boxes: list[Box] = []
    box_of: dict[str, int] = {}
    for streams in groups.values():
        box_of |= dict.fromkeys(streams, len(boxes))
        lines = [str(column_of(stream)) for stream in streams]
        if len(lines) > MOST_COLUMNS:
            lines[MOST_COLUMNS - 1 :] = [f"and {len(lines) - MOST_COLUMNS + 1:,} more"]
        boxes.append(Box(DATA, list(map(_short, lines)), []))
    for node in nodes:
        box_of |= dict.fromkeys(node.outputs, len(boxes))
        lines = [node.name, f"like {node.common.like}" if node.common.like else node.declaration.name]
        if node.role in (ENCODER, MODEL):
            lines[1] += f": {graph.specs[node.name]}"
        if node.common.only:
            lines.append(f"only {', '.join(node.common.only)}")
        inputs = dict.fromkeys(box_of[stream] for stream in reads[node.name])
        boxes.append(Box(node.role, list(map(_short, lines)), list(inputs)))
    return boxes


def as_mermaid(boxes: list[Box]) -> str:
    lines = ["flowchart LR"]
    for number, box in enumerate(boxes):
        text = "<br/>".join(re.sub(r"[^\w .,:\[\]-]", lambda found: f"#{ord(found[0])};", line) for line in box.lines)
        lines += [f'  n{number}["{text}"]:::{box.role}', *(f"  n{source} --> n{number}" for source in box.inputs)]
    return "\n".join([*lines, *(f"  classDef {role} fill:{fill},color:#000" for role, fill in FILLS.items()), ""])


def as_dot(boxes: list[Box]) -> str:
    lines = ["digraph {", "  rankdir=LR", '  node [shape=box, style="rounded,filled", fontname=monospace]']
    for number, box in enumerate(boxes):
        text = "\\n".join(re.sub(r'["\\]', r"\\\g<0>", line).replace("&", "&amp;") for line in box.lines)
        lines.append(f'  n{number} [label="{text}", fillcolor="{FILLS[box.role]}"]')
        lines += [f"  n{source} -> n{number}" for source in box.inputs]
    return "\n".join([*lines, "}", ""])


def as_svg(boxes: list[Box]) -> str:
    """Left to right in layers. An arrow that skips a layer has a lane of its own there, so it crosses no box."""
    layers, inputs = _layers(boxes)

    def height(place: _Place) -> int:
        return 0 if place.is_lane else len(boxes[place.box].lines) * _LINE_HEIGHT + _PADDING

    def layer_height(layer: list[_Place]) -> int:
        return sum(height(place) + _GAP_DOWN for place in layer)

    tallest = max(map(layer_height, layers))
    exits: dict[_Place, tuple[float, float]] = {}  # where the arrows from a place start
    left = 1.0
    arrows, shapes = [], []
    for layer in layers:
        # Each place goes near its inputs, so that few arrows cross.
        layer.sort(key=lambda place: fmean(exits[source][1] for source in inputs[place]) if inputs[place] else tallest)
        lines = [line for place in layer if not place.is_lane for line in boxes[place.box].lines]
        width = max(map(len, lines), default=0) * _CHARACTER_WIDTH + 2 * _PADDING
        top = (tallest - layer_height(layer) + _GAP_DOWN) / 2
        for place in layer:
            middle = top + height(place) / 2
            exits[place] = left + width, middle
            ending = f"h{width:.0f}" if place.is_lane else "m-5 -3l5 3l-5 3"  # straight on, or an arrowhead
            arrows += [_svg_curve(exits[source], (left, middle)) + ending for source in inputs[place]]
            if not place.is_lane:
                shapes.append(_svg_box(boxes[place.box], left, top, width, height(place)))
            top += height(place) + _GAP_DOWN
        left += width + _GAP_ACROSS
    right = left - _GAP_ACROSS + 1
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{right:.0f}" viewBox="0 0 {right:.0f} {tallest}" role="img" '
        'font-family="monospace" font-size="12" text-anchor="middle">'
        f'<path d="{"".join(arrows)}" fill="none" stroke="#7a828c"/>{"".join(shapes)}</svg>\n'
    )


FORMATS = {".mmd": as_mermaid, ".mermaid": as_mermaid, ".dot": as_dot, ".gv": as_dot, ".svg": as_svg}


def drawer_for(file: Path) -> Callable[[list[Box]], str]:
    if file.suffix.lower() == ".md":
        return lambda boxes: f"```mermaid\n{as_mermaid(boxes)}```\n"
    if file.suffix.lower() not in FORMATS:
        raise Mistake(f"the extension of '{file}' picks the format, and should be one of: .md, {', '.join(FORMATS)}.")
    return FORMATS[file.suffix.lower()]


def _layers(boxes: list[Box]) -> tuple[list[list[_Place]], dict[_Place, list[_Place]]]:
    """The places in each layer, and for each place those in the layer before that lead to it."""
    depths: list[int] = []
    for box in boxes:
        depths.append(1 + max((depths[source] for source in box.inputs), default=-1))
    layers: list[list[_Place]] = [[] for _ in range(max(depths, default=0) + 1)]
    inputs: dict[_Place, list[_Place]] = {}
    for number, box in enumerate(boxes):
        place = _Place(number, depths[number], is_lane=False)
        layers[place.layer].append(place)
        inputs[place] = []
        for source in box.inputs:
            previous = _Place(source, depths[source], is_lane=False)
            for depth in range(previous.layer + 1, place.layer):
                lane = _Place(source, depth, is_lane=True)
                if lane not in inputs:
                    layers[depth].append(lane)
                    inputs[lane] = [previous]
                previous = lane
            inputs[place].append(previous)
    return layers, inputs


def _svg_curve(start: tuple[float, float], end: tuple[float, float]) -> str:
    (x0, y0), (x1, y1) = start, end
    bend = (x0 + x1) / 2
    return f"M{x0:.0f} {y0:.0f}C{bend:.0f} {y0:.0f} {bend:.0f} {y1:.0f} {x1:.0f} {y1:.0f}"


def _svg_box(box: Box, left: float, top: float, width: float, height: float) -> str:
    frame = f'x="{left:.0f}" y="{top:.0f}" width="{width:.0f}" height="{height}" rx="5"'
    parts = [f'<rect {frame} fill="{FILLS[box.role]}" stroke="#aab1b9"/>']
    for number, line in enumerate(box.lines):
        weight = ' font-weight="bold"' if number == 0 and box.role != DATA else ""
        x, y = left + width / 2, top + (number + 1) * _LINE_HEIGHT
        parts.append(f'<text x="{x:.0f}" y="{y:.0f}"{weight}>{escape(line)}</text>')
    return "".join(parts)


def _short(text: str) -> str:
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= LONGEST_LINE else text[: LONGEST_LINE - 1] + "…"
