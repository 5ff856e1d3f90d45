"""A folder of images, with a subfolder for each class."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from streamrun.errors import Mistake, Problem, shown
from streamrun.formats.readers.protocols import FOLDER

__all__ = ["ImageFolder"]

_ENDINGS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_HELD_OUT = {"val", "valid", "validation", "test"}
_HIDDEN = (".", "__MACOSX")


class ImageFolder:
    """A folder with a subfolder for each class, as the columns `image` (a path) and `label`.

    A folder without subfolders, or a single image, has no `label`. Hidden and stray files are skipped and counted.
    """

    extensions = (FOLDER, *_ENDINGS)

    def __init__(self) -> None:
        self.notes: Counter[str] = Counter()

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Paths start with the folder's own name, since a path in a cell starts from beside what was read."""
        if not file.is_dir():
            yield pa.record_batch({"image": [file.name]})
            return
        skipped: Counter[str] = Counter()
        images = list(self._images(file, (), {file.resolve()}, skipped))
        if not images:
            raise Mistake(Problem(f"holds no images: no file ends in {', '.join(_ENDINGS)}.", shown(file)))
        depth = _wrapping_folders(images)
        labelled = [parts for parts in images if len(parts) > depth + 1]
        labels = [parts[depth] for parts in labelled]
        names = {label.lower().removesuffix("ing") for label in labels}
        if "train" in names and names & _HELD_OUT:
            raise Mistake(Problem("its subfolders are splits, not classes. Give each split its own.", shown(file)))
        if 0 < len(labelled) < len(images) / 2:
            message = f"most of its images lie outside its subfolders, such as '{labels[0]}', and have no class."
            raise Mistake(Problem(message, shown(file)))
        skipped["images outside a class folder"] = len(images) - len(labelled or images)
        for what, count in skipped.items():
            if count:
                self.notes[f"{what} skipped in {shown(file)}"] = count
        columns = {"image": ["/".join([file.name, *parts]) for parts in labelled or images]}
        if labels:
            columns["label"] = labels
        try:
            yield pa.record_batch(columns)
        except UnicodeEncodeError as error:
            raise Mistake(Problem(f"the name {error.object!a} is not UTF-8. Rename it.", shown(file))) from None

    def _images(
        self, folder: Path, parts: tuple[str, ...], above: set[Path], skipped: Counter[str]
    ) -> Iterator[tuple[str, ...]]:
        """The parts of each image's path, from the folder that is read. `above` holds the folders on the way here."""
        with os.scandir(folder) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith(_HIDDEN):
                skipped["hidden files"] += 1
            elif entry.is_dir() and Path(entry).resolve() not in above:  # a link may lead in a circle
                yield from self._images(Path(entry), (*parts, entry.name), above | {Path(entry).resolve()}, skipped)
            elif entry.name.lower().endswith(_ENDINGS):
                yield (*parts, entry.name)
            else:
                skipped["stray files"] += 1


def _wrapping_folders(images: list[tuple[str, ...]]) -> int:
    """How many folders hold all the classes. An archive often wraps them in one."""
    depth = 0
    while all(len(parts) > depth + 2 and parts[depth] == images[0][depth] for parts in images):
        depth += 1
    return depth
