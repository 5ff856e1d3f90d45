"""An entry of `data`, typed: which files each split reads, and with which reader and options."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamrun.config.checking import check, keys_of, plain
from streamrun.config.signature import Parameters, constructor_arguments
from streamrun.config.tree import Items, Map, Text, merge, place_of
from streamrun.config.values import OneOrMore, Section, Share
from streamrun.data.files import anchored, expand
from streamrun.data.readers import Reader
from streamrun.errors import Mistake, Problem, Problems
from streamrun.plugins import Catalog

SPLITS = ("train", "validation", "test")


class Cells(Section):
    """The options that every format has."""

    format: str | None = None
    missing: OneOrMore[str] = []  # noqa: RUF012 (pydantic copies defaults)


class Selection(Section):
    """Which of its source's rows a split takes."""

    share: Share | None = None


@dataclass
class Reading:
    """How to read a split's own files."""

    files: dict[str | None, list[str]]  # anchored names by the column that they hold; None where they hold whole rows
    reader: Reader
    missing: list[str]
    options: dict[str, Any]  # format and options, as a saved config holds them


@dataclass
class Split:
    key: str
    place: str
    selection: Selection
    reading: Reading | None  # None where the rows come out of train's files


@dataclass
class DatasetConfig:
    name: str
    tree: Map
    splits: dict[str, Split] = field(default_factory=dict)

    def saved(self) -> dict[str, Any]:
        shared = self.splits["train"].reading
        assert shared
        own_keys = self.tree["train"].keys() if isinstance(self.tree["train"], Map) else ()
        result = {key: value for key, value in shared.options.items() if key not in own_keys}
        splits = {}
        for name, split in self.splits.items():
            entry = {key: value for key, value in plain(split.selection).items() if value is not None}
            if reading := split.reading:
                entry["files"] = reading.files.get(None) or reading.files
                entry |= {key: value for key, value in reading.options.items() if (key, value) not in result.items()}
            splits[name] = entry
        return result | splits


def declare_dataset(name: str, tree: Map, catalog: Catalog, problems: Problems) -> DatasetConfig:
    """Splits with a mistake are reported and left out."""
    config = DatasetConfig(name, tree)
    if tree.get("train") is None:
        problems.add("needs 'train': the files to train on.", tree.origin.place, f"data.{name}")
    for split in SPLITS:
        if tree.get(split) is not None:
            with problems.collect(place_of(tree, split), f"data.{name}.{split}"):
                config.splits[split] = declare_split(config, split, tree[split], catalog)
    if sum(split.selection.share or 0 for split in config.splits.values()) >= 1:
        problems.add("the shares leave no rows to train on.", tree.origin.place, f"data.{name}")
    return config


def declare_split(dataset: DatasetConfig, name: str, written: Any, catalog: Catalog, new: bool = False) -> Split:
    """`new` rows take the data set's format only where their extension names no other."""
    key = f"data.{dataset.name}.{name}"
    tree = _long_form(written)
    selection = check(Selection, tree.only(keys_of(Selection)), key)
    own = tree.without([*keys_of(Selection), "files"])
    if tree.get("files") is not None:
        if selection.share:
            raise Mistake("a share is taken out of train's files, so it has no 'files' of its own.")
        return Split(key, place_of(tree, "files"), selection, _reading(dataset, key, tree["files"], own, catalog, new))
    if name == "train" or selection == Selection():
        raise Mistake("needs 'files'.")
    for option in own:
        raise Mistake(Problem("has no effect on rows taken out of train.", place_of(own, option), f"{key}.{option}"))
    return Split(key, tree.origin.place, selection, None)


def reader_parameters(name: str, reader: type) -> Parameters:
    return Parameters(name, constructor_arguments(reader), reader.__doc__ or "")


def _long_form(written: Any) -> Map:
    if isinstance(written, Map):
        return written if written.short_form is None else merge(_long_form(written.short_form), written)
    is_share = isinstance(written, Text) and re.fullmatch(r"[\d.]+ ?%|0?\.\d+", written)
    return Map([("share" if is_share else "files", written)], written.origin)


def _reading(dataset: DatasetConfig, key: str, written: Any, own: Map, catalog: Catalog, new: bool) -> Reading:
    by_column = written if isinstance(written, Map) else {None: written}
    files = {column and str(column): _names(names) for column, names in by_column.items()}
    if not files:
        raise Mistake("needs 'files'.")
    shared = dataset.tree.without(SPLITS)
    tree = merge(shared, own)
    dataset_key = key.rpartition(".")[0]
    cells = check(Cells, tree.only(keys_of(Cells)), dataset_key)
    train = dataset.splits.get("train")
    usual = train.reading.options["format"] if train and train.reading else None
    first = next(iter(files.values()))[0]
    if (
        new
        and train
        and train.reading
        and Path(first).suffix == Path(next(iter(train.reading.files.values()))[0]).suffix
    ):
        new = False
    kind = (not new and cells.format) or _format_of(first, catalog, usual)
    try:
        reader = catalog.find(kind)
    except Mistake as mistake:
        raise Mistake(Problem(str(mistake), place_of(tree, "format"), f"{dataset_key}.format")) from None
    parameters = reader_parameters(kind, reader)
    if usual not in (None, kind):
        tree.stale |= shared.keys() - own.keys()
    also = [*keys_of(Cells), *SPLITS]
    for option in own.keys() - {*parameters.arguments, *keys_of(Cells)}:
        parameters.read(own.only([option]), key, [*also, "files", *keys_of(Selection)], later=parameters.arguments)
    options = parameters.read(tree.without(keys_of(Cells)), dataset_key, also)
    saved = {"format": kind, **parameters.saved(options), "missing": cells.missing}
    return Reading(files, reader(**options), cells.missing, saved)


def _names(written: Any) -> list[str]:
    names = written if isinstance(written, Items) else [written]
    if not names or not all(isinstance(name, Text) for name in names):
        raise Mistake("files are a path, a glob, a list of those, or a map from column names to those.")
    return [anchored(name) for name in names]


def _format_of(name: str, catalog: Catalog, usual: str | None) -> str:
    def by_extension(text: str, kinds: Any) -> str | None:
        ending = text.lower().removesuffix(".gz")
        return next((kind for kind in kinds if ending.endswith(catalog.find(kind).extensions)), None)

    kind = by_extension(name, catalog.built_in) or by_extension(expand(name)[0].name, catalog.names()) or usual
    if kind is None:
        raise Mistake(f"the extension of {name} names no format. Set 'format' to one of: {', '.join(catalog.names())}.")
    return kind
