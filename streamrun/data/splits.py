"""Decides which of a source's rows belong to each split."""

import numpy as np
import pyarrow as pa

from streamrun.config.tree import place_of
from streamrun.data import cells
from streamrun.data.dataset_config import DatasetConfig, Split
from streamrun.data.selection import SplitSettings, row_range
from streamrun.data.source import Source
from streamrun.errors import Mistake, Problem, shown, suggest
from streamrun.seeds import generator

_GOLDEN_STEP = (5**0.5 - 1) / 2


def divide(config: DatasetConfig, owner: str, source: Source, seed: int) -> dict[str, np.ndarray]:
    """Ascending row numbers for the split that owns a source, and for those taken out of it. No row is in two."""
    masks = {owner: _picked(config.splits[owner], source)}
    if owner == "train":
        masks = _divide_train(config, source, masks["train"], seed)
    return {name: _numbers(mask, config.splits[name].selection.limit) for name, mask in masks.items()}


def _divide_train(config: DatasetConfig, source: Source, train: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """A mask for train, and for each split without files. Those that name their rows come first, then the shares."""
    taken = {name: split for name, split in config.splits.items() if not split.reading}
    picked = {name: _picked(split, source) for name, split in taken.items() if split.selection.picks}
    if "validation" in picked and "test" in picked:
        both = picked["validation"] & picked["test"]
        if both.any():
            place = source.place(int(both.argmax()))
            raise _mistake(taken["test"], f"shares {both.sum():,} rows with validation. The first is at {place}.")
    whole = int(train.sum())
    for mask in picked.values():
        train &= ~_with_overlapping(mask, source)
    masks = {"train": train} | picked
    if len(picked) < len(taken):
        masks |= _drawn(config, source, train, whole, seed)
    return masks


def _with_overlapping(mask: np.ndarray, source: Source) -> np.ndarray:
    """These rows, and those that share content with one."""
    reach = source.reading.hooks.overlap
    if not reach:
        return mask
    wider = np.empty_like(mask)
    for start, stop in source.spans.values():
        # A row is near a chosen one if the running count of those rises within `reach` of it.
        before = np.pad(np.append(0, mask[start:stop].cumsum()), reach, "edge")
        wider[start:stop] = before[2 * reach + 1 :] > before[: stop - start]
    return wider


def _numbers(mask: np.ndarray, limit: int | None = None) -> np.ndarray:
    # Large data has one of these for every row, in memory.
    numbers = np.arange(len(mask), dtype=np.int32 if len(mask) < 2**31 else np.int64)[mask]
    return numbers[:limit].copy() if limit else numbers


def _picked(split: Split, source: Source) -> np.ndarray:
    """A mask of the rows that a split's `rows` and `where` allow."""
    size = len(source.table)
    mask = np.full(size, split.selection.rows is None)
    for written in split.selection.rows or ():
        span = row_range(written, size)
        if not 0 <= span.start < span.stop <= size:
            raise _mistake(split, f"'{written}' is no range within the {size:,} rows, which count from 0.")
        mask[span.start : span.stop] = True
    for column, values in (split.selection.where or {}).items():
        mask &= _holding(split, source, column, [cells.tidy(value) for value in values])
    return mask


def _holding(split: Split, source: Source, column: str, values: list[str]) -> np.ndarray:
    """A mask of the rows that have one of the values in a column."""
    codes, texts = _coded(source, column, split.place, f"{split.key}.where")
    for value in values:
        if value not in texts:
            raise _mistake(split, f"no row has '{value}' in column '{column}'.{suggest(value, texts[:1000])}")
        for code, text in enumerate(texts):
            if text.casefold() == value.casefold() and text not in values:
                message = f"column '{column}' holds '{text}', and {split.key} takes '{value}'."
                place = source.place(int(np.argmax(codes == code)), column)
                raise Mistake(Problem(f"{message} List both, or correct it.", place))
    return np.isin(codes, [texts.index(value) for value in values])


def _drawn(config: DatasetConfig, source: Source, free: np.ndarray, whole: int, seed: int) -> dict[str, np.ndarray]:
    """Masks for the splits that are drawn from the `free` rows, and for what is left to train.

    Each split is a stretch of one random order of those rows, or of their groups. A share is one of `whole` rows.
    """
    settings, size = config.split_settings, int(free.sum())
    if source.reading.hooks.overlap and settings.group != "file":
        message = "its rows overlap, so a random draw would hold text that training has seen."
        drawn = next(split for split in config.splits.values() if not split.reading and not split.selection.picks)
        raise _mistake(drawn, f"{message} Take a range, such as 'last 10%', or set 'group: file'.")
    groups = _codes(config, "group", source, free)
    order = np.arange(size if groups is None else groups.max(initial=-1) + 1, dtype=np.int64)
    generator(seed, "split", config.name).shuffle(order)
    sizes = None if groups is None else np.bincount(groups)
    classes = _codes(config, "stratify", source, free)
    if classes is not None:
        order = _stratified(order, classes if groups is None else _commonest(classes, groups), sizes, settings)
    rows_before = None if sizes is None else np.concatenate([[0], np.cumsum(sizes[order])])

    masks = {"train": free.copy()}
    for name, stretch in _stretches(config, len(order), rows_before, whole).items():
        chosen = np.zeros(len(order), bool)
        chosen[order[stretch]] = True
        masks[name] = np.zeros_like(free)
        masks[name][free] = chosen if groups is None else chosen[groups]
        masks["train"] &= ~masks[name]
    return masks


def _stretches(config: DatasetConfig, length: int, rows_before: np.ndarray | None, whole: int) -> dict[str, slice]:
    """Where each drawn split lies in an order of `length` rows or, with `rows_before` each of them, of groups."""
    size = length if rows_before is None else int(rows_before[-1])

    def cut(rows: float, least: int, most: int) -> int:
        """The place in the order that has the nearest number of rows before it."""
        nearest = round(rows) if rows_before is None else int(np.abs(rows_before - rows).argmin())
        return max(least, min(most, nearest))

    # Test comes from one end and validation from the other, so that changing one share leaves the other's rows alone.
    shares = {name: split.selection.share for name, split in config.splits.items() if split.selection.share}
    stretches = {}
    test_end = 0
    if "test" in shares:
        test_end = cut(round(shares["test"] * whole), 1, length)
        stretches["test"] = slice(test_end)
    if "validation" in shares:
        stretches["validation"] = slice(cut(size - round(shares["validation"] * whole), test_end, length - 1), None)
    folds = config.split_settings.folds
    if folds:
        if length - test_end < folds:
            found = f"{length - test_end:,} {'rows' if rows_before is None else 'groups'}"
            raise Mistake(Problem(f"{found} cannot fill {folds} folds.", *_located(config, "folds")))
        test_rows = test_end if rows_before is None else rows_before[test_end]
        start = stop = test_end
        for done in range(1, (config.split_settings.fold or 0) + 2):  # each fold gets a row or group at least
            start = stop
            stop = cut(test_rows + (size - test_rows) * done / folds, start + 1, length - (folds - done))
        stretches["validation"] = slice(start, stop)
    return stretches


def _stratified(
    order: np.ndarray, classes: np.ndarray, sizes: np.ndarray | None, settings: SplitSettings
) -> np.ndarray:
    """The order with each class spread evenly along it, so that every stretch has the same mix."""
    by_class = np.argsort(classes[order], kind="stable")
    own = classes[order[by_class]]
    weights = np.ones(len(order), np.int8) if sizes is None else sizes[order[by_class]]
    totals = np.bincount(own, weights)
    # Classes of one size would all fall on the same places, so each is shifted. Golden steps spread the shifts evenly.
    members, shifts = np.bincount(own), np.empty(len(totals))
    firsts = by_class[np.minimum(members.cumsum() - members, len(own) - 1)]
    shifts[np.lexsort([firsts, -totals])] = (0.5 + _GOLDEN_STEP * np.arange(len(totals))) % 1
    if not settings.folds:
        shifts[members == 1] = 0.5  # training needs a class's only row
    position = np.empty(len(order))
    earlier_classes = (np.cumsum(totals) - totals)[own]
    position[by_class] = (np.cumsum(weights) - weights * shifts[own] - earlier_classes) / totals[own]
    return order[np.argsort(position, kind="stable")]


def _commonest(classes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each group's most frequent class."""
    width = int(classes.max(initial=0)) + 1
    pairs, counts = np.unique(groups.astype(np.int64) * width + classes, return_counts=True)
    ranked = pairs[np.argsort(-counts, kind="stable")]
    return ranked[np.unique(ranked // width, return_index=True)[1]] % width


def _codes(config: DatasetConfig, key: str, source: Source, free: np.ndarray) -> np.ndarray | None:
    """For `stratify` or `group`: the free rows' values, numbered without gaps."""
    column = getattr(config.split_settings, key)
    if column is None:
        return None
    codes, texts = _coded(source, column, *_located(config, key), fold=True)
    codes = codes[free]
    if key == "group" and "" in texts:  # rows without a value have nothing in common
        missing = codes == texts.index("")
        codes[missing] = len(texts) + np.arange(missing.sum())
    present = np.bincount(codes) > 0
    if key == "stratify" and present.sum() > max(20, len(codes) // 2):
        message = f"needs classes, and column '{column}' has {present.sum():,} different values in {len(codes):,} rows."
        raise Mistake(Problem(message, *_located(config, key)))
    return (np.cumsum(present, dtype=codes.dtype) - 1)[codes]


def _coded(source: Source, column: str, place: str, key: str, fold: bool = False) -> tuple[np.ndarray, list[str]]:
    """A number for each row, and the tidy text that each number stands for. A missing cell is the empty text."""
    names = source.table.column_names
    if column not in names:
        file, _ = source.locate(0)
        raise Mistake(Problem(f"{shown(file)} has no column '{column}'.{suggest(column, names)}", place, key))
    known: dict[str, int] = {}
    codes, start = np.empty(len(source.table), np.int32), 0
    for chunk in source.table.chunks(column):
        try:
            coded = cells.as_text(chunk, source.reading.missing).fill_null("").dictionary_encode()
        except cells.BadCell:
            message = f"needs one plain value for each row, and '{column}' holds {chunk.type}."
            raise Mistake(Problem(message, place, key)) from None
        texts = (cells.tidy(text.lower() if fold else text) for text in coded.dictionary.to_pylist())
        own = np.array([known.setdefault(text, len(known)) for text in texts], np.int32)
        codes[start : start + len(chunk)] = own[coded.indices.cast(pa.int32()).to_numpy()]
        start += len(chunk)
    return codes, list(known)


def _located(config: DatasetConfig, key: str) -> tuple[str, str]:
    return place_of(config.tree, key), f"data.{config.name}.{key}"


def _mistake(split: Split, message: str) -> Mistake:
    return Mistake(Problem(message, split.place, split.key))
