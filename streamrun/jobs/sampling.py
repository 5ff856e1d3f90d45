"""Makes the batch plan, with the weights, classes and lengths of rows that its settings name."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from streamrun.components.encoders.spellings import loose
from streamrun.data.cells import tidy_cells
from streamrun.data.column import Column
from streamrun.errors import Mistake, Problems
from streamrun.graph.declaration import ENCODER
from streamrun.graph.wiring import column_of
from streamrun.jobs.build import Setup
from streamrun.loader.batch_sampler import BatchSampler
from streamrun.loader.encoded_split import EncodedSplit
from streamrun.loader.row_sampler import RowAttributes


def make_batch_sampler(setup: Setup, store: EncodedSplit) -> BatchSampler:
    """The plan for the rows of a store. Similar lengths are those of the sequences that it holds."""
    experiment, problems = setup.experiment, Problems()
    training = experiment.training
    attributes = {name: RowAttributes() for name in store.rows}

    def fill(key: str, trait: str, named: Any, read: Callable[[EncodedSplit, str, str], np.ndarray]) -> None:
        with problems.collect(experiment.place(f"training.{key}"), f"training.{key}"):
            for dataset, stream in _by_dataset(store, named).items():
                setattr(attributes[dataset], trait, read(store, dataset, stream))

    fill("sample_by", "weights", training.sample_by, _weights)
    fill("balance", "classes", training.balance, _classes)
    if curriculum := training.curriculum:
        fill("curriculum.by", "difficulty", curriculum.by, lambda *where: curriculum.sign * _difficulty(*where))
    problems.raise_any()
    for name, own in attributes.items():
        each = training.rows_per_class
        own.rows_per_class = each.get(name) if isinstance(each, dict) else None if own.classes is None else each
        if training.similar_lengths:
            lengths = [
                _part(store, name, s, stored.host_lengths) for s, stored in store.stored.items() if stored.is_sequence
            ]
            own.lengths = np.sum(present, 0) if (present := [part for part in lengths if len(part)]) else None
    for key, message in _mistakes(setup, attributes):
        problems.add(message, experiment.place(f"training.{key}"), f"training.{key}")
    problems.raise_any()
    try:
        return BatchSampler(store.rows, training, experiment.seed, attributes)
    except Mistake as mistake:
        raise Mistake(
            *(problem._replace(place=experiment.place(problem.key)) for problem in mistake.problems)
        ) from None


def _mistakes(setup: Setup, attributes: dict[str, RowAttributes]) -> Iterator[tuple[str, str]]:
    training = setup.experiment.training
    if training.similar_lengths and all(own.lengths is None for own in attributes.values()):
        yield "similar_lengths", "has no effect: training uses no sequence."
    for name, own in attributes.items():
        if own.rows_per_class and own.classes is None:
            yield "rows_per_class", f"needs 'balance' to name the classes of '{name}'."
        others = {"sample_by": own.weights, "curriculum": own.difficulty, "similar_lengths": own.lengths}
        for key in (key for key, values in others.items() if own.rows_per_class and values is not None):
            yield key, f"cannot choose the rows of '{name}', since rows_per_class does."
        if (curriculum := training.curriculum) and own.difficulty is not None:
            easiest = own.difficulty[slice(None) if own.weights is None else own.weights > 0].min()
            tightest = min(curriculum.sign * curriculum.bound.start, curriculum.sign * curriculum.bound.end)
            if easiest > tightest:
                found = (
                    f"'{curriculum.by}' is at {'least' if curriculum.at_most else 'most'} {curriculum.sign * easiest:g}"
                )
                yield (
                    "curriculum",
                    f"the bound {curriculum.sign * tightest:g} leaves no row of '{name}', where {found}.",
                )


def _by_dataset(store: EncodedSplit, named: str | dict[str, str] | None) -> dict[str, str]:
    """One name applies to every data set that has the stream."""
    graph, streams = store.graph, {}
    for index, dataset in enumerate(graph.datasets):
        if not (name := named.get(dataset) if isinstance(named, dict) else named) or dataset not in store.rows:
            continue
        stream = graph.wiring.resolve(name)
        if not column_of(stream) and (stream not in graph.producers or graph.producers[stream].role != ENCODER):
            raise Mistake(f"needs a column or an encoder's output, and '{name}' is computed during the step.")
        if graph.covers[stream].masks:
            raise Mistake(f"needs a value for every row, and '{name}' has only those that a mask picks.")
        if index in graph.covers[stream].datasets:
            streams[dataset] = stream
        elif isinstance(named, dict):
            raise Mistake(f"'{name}' has no rows of '{dataset}'.")
    return streams


def _part(store: EncodedSplit, dataset: str, stream: str, values: np.ndarray) -> np.ndarray:
    """A data set's stretch of a stored stream, which is empty if the stream does not cover it."""
    covered, index = store.graph.covers[stream].datasets, store.graph.datasets.index(dataset)
    start = sum(store.sizes[other] for other in covered if other < index)
    return values[start : start + store.sizes[index] * (index in covered)]


def _encoded(store: EncodedSplit, dataset: str, stream: str) -> np.ndarray:
    """An encoder's value for each row or, of a sequence, its length."""
    stored = (store if stream in store.stored else EncodedSplit(store.graph, store.rows, [stream])).stored[stream]
    return _part(store, dataset, stream, stored.host_lengths if stored.is_sequence else stored.values.cpu().numpy())


def _column(store: EncodedSplit, dataset: str, stream: str) -> Column:
    if not (name := column_of(stream)):
        hint = f" Write data.{stream} for the column that it hides." if f"data.{stream}" in store.graph.covers else ""
        raise Mistake(f"needs a column of numbers, and '{stream}' is a component.{hint}")
    if (column := Column(name, [store.rows[dataset]])).shape:
        raise Mistake(f"needs one value for each row, and '{name}' holds several.")
    return column


def _numbers(column: Column) -> np.ndarray:
    values = np.concatenate([chunk.numbers() for chunk in column.chunks()])
    if (missing := np.isnan(values)).any():
        raise column.mistake(int(missing.argmax()), "decides which rows are drawn, so it cannot be missing.")
    return values


def _weights(store: EncodedSplit, dataset: str, stream: str) -> np.ndarray:
    values = _numbers(column := _column(store, dataset, stream))
    if values.min() < 0:
        raise column.mistake(int(values.argmin()), f"should hold a weight of 0 or more, and holds {values.min():g}.")
    if not values.any():
        raise Mistake(f"every training row of '{dataset}' has the weight 0.")
    return values / values.max()


def _classes(store: EncodedSplit, dataset: str, stream: str) -> np.ndarray:
    """Rows without a label are a class of their own."""
    if column_of(stream):
        labels = pa.chunked_array([tidy_cells(chunk.text()) for chunk in _column(store, dataset, stream).chunks()])
        usual: dict[str, str] = {}
        for label in labels.unique().drop_null().to_pylist():
            if (other := usual.setdefault(loose(label), label)) != label:
                advice = "Name a 'labels' encoder in its place, whose 'lookalikes' says if they are one class."
                raise Mistake(f"column '{column_of(stream)}' holds both '{other}' and '{label}'. {advice}")
    elif (spec := store.graph.specs[stream]).shape or spec.element == "float":
        raise Mistake(f"needs one class for each row, and '{stream}' is {spec}.")
    else:
        labels = pa.chunked_array([_encoded(store, dataset, stream)])
    return np.concatenate([chunk.indices.to_numpy() for chunk in labels.dictionary_encode("encode").chunks])


def _difficulty(store: EncodedSplit, dataset: str, stream: str) -> np.ndarray:
    if not (name := column_of(stream)):
        if store.graph.specs[stream].is_sequence:
            return _encoded(store, dataset, stream)
    elif (column := Column(name, [store.rows[dataset]])).shape[:1] == (None,):
        return np.concatenate([np.asarray(chunk.lengths()) for chunk in column.chunks()])
    return _numbers(_column(store, dataset, stream))
