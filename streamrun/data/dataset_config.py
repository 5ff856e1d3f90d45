"""An entry of `data`, typed: which files each split reads, and with which reader and options."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from streamrun.config.checking import check, keys_of, plain
from streamrun.config.layers import COMMAND_LINE
from streamrun.config.signature import Parameters, constructor_arguments
from streamrun.config.tree import Items, Map, Text, merge, place_of
from streamrun.config.values import OneOrMore, Section
from streamrun.data.selection import Selection, SplitSettings
from streamrun.errors import Mistake, Problem, Problems, suggest
from streamrun.files.archives import is_archive, unpacked
from streamrun.files.fingerprints import files_in
from streamrun.files.paths import anchored, base_name, matches
from streamrun.formats.readers.protocols import FOLDER, Reader, ReaderHooks
from streamrun.plugins import Catalog

SPLITS = ("train", "validation", "test")

_ADDRESS = ("url", "sha256", "path")
_ALSO_IN_A_SPLIT = ("stratify", "group")  # they hold for the whole data set, wherever they are written


class Cells(Section):
    """The options that every format has."""

    format: str | None = None
    missing: OneOrMore[str] = []  # noqa: RUF012 (pydantic copies defaults)
    decimal: Literal[".", ","] | None = None


@dataclass
class Reading:
    """How to read a split's own files."""

    files: dict[str | None, list[str]]  # anchored names by the column that they hold; None where they hold whole rows
    reader: Reader
    missing: list[str]
    decimal: str | None
    options: dict[str, Any]  # format and options, as a saved config holds them
    parameters: dict[str, Any]  # the reader's, typed

    @property
    def hooks(self) -> ReaderHooks:
        return ReaderHooks(self.reader)

    @property
    def wants_trained_separator(self) -> bool:
        return self.hooks.finds_separator

    def use_trained_separator(self, separator: str | None) -> None:
        """Tells the reader of new rows which separator the training file had."""
        self.hooks.set_trained_separator(separator)
        self.options["trained_separator"] = separator  # so that it is part of the cache's key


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
    split_settings: SplitSettings = field(default_factory=SplitSettings)

    @property
    def columns(self) -> list[str]:
        """The columns that decide which split a row belongs to."""
        columns = [name for name in (self.split_settings.stratify, self.split_settings.group) if name]
        for split in self.splits.values():
            columns += split.selection.where or {}
        return columns

    def saved(self) -> dict[str, Any]:
        """The entry as a saved config holds it. A split lists only the options in which it differs."""
        shared = self.splits["train"].reading
        assert shared
        own_keys = self.tree["train"].keys() if isinstance(self.tree["train"], Map) else ()
        result = {key: value for key, value in shared.options.items() if key not in own_keys}
        splits = {}
        for name, split in self.splits.items():
            entry = _given(split.selection)
            reading = split.reading
            if reading:
                entry["files"] = reading.files.get(None) or reading.files
                entry |= {key: value for key, value in reading.options.items() if (key, value) not in result.items()}
            if entry:
                splits[name] = entry
        return result | _given(self.split_settings) | splits


def declare_dataset(name: str, tree: Map, catalog: Catalog, problems: Problems) -> DatasetConfig:
    """Splits with a mistake are reported and left out."""
    config = DatasetConfig(name, tree)
    if tree.get("train") is None:
        problems.add("needs 'train': the files to train on.", tree.origin.place, f"data.{name}")
    for split in SPLITS:
        if tree.get(split) is not None:
            with problems.collect(place_of(tree, split), f"data.{name}.{split}"):
                config.splits[split] = declare_split(config, split, tree[split], catalog)
    with problems.collect(tree.origin.place, f"data.{name}"):
        _declare_split_settings(config)
    if sum(split.selection.share or 0 for split in config.splits.values()) >= 1:
        problems.add("the shares leave no rows to train on.", tree.origin.place, f"data.{name}")
    return config


def _declare_split_settings(config: DatasetConfig) -> None:
    tree, key = config.tree.only(keys_of(SplitSettings)), f"data.{config.name}"
    for split in SPLITS:
        written = config.tree.get(split)
        if not isinstance(written, Map):
            continue
        for option, column in written.only(_ALSO_IN_A_SPLIT).items():
            if tree.setdefault(option, column) != column:
                message = f"holds for the whole data set, and is '{tree[option]}' already."
                raise Mistake(Problem(message, place_of(written, option), f"{key}.{split}.{option}"))
    config.split_settings = settings = check(SplitSettings, tree, key)
    if settings.folds:
        # A share in a file is what `folds` on the command line is meant to replace.
        old = config.splits.get("validation")
        if old and (not old.selection.share or old.place == COMMAND_LINE):
            raise Mistake(Problem("'folds' makes the validation split. Set this to null.", old.place, old.key))
        config.splits["validation"] = Split(f"{key}.folds", place_of(tree, "folds"), Selection(), None)
        config.splits = {name: config.splits[name] for name in SPLITS if name in config.splits}
    elif _given(settings) and not any(split.selection.share for split in config.splits.values()):
        option = next(iter(_given(settings)))
        raise Mistake(Problem("has no effect without a share or folds.", place_of(tree, option), f"{key}.{option}"))


def _given(section: Section) -> dict[str, Any]:
    return {key: value for key, value in plain(section).items() if value is not None}


def declare_split(dataset: DatasetConfig, name: str, written: Any, catalog: Catalog, new: bool = False) -> Split:
    """`new` rows take the data set's format only where their extension names no other."""
    key = f"data.{dataset.name}.{name}"
    tree = _long_form(written)
    selection = check(Selection, tree.only(keys_of(Selection)), key)
    split_keys = [*keys_of(Selection), *_ALSO_IN_A_SPLIT, "files"]
    own = tree.without(split_keys)  # the reader's options
    if tree.get("files") is not None:
        if selection.share:
            raise Mistake("a share is taken out of train's files, so it has no 'files' of its own.")
        return Split(key, place_of(tree, "files"), selection, _reading(dataset, key, tree["files"], own, catalog, new))
    if name == "train":
        raise Mistake("needs 'files'.")
    if own:
        option = next(iter(own))
        message = f"has no effect on rows taken out of train.{suggest(option, split_keys)}"
        raise Mistake(Problem(message, place_of(own, option), f"{key}.{option}"))
    if not (selection.share or selection.picks):
        raise Mistake("needs 'files', or one of 'share', 'where' and 'rows'.")
    return Split(key, tree.origin.place, selection, None)


def reader_parameters(name: str, reader: type) -> Parameters:
    return Parameters(name, constructor_arguments(reader), reader.__doc__ or "")


def _long_form(written: Any) -> Map:
    """A split as a map, however it was written."""
    if isinstance(written, Map) and "url" in written:
        return written.having([*written.without(_ADDRESS).items(), ("files", written.only(_ADDRESS))])
    if isinstance(written, Map):
        return written if written.short_form is None else merge(_long_form(written.short_form), written)
    text = written if isinstance(written, Text) else ""
    if re.fullmatch(r"[\d.]+ ?%|0?\.\d+", text):
        key = "share"
    elif re.fullmatch(r"(first|last) [\d.]+ ?%?", text):
        key = "rows"
    else:
        key = "files"
    return Map([(key, written)], written.origin)


def _reading(dataset: DatasetConfig, key: str, written: Any, own: Map, catalog: Catalog, new: bool) -> Reading:
    """`written` is the split's `files`, and `own` holds the options that it sets for itself."""
    files = _files_by_column(written)
    shared = dataset.tree.without([*SPLITS, *keys_of(SplitSettings)])
    tree = merge(shared, own)
    dataset_key = key.rpartition(".")[0]
    cells = check(Cells, tree.only(keys_of(Cells)), dataset_key)
    train = dataset.splits["train"].reading if "train" in dataset.splits else None
    usual = train.options["format"] if train else None
    if new and train:
        new = _extension(files) != _extension(train.files)
    kind = cells.format if cells.format and not new else _format_of(_first_name(files), catalog, usual)
    try:
        reader = catalog.find(kind)
    except Mistake as mistake:
        raise Mistake(Problem(str(mistake), place_of(tree, "format"), f"{dataset_key}.format")) from None
    parameters = reader_parameters(kind, reader)
    if usual not in (None, kind):
        tree.stale |= shared.keys() - own.keys()
    also = [*keys_of(Cells), *keys_of(SplitSettings), *SPLITS]
    # An option that the reader does not know is reported under the split that has it.
    for option in own.keys() - {*parameters.arguments, *keys_of(Cells)}:
        parameters.read(own.only([option]), key, [*also, "files", *keys_of(Selection)], later=parameters.arguments)
    options = parameters.read(tree.without(keys_of(Cells)), dataset_key, also)
    saved = {"format": kind, **parameters.saved(options), "missing": cells.missing, "decimal": cells.decimal}
    reading = Reading(files, reader(**options), cells.missing, cells.decimal, saved, options)
    if None not in files:
        reading.hooks.set_aligned()
    return reading


def _files_by_column(written: Any) -> dict[str | None, list[str]]:
    if not isinstance(written, Map) or _is_address(written):
        return {None: _names(written)}
    if not written:
        raise Mistake("needs 'files'.")
    return {str(column): _names(names) for column, names in written.items()}


def _first_name(files: dict[str | None, list[str]]) -> str:
    return next(iter(files.values()))[0]


def _extension(files: dict[str | None, list[str]]) -> str:
    return Path(base_name(_first_name(files))).suffix


def _names(written: Any) -> list[str]:
    items = written if isinstance(written, Items) else [written]
    names = [_with_sha256(item) if _is_address(item) else item for item in items]
    if not names or not all(isinstance(name, Text) for name in names):
        raise Mistake("files are a path, a glob, a list of those, or a map from column names to those.")
    return [anchored(name) for name in names]


def _is_address(written: Any) -> bool:
    return isinstance(written, Map) and "url" in written and written.keys() <= set(_ADDRESS)


def _with_sha256(address: Map) -> Text:
    """An address that was written as a map, in the form URL#sha256=DIGITS/PATH."""
    name = str(address["url"])
    if address.get("sha256"):
        name += f"#sha256={address['sha256']}"
    if address.get("path"):
        name += f"/{address['path']}"
    return Text(name, address.origin)


def _format_of(name: str, catalog: Catalog, usual: str | None) -> str:
    """The format that a name's extension stands for, or that of the files it leads to, or else the `usual` one."""
    kind = _format_by_extension(base_name(name), catalog, catalog.built_in)
    if not kind and name != "-":
        kind = _format_of_path(matches(name)[0], catalog)
    kind = kind or usual
    if kind is None:
        what = "standard input has no extension" if name == "-" else f"the extension of {name} names no format"
        raise Mistake(f"{what}. Set 'format' to one of: {', '.join(catalog.names())}.")
    return kind


def _format_of_path(path: Path, catalog: Catalog) -> str | None:
    if is_archive(path):
        folder = unpacked(path)
        inside = files_in(folder)
        path = inside[0] if len(inside) == 1 else folder
    if not path.is_dir():
        return _format_by_extension(path.name, catalog, catalog.names())
    # The commonest extension decides, since a folder of tables, say, is no folder of images.
    kinds = [_format_by_extension(file.name, catalog, catalog.built_in) for file in files_in(path)[:100]]
    return max(kinds, key=kinds.count, default=None) or _format_by_extension(FOLDER, catalog, catalog.names())


def _format_by_extension(name: str, catalog: Catalog, kinds: Iterable[str]) -> str | None:
    name = name.lower().removesuffix(".gz")
    return next((kind for kind in kinds if name.endswith(catalog.find(kind).extensions)), None)
