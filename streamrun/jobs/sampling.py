"""Makes the batch sampler, with the weights, classes and lengths of rows that its settings name."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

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


def make_batch_sampler(setup: Setup, data: EncodedSplit) -> BatchSampler:
    """The sampler for an encoded split. `similar_lengths` goes by the sequences that the split holds."""
    experiment, problems = setup.experiment, Problems()
    training = experiment.training
    attributes = _row_attributes(setup, data)
    for key, message in _mistakes(setup, attributes):
        problems.add(message, experiment.place(f"training.{key}"), f"training.{key}")
    problems.raise_any()
    try:
        return BatchSampler(data.rows, training, experiment.seed, attributes)
    except Mistake as mistake:
        placed = [problem._replace(place=experiment.place(problem.key)) for problem in mistake.problems]
        raise Mistake(*placed) from None


def _row_attributes(setup: Setup, data: EncodedSplit) -> dict[str, RowAttributes]:
    """For each data set, the values of the streams that `training` names."""
    experiment, problems = setup.experiment, Problems()
    training = experiment.training
    attributes = {dataset: RowAttributes() for dataset in data.rows}

    def mistakes_in(key: str) -> AbstractContextManager[None]:
        return problems.collect(experiment.place(key), key)

    with mistakes_in("training.sample_by"):
        for dataset, stream in _streams_by_dataset(data, training.sample_by).items():
            attributes[dataset].weights = _weights(data, dataset, stream)
    with mistakes_in("training.balance"):
        for dataset, stream in _streams_by_dataset(data, training.balance).items():
            attributes[dataset].classes = _classes(data, dataset, stream)
    if training.curriculum:
        with mistakes_in("training.curriculum.by"):
            for dataset, stream in _streams_by_dataset(data, training.curriculum.by).items():
                attributes[dataset].difficulty = training.curriculum.sign * _difficulty(data, dataset, stream)
    problems.raise_any()

    for dataset, own in attributes.items():
        if isinstance(training.rows_per_class, dict):
            own.rows_per_class = training.rows_per_class.get(dataset)
        elif own.classes is not None:
            own.rows_per_class = training.rows_per_class
        if training.similar_lengths:
            own.lengths = _total_lengths(data, dataset)
    return attributes


def _mistakes(setup: Setup, attributes: dict[str, RowAttributes]) -> Iterator[tuple[str, str]]:
    """Keys of `training` that cannot work on these rows, each with a message."""
    training = setup.experiment.training
    curriculum = training.curriculum
    if training.similar_lengths and all(own.lengths is None for own in attributes.values()):
        yield "similar_lengths", "has no effect: training uses no sequence."
    for name, own in attributes.items():
        if own.rows_per_class:
            if own.classes is None:
                yield "rows_per_class", f"needs 'balance' to name the classes of '{name}'."
            others = {"sample_by": own.weights, "curriculum": own.difficulty, "similar_lengths": own.lengths}
            for key, values in others.items():
                if values is not None:
                    yield key, f"cannot choose the rows of '{name}', since rows_per_class does."
        if curriculum and own.difficulty is not None:
            drawable = own.difficulty if own.weights is None else own.difficulty[own.weights > 0]
            sign, easiest = curriculum.sign, drawable.min()
            tightest = min(sign * curriculum.bound.start, sign * curriculum.bound.end)
            if easiest > tightest:
                limit = "at least" if curriculum.at_most else "at most"
                found = f"'{curriculum.by}' is {limit} {sign * easiest:g}"
                yield "curriculum", f"the bound {sign * tightest:g} leaves no row of '{name}', where {found}."


def _streams_by_dataset(data: EncodedSplit, named: str | dict[str, str] | None) -> dict[str, str]:
    """One name applies to every data set that has the stream."""
    graph, streams = data.graph, {}
    for index, dataset in enumerate(graph.datasets):
        name = named.get(dataset) if isinstance(named, dict) else named
        if not name or dataset not in data.rows:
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


def _dataset_part(data: EncodedSplit, dataset: str, stream: str, values: np.ndarray) -> np.ndarray:
    """A data set's stretch of a stored stream, which is empty if the stream does not cover it."""
    covered, index = data.graph.covers[stream].datasets, data.graph.datasets.index(dataset)
    if index not in covered:
        return values[:0]
    start = sum(data.sizes[other] for other in covered if other < index)
    return values[start : start + data.sizes[index]]


def _total_lengths(data: EncodedSplit, dataset: str) -> np.ndarray | None:
    """The summed length of each row's sequences, or None if the data set has none."""
    lengths = []
    for stream, stored in data.stored.items():
        if stored.is_sequence:
            part = _dataset_part(data, dataset, stream, stored.host_lengths)
            if len(part):
                lengths.append(part)
    return np.sum(lengths, 0) if lengths else None


def _encoded(data: EncodedSplit, dataset: str, stream: str) -> np.ndarray:
    """An encoder's value for each row or, of a sequence, its length."""
    if stream not in data.stored:
        data = EncodedSplit(data.graph, data.rows, [stream])
    stored = data.stored[stream]
    values = stored.host_lengths if stored.is_sequence else stored.values.cpu().numpy()
    return _dataset_part(data, dataset, stream, values)


def _column(data: EncodedSplit, dataset: str, stream: str) -> Column:
    name = column_of(stream)
    if not name:
        hint = f" Write data.{stream} for the column that it hides." if f"data.{stream}" in data.graph.covers else ""
        raise Mistake(f"needs a column of numbers, and '{stream}' is a component.{hint}")
    column = Column(name, [data.rows[dataset]])
    if column.shape:
        raise Mistake(f"needs one value for each row, and '{name}' holds several.")
    return column


def _numbers(column: Column) -> np.ndarray:
    values = np.concatenate([chunk.numbers() for chunk in column.chunks()])
    missing = np.isnan(values)
    if missing.any():
        raise column.mistake(int(missing.argmax()), "decides which rows are drawn, so it cannot be missing.")
    return values


def _weights(data: EncodedSplit, dataset: str, stream: str) -> np.ndarray:
    column = _column(data, dataset, stream)
    values = _numbers(column)
    if values.min() < 0:
        raise column.mistake(int(values.argmin()), f"should hold a weight of 0 or more, and holds {values.min():g}.")
    if not values.any():
        raise Mistake(f"every training row of '{dataset}' has the weight 0.")
    return values / values.max()


def _classes(data: EncodedSplit, dataset: str, stream: str) -> np.ndarray:
    """Rows without a label are a class of their own."""
    if column_of(stream):
        labels = pa.chunked_array([tidy_cells(chunk.text()) for chunk in _column(data, dataset, stream).chunks()])
        _refuse_lookalikes(labels, stream)
    else:
        spec = data.graph.specs[stream]
        if spec.shape or spec.element == "float":
            raise Mistake(f"needs one class for each row, and '{stream}' is {spec}.")
        labels = pa.chunked_array([_encoded(data, dataset, stream)])
    return np.concatenate([chunk.indices.to_numpy() for chunk in labels.dictionary_encode("encode").chunks])


def _refuse_lookalikes(labels: pa.ChunkedArray, stream: str) -> None:
    first_spelling: dict[str, str] = {}
    for label in labels.unique().drop_null().to_pylist():
        other = first_spelling.setdefault(loose(label), label)
        if other != label:
            advice = "Name a 'labels' encoder in its place, whose 'lookalikes' says if they are one class."
            raise Mistake(f"column '{column_of(stream)}' holds both '{other}' and '{label}'. {advice}")


def _difficulty(data: EncodedSplit, dataset: str, stream: str) -> np.ndarray:
    """The length of a sequence, or else a column's number."""
    name = column_of(stream)
    if name:
        column = Column(name, [data.rows[dataset]])
        if column.shape and column.shape[0] is None:
            return np.concatenate([np.asarray(chunk.lengths()) for chunk in column.chunks()])
    elif data.graph.specs[stream].is_sequence:
        return _encoded(data, dataset, stream)
    return _numbers(_column(data, dataset, stream))
