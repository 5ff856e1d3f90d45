"""Recorded and present images side by side."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamrun.errors import Mistake, import_extra
from streamrun.files.atomic import replacing
from streamrun.tools.golden.parts import intensities

MAX_PAIRS = 8


class Pair(NamedTuple):
    title: str
    expected: np.ndarray
    found: np.ndarray


class Plot:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise Mistake(f"the plot's name should end in .png, .pdf or .svg, and is '{path.name}'.")
        self.path, self._figures = path, import_extra("matplotlib.figure", "plot")
        self.different: list[Pair] = []
        self.equal: list[Pair] = []  # shown where nothing differs

    def add(self, title: str, expected: np.ndarray, found: np.ndarray, rows: tuple[int, ...] | None) -> None:
        """`rows` are those that differ: empty where the batch differs as a whole, and None where it does not."""
        pairs = self.equal if rows is None else self.different
        candidates = rows or range(min(len(expected), len(found)))
        for row in candidates[: MAX_PAIRS - len(pairs)]:
            pairs.append(Pair(f"{title}, row {row}", _channels_last(expected[row]), _channels_last(found[row])))

    def write(self) -> None:
        pairs = self.different or self.equal
        figure = self._figures.Figure((7.5, 2.5 * len(pairs)))
        for pair, axes in zip(pairs, figure.subplots(len(pairs), 3, squeeze=False), strict=True):
            low, high = min(0, pair.expected.min(), pair.found.min()), max(1, pair.expected.max(), pair.found.max())
            images = {f"expected: {pair.title}": pair.expected, "found": pair.found}
            images = {title: (image - low) / (high - low) for title, image in images.items()}
            if pair.expected.shape == pair.found.shape:
                errors = np.abs(pair.found - pair.expected).max(2, keepdims=True)
                images[f"difference, up to {errors.max():.3g}"] = errors / (errors.max() or 1)
            for panel, (title, image) in zip(axes, images.items(), strict=False):
                panel.imshow(image if image.shape[2] > 2 else image[..., 0], cmap="gray", vmin=0, vmax=1)
                panel.set_title(title, fontsize=8, parse_math=False)
            for panel in axes:
                panel.set_axis_off()
        with replacing(self.path) as stream:
            figure.savefig(stream, format=self.path.suffix[1:].lower(), bbox_inches="tight")


def _channels_last(image: np.ndarray) -> np.ndarray:
    """Height, width, channels."""
    image = np.nan_to_num(intensities(image), posinf=1, neginf=0)
    if image.ndim == 2:
        return image[..., None]
    return image.transpose(1, 2, 0) if image.shape[0] <= 4 else image
