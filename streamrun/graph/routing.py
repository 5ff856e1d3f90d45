"""Which rows of a batch a stream covers, and how a component gets the rows that it runs on."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from streamrun.graph.values import Partial, Value, map_rows, rows_at


class Cover(NamedTuple):
    """The rows of these data sets, by their position in the config, for which all these mask streams are true."""

    datasets: frozenset[int] = frozenset()
    masks: frozenset[str] = frozenset()

    def __and__(self, other: "Cover") -> "Cover":
        return Cover(self.datasets & other.datasets, self.masks | other.masks)


def union_mask(name: str) -> str:
    """The hidden mask stream that marks the rows of a component which covers what any input covers."""
    return f"{name}.#rows"


@lru_cache(maxsize=4096)
def spans(counts: tuple[int, ...], among: frozenset[int], wanted: frozenset[int]) -> tuple[tuple[int, int], ...]:
    """Where the rows of the `wanted` data sets lie among those of the data sets in `among`."""
    found: list[tuple[int, int]] = []
    start = 0
    for dataset in sorted(among):
        stop = start + counts[dataset]
        if dataset in wanted and stop > start:
            found.append((found.pop()[0] if found and found[-1][1] == start else start, stop))
        start = stop
    return tuple(found)


def cut(values: Tensor, pieces: tuple[tuple[int, int], ...]) -> Tensor:
    if len(pieces) == 1:
        return values[pieces[0][0] : pieces[0][1]]
    return torch.cat([values[:0], *(values[start:stop] for start, stop in pieces)])


class Routes:
    """Routing within one batch. Without masks it only takes views, and reads nothing back from the device."""

    def __init__(
        self, counts: tuple[int, ...], streams: dict[str, Any], covers: Mapping[str, Cover], device: torch.device
    ) -> None:
        self.counts, self.streams, self.covers, self.device = counts, streams, covers, device
        self._chosen: dict[Cover, Tensor] = {}

    def size(self, cover: Cover) -> int:
        return int(self.chosen(cover).sum()) if cover.masks else sum(self.counts[index] for index in cover.datasets)

    def chosen(self, cover: Cover) -> Tensor:
        """True at the batch's rows that the cover holds."""
        if cover not in self._chosen:
            chosen = torch.zeros(sum(self.counts), dtype=torch.bool, device=self.device)
            for start, stop in spans(self.counts, frozenset(range(len(self.counts))), cover.datasets):
                chosen[start:stop] = True
            for name in cover.masks:
                passes = torch.zeros_like(chosen)
                if name in self.streams:
                    passes[self.chosen(self.covers[name])] = self.streams[name]
                chosen &= passes
            self._chosen[cover] = chosen
        return self._chosen[cover]

    def narrow(self, value: Value, have: Cover, want: Cover) -> Value:
        if have == want:
            return value
        if have.masks or want.masks:
            return rows_at(value, self.chosen(want)[self.chosen(have)])
        pieces = spans(self.counts, have.datasets, want.datasets)
        return map_rows(lambda rows: cut(rows, pieces), value)

    def shared_rows(self, names: Iterable[str], cover: Cover) -> list[Value] | None:
        """The streams cut to the cover's rows, or None if it has none."""
        if not self.size(cover):
            return None
        return [self.narrow(self.streams[name], self.covers[name], cover) for name in names]

    def any_rows(self, name: str, names: list[str], cover: Cover) -> list[Partial | None] | None:
        """Each stream with the place of its rows among the cover's, or None if the cover has no rows."""
        if (mask := union_mask(name)) in cover.masks:
            covered = torch.stack([self.chosen(self.covers[source]) for source in names]).any(0)
            self.streams[mask] = covered[self.chosen(self.covers[mask])]
        if not (total := self.size(cover)):
            return None
        parts: list[Any] = []
        for source in names:
            own = self.covers[source] & cover
            values = self.shared_rows([source], own)
            rows: Any = self.narrow(torch.arange(total, device=self.device), cover, own)
            parts.append(values and Partial(values[0], rows, total))
        return parts
