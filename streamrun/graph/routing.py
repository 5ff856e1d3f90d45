"""Which rows of a batch a stream covers, and how a component gets the rows that it runs on."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from streamrun.graph.values import Padded, Partial, Value, map_rows

Spans = tuple[tuple[int, int], ...]  # the start and stop of runs of rows


class RowSubset(NamedTuple):
    """The rows of these data sets, by their position in the config, for which all these mask streams are true."""

    datasets: frozenset[int] = frozenset()
    masks: frozenset[str] = frozenset()

    def __and__(self, other: "RowSubset") -> "RowSubset":
        return RowSubset(self.datasets & other.datasets, self.masks | other.masks)


def union_mask(name: str) -> str:
    """The hidden mask stream that marks the rows of a component which covers what any input covers."""
    return f"{name}.#rows"


@lru_cache(maxsize=4096)
def spans(counts: tuple[int, ...], among: frozenset[int], wanted: frozenset[int]) -> Spans:
    """Where the rows of the `wanted` data sets lie among those of the data sets in `among`."""
    found: list[tuple[int, int]] = []
    start = 0
    for dataset in sorted(among):
        stop = start + counts[dataset]
        if dataset in wanted and stop > start:
            if found and found[-1][1] == start:
                found[-1] = (found[-1][0], stop)
            else:
                found.append((start, stop))
        start = stop
    return tuple(found)


def cut(value: Any, pieces: Spans) -> Any:
    if isinstance(value, Padded):
        return Padded(cut(value.values, pieces), cut(value.lengths, pieces))
    if len(pieces) == 1:
        start, stop = pieces[0]
        return value[start:stop]
    return torch.cat([value[:0], *(value[start:stop] for start, stop in pieces)])


def padded_to(value: Padded, time: int) -> Padded:
    extra_steps = time - value.values.shape[1]
    if not extra_steps:
        return value
    item_padding = (0, 0) * (value.values.ndim - 2)  # `pad` lists the last dimension first
    return Padded(pad(value.values, (*item_padding, 0, extra_steps)), value.lengths)


@lru_cache(maxsize=4096)
def rows_in(counts: tuple[int, ...], datasets: frozenset[int]) -> int:
    return sum(counts[index] for index in datasets)


class Routes:
    """Routing within one batch. Without masks it only takes views, and reads nothing back from the device."""

    def __init__(
        self, counts: tuple[int, ...], streams: dict[str, Any], covers: Mapping[str, RowSubset], device: torch.device
    ) -> None:
        self.counts = counts  # the batch's rows of each data set
        self.streams = streams
        self.covers = covers
        self.device = device
        self._chosen: dict[RowSubset, Tensor] = {}
        self._places: dict[tuple[RowSubset, RowSubset], Tensor] = {}
        self._narrowed: dict[tuple[str, RowSubset], Value] = {}  # a loss and a metric often want the same rows

    def size(self, cover: RowSubset) -> int:
        if cover.masks:
            return self.places(RowSubset(cover.datasets), cover).shape[0]
        return rows_in(self.counts, cover.datasets)

    def chosen(self, cover: RowSubset) -> Tensor:
        """True at the batch's rows that the cover holds."""
        if cover not in self._chosen:
            if cover.masks:
                chosen = self.chosen(RowSubset(cover.datasets))
                for name in cover.masks:
                    chosen = chosen & self._passing(name)
            else:
                chosen = torch.zeros(sum(self.counts), dtype=torch.bool, device=self.device)
                for start, stop in spans(self.counts, frozenset(range(len(self.counts))), cover.datasets):
                    chosen[start:stop] = True
            self._chosen[cover] = chosen
        return self._chosen[cover]

    def places(self, have: RowSubset, want: RowSubset) -> Tensor:
        """Where the rows of `want` lie among those of `have`."""
        if (have, want) not in self._places:
            if have.masks or want.masks:
                is_whole_batch = self.size(have) == sum(self.counts)
                wanted = self.chosen(want)
                if not is_whole_batch:
                    wanted = wanted[self.chosen(have)]
                places = wanted.nonzero()[:, 0]
            else:
                places = self.narrow(torch.arange(self.size(have), device=self.device), have, want)
            self._places[have, want] = places
        return self._places[have, want]

    def narrow(self, value: Any, have: RowSubset, want: RowSubset) -> Any:
        if have == want:
            return value
        if have.masks or want.masks:
            places = self.places(have, want)
            return map_rows(lambda rows: rows.index_select(0, places), value)
        return cut(value, spans(self.counts, have.datasets, want.datasets))

    def shared_rows(self, names: Iterable[str], cover: RowSubset) -> list[Value] | None:
        """The streams cut to the cover's rows, or None if it has none."""
        if not self.size(cover):
            return None
        return [self.streams[name] if self.covers[name] == cover else self._rows_of(name, cover) for name in names]

    def any_rows(self, name: str, names: list[str], cover: RowSubset) -> list[Partial | None] | None:
        """Each stream with the place of its rows among the cover's, or None if the cover has no rows."""
        mask = union_mask(name)
        if mask in cover.masks:
            covered = torch.stack([self.chosen(self.covers[source]) for source in names]).any(0)
            self.streams[mask] = covered[self.chosen(self.covers[mask])]
        total = self.size(cover)
        if not total:
            return None
        partials: list[Partial | None] = []
        for source in names:
            own = self.covers[source] & cover
            if self.size(own):
                partials.append(Partial(self._rows_of(source, own), self.places(cover, own), total))
            else:
                partials.append(None)
        return partials

    def _rows_of(self, name: str, cover: RowSubset) -> Value:
        if (name, cover) not in self._narrowed:
            self._narrowed[name, cover] = self.narrow(self.streams[name], self.covers[name], cover)
        return self._narrowed[name, cover]

    def _passing(self, name: str) -> Tensor:
        """A mask stream over the whole batch. It is false at the rows that it does not cover."""
        mask: Tensor | None = self.streams.get(name)
        if mask is not None and mask.shape[0] == sum(self.counts):
            return mask
        passes = torch.zeros(sum(self.counts), dtype=torch.bool, device=self.device)
        return passes if mask is None else passes.masked_scatter_(self.chosen(self.covers[name]), mask)
