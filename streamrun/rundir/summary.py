"""Runs side by side: their status, their best scores and the settings that differ. Nothing here needs torch."""

import csv
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import yaml

from streamrun.errors import Mistake, shown, suggest
from streamrun.rundir.directory import RunDirectory

Row = dict[str, Any]

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# Left out of comparisons. The scoring batch size is derived from the model, and changes no weight.
_NOT_SETTINGS = {("name",), ("training", "scoring_batch_size")}


@dataclass
class Summary:
    """What a run's files say about it, finished or not."""

    directory: RunDirectory
    record: dict[str, Any]
    status: str
    config: dict[str, Any]
    best: dict[str, Any]  # epoch, step and objective
    scores: dict[str, dict[str, float | None]]  # of the best weights, by split

    @classmethod
    def read(cls, path: Path) -> "Summary":
        directory = RunDirectory.open(path)
        record = directory.read_record()
        try:
            config = _unescaped(yaml.load(directory.config.read_bytes(), _LOADER))
            if not isinstance(config, dict):
                raise ValueError("its config.yaml is not a map")
            best, scores = record.get("best") or {}, record.get("scores") or {}
            if not scores and directory.checkpoint("best").exists():
                best = _checkpoint_scores(directory.checkpoint("best"))
                validates = any("validation" in data["splits"] for data in record["data"].values())
                scores = {"validation" if validates else "train": best.pop("scores") or {}}
        except (OSError, ValueError, KeyError, yaml.YAMLError) as error:
            raise Mistake(f"cannot read the run {directory}: {' '.join(str(error).split())}") from None
        return cls(directory, record, directory.status(), config, best, scores)

    def score_cells(self, with_groups: bool = True) -> Row:
        """The scores as `SPLIT.NAME`. Those of groups, as `by` adds them, are named `NAME/GROUP`."""
        return {
            f"{split}.{name}": value
            for split, values in self.scores.items()
            for name, value in values.items()
            if with_groups or "/" not in name
        }


def find_runs(folders: Iterable[Path]) -> list[Path]:
    """The run directories among these folders and anywhere under them."""
    found: dict[Path, Path] = {}
    for folder in folders:
        for parent, children, files in os.walk(folder):
            children.sort()
            if "run.json" in files:
                found.setdefault(Path(parent).resolve(), Path(parent))
                children.clear()
    return list(found.values())


def read_log(path: Path) -> list[Row]:
    """The rows of `metrics.csv` or `steps.csv`. A last line that is still being written is left out."""
    try:
        *lines, _ = path.read_text(encoding="utf-8").split("\n")
        return [
            {name: cell if name == "split" else _number(cell) for name, cell in row.items()}
            for row in csv.DictReader(f"{line}\n" for line in lines)
        ]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError, csv.Error) as error:
        raise Mistake(f"cannot read {shown(path)}: {error}") from None


def differences(configs: Sequence[Mapping[str, Any]]) -> list[Row]:
    """For each config, its values at the dotted keys where they do not all agree."""
    found: list[Row] = [{} for _ in configs]

    def compare(values: dict[int, Any], path: tuple[str, ...]) -> None:
        """`values` holds what each config has at `path`, by the config's index."""
        first = next(iter(values.values()))
        if path in _NOT_SETTINGS or all(value == first for value in values.values()):
            return
        maps = {index: value for index, value in values.items() if isinstance(value, dict)}
        maps_by_type: dict[Any, dict[int, Any]] = {}
        for index, value in maps.items():
            maps_by_type.setdefault(value.get("type"), {})[index] = value
        all_are_maps, has_type = len(maps) == len(values), any(maps_by_type)

        if not all_are_maps and not has_type:
            for index, value in values.items():
                found[index][".".join(path)] = value
            return
        if has_type and (not all_are_maps or len(maps_by_type) > 1):
            for index, value in values.items():
                found[index][".".join((*path, "type"))] = value.get("type") if index in maps else value
        # A key is compared only among the types that have it. Listing every key of another type would bury the change.
        for key in dict.fromkeys(key for value in maps.values() for key in value):
            at_key: dict[int, Any] = {}
            for same_type in maps_by_type.values():
                if any(key in value for value in same_type.values()):
                    at_key |= {index: value.get(key) for index, value in same_type.items()}
            compare(at_key, (*path, key))

    if configs:
        compare(dict(enumerate(configs)), ())
    return found


def by_data(runs: Iterable[Summary]) -> list[list[Summary]]:
    """Groups runs by the names of their data sets. Runs on other data differ in too much to share a table."""
    groups: dict[frozenset[str], list[Summary]] = {}
    for run in runs:
        groups.setdefault(frozenset(run.config.get("data", ())), []).append(run)
    return list(groups.values())


def run_rows(runs: Sequence[Summary], with_groups: bool = True) -> list[Row]:
    """The table that `streamrun runs` prints."""
    heads = [
        {
            "run": str(run.directory),
            "name": run.config.get("name"),
            "status": run.status,
            "started": run.record.get("started"),
            "epoch": run.best.get("epoch"),
        }
        for run in runs
    ]
    scores = [run.score_cells(with_groups) for run in runs]
    return joined(heads, scores, differences([run.config for run in runs]))


def joined(*tables: Sequence[Row]) -> list[Row]:
    """Puts tables of equal length side by side. A row that lacks a column gets None there."""
    columns = dict.fromkeys(key for table in tables for row in table for key in row)
    rows = []
    for parts in zip(*tables, strict=True):
        row = dict(columns)
        for part in parts:
            row |= part
        rows.append(row)
    return rows


def column_named(name: str, columns: Sequence[str]) -> str:
    """Finds a column by its full name or by the end of it. A score's name alone means the one on validation."""
    for exact in (name, f"validation.{name}"):
        if exact in columns:
            return exact
    endings = [column for column in columns if column.endswith(f".{name}")]
    if len(endings) > 1:
        raise Mistake(f"several columns end in '{name}': {', '.join(endings)}.")
    if not endings:
        hint = suggest(name, columns) or " A setting is a column only where the runs differ in it."
        raise Mistake(f"no column is named '{name}'.{hint}")
    return endings[0]


def sorted_rows(rows: Sequence[Row], column: str, reverse: bool = False) -> list[Row]:
    """Rows without a value come last either way."""

    def has_value(row: Row) -> bool:
        value = row.get(column)
        return value is not None and not (isinstance(value, float) and math.isnan(value))

    def numbers_before_text(row: Row) -> tuple[int, Any]:
        value = row[column]
        items = value if isinstance(value, list) else [value]
        if all(isinstance(item, int | float) for item in items):
            return 0, items
        return 1, cell_text(value)

    present = sorted(filter(has_value, rows), key=numbers_before_text, reverse=reverse)
    return present + [row for row in rows if not has_value(row)]


def cell_text(value: Any, digits: int | None = None) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and digits:
        return f"{value:.{digits}g}"
    return json.dumps(value, ensure_ascii=False)


def write_rows(stream: IO[bytes], rows: Sequence[Row]) -> None:
    """Writes CSV with the exporter's writer, so that a spreadsheet runs no cell as a formula."""
    import pyarrow as pa

    from streamrun.formats.writers import Dialect, write_stream

    columns = {key: pa.array([cell_text(row[key]) for row in rows], pa.string()) for key in rows[0]}
    write_stream(stream, "csv", [pa.record_batch(columns)], Dialect(), lambda message: None)


def _checkpoint_scores(path: Path) -> dict[str, Any]:
    """Reads only the safetensors header, which needs no torch."""
    with path.open("rb") as stream:
        size = min(int.from_bytes(stream.read(8), "little"), path.stat().st_size)
        state = json.loads(json.loads(stream.read(size))["__metadata__"]["streamrun"])
    return {key: state.get(key) for key in ("epoch", "step", "objective", "scores")}


def _number(cell: str) -> int | float | None:
    if not cell:
        return None
    return int(cell) if cell.isdecimal() else float(cell)


def _unescaped(value: Any) -> Any:
    """A saved config writes a dollar sign as `$$`."""
    if isinstance(value, dict):
        return {str(key): _unescaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unescaped, value))
    return value.replace("$$", "$") if isinstance(value, str) else value
