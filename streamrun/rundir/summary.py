"""Runs side by side: their status, their best scores and the settings that differ. Nothing here needs torch."""

import csv
import json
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
_NOT_SETTINGS = {("name",), ("training", "scoring_batch_size")}  # the second follows the model, and changes no weight


@dataclass
class Summary:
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
                best = _checkpoint_heading(directory.checkpoint("best"))
                validates = any("validation" in data["splits"] for data in record["data"].values())
                scores = {"validation" if validates else "train": best.pop("scores") or {}}
        except (OSError, ValueError, KeyError, yaml.YAMLError) as error:
            raise Mistake(f"cannot read the run {directory}: {' '.join(str(error).split())}") from None
        return cls(directory, record, directory.status(), config, best, scores)

    def score_cells(self, with_groups: bool = True) -> Row:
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
        first = next(iter(values.values()))
        if path in _NOT_SETTINGS or all(value == first for value in values.values()):
            return
        maps = {index: value for index, value in values.items() if isinstance(value, dict)}
        kinds: dict[Any, dict[int, Any]] = {}
        for index, value in maps.items():
            kinds.setdefault(value.get("type"), {})[index] = value
        if len(maps) < len(values) or len(kinds) > 1:
            # A part of another type has other keys, and listing them all would bury the change.
            typed = any(kinds)
            for index, value in values.items():
                found[index][".".join(path + ("type",) * typed)] = (
                    maps[index].get("type") if typed and index in maps else value
                )
        if any(kinds) or len(maps) == len(values):
            for key in dict.fromkeys(key for value in maps.values() for key in value):
                kinds_with_key = (alike for alike in kinds.values() if any(key in value for value in alike.values()))
                compare({i: value.get(key) for alike in kinds_with_key for i, value in alike.items()}, (*path, key))

    if configs:
        compare(dict(enumerate(configs)), ())
    return found


def by_data(runs: Iterable[Summary]) -> list[list[Summary]]:
    """Runs on other data sets differ in everything, so they are compared among themselves."""
    groups: dict[frozenset[str], list[Summary]] = {}
    for run in runs:
        groups.setdefault(frozenset(run.config.get("data", ())), []).append(run)
    return list(groups.values())


def run_rows(runs: Sequence[Summary], with_groups: bool = True) -> list[Row]:
    heads = [
        {"run": str(run.directory), "name": run.config.get("name"), "status": run.status}
        | {"started": run.record.get("started"), "epoch": run.best.get("epoch")}
        for run in runs
    ]
    return joined(heads, [run.score_cells(with_groups) for run in runs], differences([run.config for run in runs]))


def joined(*parts: Sequence[Row]) -> list[Row]:
    """Lists of rows side by side. Every row gets every column."""
    blank = dict.fromkeys(key for part in parts for row in part for key in row)
    return [blank | {key: value for row in rows for key, value in row.items()} for rows in zip(*parts, strict=True)]


def column_named(name: str, columns: Sequence[str]) -> str:
    """A column by its full name or by its end. A bare score is the one on validation."""
    for exact in (name, f"validation.{name}"):
        if exact in columns:
            return exact
    endings = [column for column in columns if column.endswith(f".{name}")]
    if endings[1:]:
        raise Mistake(f"several columns end in '{name}': {', '.join(endings)}.")
    if not endings:
        hint = suggest(name, columns) or " A setting is a column only where the runs differ in it."
        raise Mistake(f"no column is named '{name}'.{hint}")
    return endings[0]


def sorted_rows(rows: Sequence[Row], column: str, reverse: bool = False) -> list[Row]:
    """Rows without a value come last either way."""

    def order(row: Row) -> tuple[Any, ...]:
        value = row[column]
        numbers = value if isinstance(value, list) else [value]
        return (0, numbers) if all(isinstance(item, int | float) for item in numbers) else (1, cell_text(value))

    filled = [row.get(column) is not None and row[column] == row[column] for row in rows]
    present = sorted((row for row, has in zip(rows, filled, strict=True) if has), key=order, reverse=reverse)
    return present + [row for row, has in zip(rows, filled, strict=True) if not has]


def cell_text(value: Any, digits: int | None = None) -> str:
    if isinstance(value, float) and digits:
        return f"{value:.{digits}g}"
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def write_rows(stream: IO[bytes], rows: Sequence[Row]) -> None:
    """As CSV in which text stays text."""
    import pyarrow as pa

    from streamrun.formats.writers import Dialect, write_stream

    columns = {key: pa.array([cell_text(row[key]) for row in rows], pa.string()) for key in rows[0]}
    write_stream(stream, "csv", [pa.record_batch(columns)], Dialect(), lambda message: None)


def _checkpoint_heading(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream:
        size = min(int.from_bytes(stream.read(8), "little"), path.stat().st_size)
        state = json.loads(json.loads(stream.read(size))["__metadata__"]["streamrun"])
    return {key: state.get(key) for key in ("epoch", "step", "objective", "scores")}


def _number(cell: str) -> int | float | None:
    return None if not cell else int(cell) if cell.isdecimal() else float(cell)


def _unescaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _unescaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unescaped, value))
    return value.replace("$$", "$") if isinstance(value, str) else value
