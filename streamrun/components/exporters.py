"""Components that show or write streams after training."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from streamrun.formats import writers
from streamrun.graph import Count, Mistake, OneOrMore, Streams

__all__ = ["Export", "View"]

Splits = OneOrMore[Literal["train", "validation", "test"]]


class Export:
    """Writes streams to a file in the run's `exports` folder: every row once, in source order, after its `row`.

    splits: By default `test`, or `validation` where there is no test split.
    format: By default from `filename`, or `csv`.
    filename: `{name}` and `{split}` in it are filled in. By default `{name}.{split}.csv`.
    separator: For CSV: one character, or `tab`.
    sep_line: Starts a CSV with Excel's `sep=` line.
    guard_formulas: Puts a ' before CSV text that a spreadsheet would run, such as `=1+1`.
    """

    def __init__(
        self,
        *,
        splits: Splits | None = None,
        format: Literal["csv", "tsv", "jsonl", "parquet", "npz"] | None = None,
        filename: str | None = None,
        separator: Literal["tab", "\\t"] | Annotated[str, Field(min_length=1, max_length=1)] | None = None,
        header: bool = True,
        sep_line: bool = False,
        guard_formulas: bool = True,
    ) -> None:
        self.splits = splits
        self.filename = filename or "{name}.{split}." + (format or "csv")
        kind = writers.format_of(self.filename)
        if format not in (None, kind):
            raise Mistake(f"'format' is {format}, and 'filename' says {kind}.")
        if Path(self.filename).is_absolute() or ".." in Path(self.filename).parts:
            raise Mistake(
                "'filename' lies inside the run's exports folder. For another place, use export-streams --output."
            )
        if separator in ('"', "\n", "\r"):
            raise Mistake("a quote or a line break cannot be the separator.")
        if separator in ("tab", "\\t"):
            separator = "\t"
        self.dialect = writers.Dialect(separator, header, sep_line, guard_formulas)
        if kind not in ("csv", "tsv") and self.dialect != writers.Dialect():
            raise Mistake(f"separator, header, sep_line and guard_formulas have no effect on {kind}.")

    def file(self, name: str, split: str) -> str:
        return self.filename.replace("{name}", name).replace("{split}", split)

    def write(self, streams: Streams) -> Path:
        path = streams.folder / self.file(streams.name, streams.split)
        writers.write_file(path, streams.batches(), self.dialect, streams.say)
        return path


class View:
    """Shows the first rows of streams in the log.

    splits: By default `test`, or `validation` where there is no test split.
    width: Longer cells are cut.
    """

    def __init__(self, *, rows: Count = 3, width: Count = 100, splits: Splits | None = None) -> None:
        self.rows, self.width, self.splits = rows, width, splits

    def write(self, streams: Streams) -> None:
        left = self.rows
        for batch in streams.batches():
            for row in batch.slice(0, left).to_pylist():
                cells = ", ".join(f"{name} = {self._cut(_short(value))}" for name, value in row.items())
                streams.say(f"{streams.name} ({streams.split}): {cells}")
            left -= len(batch)
            if left <= 0:
                break

    def _cut(self, text: str) -> str:
        return text if len(text) <= self.width else f"{text[: self.width]}..."


def _short(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_short, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else repr(value)
