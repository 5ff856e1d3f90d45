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

_CHARACTER, _LINE, _PADDING, _GAP_ACROSS, _GAP_DOWN = 7.3, 16, 8, 40, 14  # pixels


class Box(NamedTuple):
    role: str
    lines: list[str]
    inputs: list[int]  # earlier boxes


def boxes_of(graph: Graph) -> list[Box]:
    """In running order. Columns that go to the same components share a box."""
    nodes = [node for node in graph.nodes.values() if not column_of(node.name)]
    reads = {node.name: [*node.sources, *filter(None, [node.mask])] for node in nodes}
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
    heights = {key: len(boxes[key[0]].lines) * _LINE + _PADDING if key[1] is None else 0 for key in inputs}
    tallest = max(sum(heights[key] + _GAP_DOWN for key in layer) for layer in layers)
    left = 1.0
    ends: dict[_Key, tuple[float, float]] = {}
    arrows, shapes = [], []
    for layer in layers:
        layer.sort(key=lambda key: fmean(ends[source][1] for source in inputs[key]) if inputs[key] else tallest)
        lines = (line for number, lane in layer if lane is None for line in boxes[number].lines)
        width = max(map(len, lines), default=0) * _CHARACTER + 2 * _PADDING
        top = (tallest - sum(heights[key] + _GAP_DOWN for key in layer) + _GAP_DOWN) / 2
        for key in layer:
            middle = top + heights[key] / 2
            ends[key] = left + width, middle
            for x, y in (ends[source] for source in inputs[key]):
                bend = (x + left) / 2
                tip = "m-5 -3l5 3l-5 3" if key[1] is None else f"h{width:.0f}"
                arrows.append(
                    f"M{x:.0f} {y:.0f}C{bend:.0f} {y:.0f} {bend:.0f} {middle:.0f} {left:.0f} {middle:.0f}{tip}"
                )
            if key[1] is None:
                shapes.append(_svg_box(boxes[key[0]], left, top, width, heights[key]))
            top += heights[key] + _GAP_DOWN
        left += width + _GAP_ACROSS
    size = f"{left - _GAP_ACROSS + 1:.0f}", f"{tallest:.0f}"
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{size[0]}" viewBox="0 0 {" ".join(size)}" role="img" '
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


_Key = tuple[int, int | None]  # a box and None, or the box that a lane comes from and the lane's layer


def _layers(boxes: list[Box]) -> tuple[list[list[_Key]], dict[_Key, list[_Key]]]:
    depths: list[int] = []
    for box in boxes:
        depths.append(1 + max((depths[source] for source in box.inputs), default=-1))
    layers: list[list[_Key]] = [[] for _ in range(max(depths, default=0) + 1)]
    inputs: dict[_Key, list[_Key]] = {}
    for number, box in enumerate(boxes):
        layers[depths[number]].append((number, None))
        inputs[number, None] = []
        for source in box.inputs:
            last: _Key = source, None
            for depth in range(depths[source] + 1, depths[number]):
                if (source, depth) not in inputs:
                    layers[depth].append((source, depth))
                    inputs[source, depth] = [last]
                last = source, depth
            inputs[number, None].append(last)
    return layers, inputs


def _svg_box(box: Box, left: float, top: float, width: float, height: float) -> str:
    frame = f'x="{left:.0f}" y="{top:.0f}" width="{width:.0f}" height="{height}" rx="5"'
    parts = [f'<rect {frame} fill="{FILLS[box.role]}" stroke="#aab1b9"/>']
    for number, line in enumerate(box.lines):
        weight = ' font-weight="bold"' * (number == 0 and box.role != DATA)
        parts.append(
            f'<text x="{left + width / 2:.0f}" y="{top + (number + 1) * _LINE:.0f}"{weight}>{escape(line)}</text>'
        )
    return "".join(parts)


def _short(text: str) -> str:
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= LONGEST_LINE else text[: LONGEST_LINE - 1] + "…"
