"""Joins components by the names of their streams: order, cycles, missing streams, and the rows that each covers."""

import functools
import heapq
import operator
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from streamrun.config.tree import Map, Text, place_of
from streamrun.errors import Mistake, Problems, nearest, suggest
from streamrun.graph.declaration import ENCODER, EXPORTER, LOSS, METRIC, MODEL
from streamrun.graph.node import Node
from streamrun.graph.routing import RowSubset, union_mask
from streamrun.graph.spec import Spec

COLUMN = "data."  # how the stream of a column starts

Columns = Mapping[str, Mapping[str, Spec] | None]  # by data set; None where it could not be read


def column_of(stream: str) -> str | None:
    return stream.removeprefix(COLUMN) if stream.startswith(COLUMN) else None


def component_of(stream: str) -> str:
    return stream.partition(".")[0]


def wanted_columns(nodes: Mapping[str, Node], extra: Iterable[str] = ()) -> dict[str, bool]:
    """The names that can only mean a column, each with whether nothing but its numbers is wanted."""
    uses = [("", name, False) for name in extra]  # the component, the name that it uses, and whether as numbers
    for node in nodes.values():
        for port, names in node.written.items():
            uses += [(node.name, name, node.declaration.inputs[port].reads_numbers) for name in names]
        for name in (node.common.when, node.common.by):
            if name and name != "dataset":
                uses.append((node.name, name, False))
    wanted: dict[str, bool] = {}
    for user, name, as_numbers in uses:
        if name == user or component_of(name) not in nodes:
            column = name.removeprefix(COLUMN)
            wanted[column] = wanted.get(column, True) and as_numbers
    return wanted


class Wiring:
    """A stream is `component`, `component.port` or `data.column`. A component's first output goes by its bare name."""

    def __init__(self, nodes: dict[str, Node], pipeline: Map, disabled: set[str], columns: Columns) -> None:
        self.nodes = nodes
        self.pipeline = pipeline
        self.disabled = disabled
        self.columns = columns
        self.datasets = list(columns)
        self._all_data_was_read = None not in columns.values()
        self.everywhere = RowSubset(frozenset(range(len(columns))))
        self.covers: dict[str, RowSubset] = {}
        for index, found in enumerate(columns.values()):
            for name in found or ():
                so_far = self.covers.get(COLUMN + name, RowSubset())
                self.covers[COLUMN + name] = RowSubset(so_far.datasets | {index})

    def connect(self, problems: Problems) -> None:
        """Fills in every node's inputs and cover, and puts `nodes` in running order."""
        for node in self.nodes.values():
            self._connect(node, problems)
        self.nodes = {name: self.nodes[name] for name in self._order(problems)}
        for node in self.nodes.values():
            upstream = [self.nodes.get(name) for name in self.upstream(node)]
            node.valid &= all(other and other.valid for other in upstream) and self._all_data_was_read
            if node.valid:
                node.valid = False  # and it stays so if `_cover` finds a mistake
                with problems.collect():
                    self.covers[node.name] = node.cover = self._cover(node)
                    node.valid = True

    def resolve(self, name: str, user: str = "") -> str:
        """The stream that a name in the config means. In the component `user`, its own name means a column."""
        name = str(name)
        owner, _, port = name.partition(".")
        if name in self.pipeline and name != user and name not in self.disabled:
            return name
        if COLUMN + name in self.covers:
            return COLUMN + name
        if column_of(name) and name in self.covers:
            return name
        if owner in self.disabled:
            raise Mistake(f"'{owner}' is disabled, so there is no stream '{name}'.")
        if port and owner in self.pipeline:
            outputs = self.nodes[owner].declaration.outputs if owner in self.nodes else ()
            if outputs and port not in outputs:
                raise Mistake(f"'{owner}' has no output '{port}'.{suggest(port, outputs)}")
            return owner if outputs[:1] == (port,) else name
        known = [*self.pipeline.keys() - {user}, *self._column_names()]
        if not self._all_data_was_read and not nearest(name, self.pipeline.keys() - {user}):
            return COLUMN + name  # perhaps in the data that could not be read
        if name == user:
            raise Mistake(f"'{name}' cannot be its own input, and no column has that name.{suggest(name, known)}")
        raise Mistake(f"no stream is named '{name}'.{suggest(name, known)}")

    def cover_of(self, stream: str) -> RowSubset:
        return self.covers[stream if stream in self.covers else component_of(stream)]

    def upstream(self, node: Node) -> list[str]:
        """The components that must be built before this one."""
        streams = [*node.sources, *node.sized_by.values()]
        if node.mask:
            streams.append(node.mask)
        producers = [component_of(stream) for stream in streams if not column_of(stream)]
        referenced = [node.common.like, *(node.parameters.get(key) for key in node.declaration.references)]
        return producers + [name for name in referenced if name]

    def with_upstream(self, names: Iterable[str]) -> set[str]:
        """These components, and all that they need."""
        needed = set(names)
        for node in reversed(self.nodes.values()):
            if node.name in needed:
                needed.update(self.upstream(node))
        return needed

    def _connect(self, node: Node, problems: Problems) -> None:
        def stream(name: str, key: str) -> str:
            place = name.origin.place if isinstance(name, Text) else place_of(node.tree, key)
            with problems.collect(place, f"{node.key}.{key}"):
                found = self.resolve(name, node.name)
                source = self.nodes.get(found)
                role = source.declaration.role if source else MODEL
                if role == EXPORTER or (role in (LOSS, METRIC) and not node.declaration.exports):
                    raise Mistake(f"'{name}' is the {role} itself, not a stream of rows.")
                return found
            node.valid = False
            return COLUMN + name

        node.inputs = {port: [stream(name, "inputs") for name in names] for port, names in node.written.items()}
        node.sources = [name for names in node.inputs.values() for name in names]
        node.mask = stream(node.common.when, "when") if node.common.when else None
        sizes = {key: node.parameters.get(key) for key in node.declaration.sizes}
        node.sized_by = {key: stream(name, key) for key, name in sizes.items() if isinstance(name, str)}
        takes_columns = node.declaration.encodes and all(map(column_of, node.sources))
        node.role = ENCODER if takes_columns else node.declaration.role
        before = len(problems.found)
        self._check_names(node, problems)
        if len(problems.found) > before:
            node.valid = False

    def _check_names(self, node: Node, problems: Problems) -> None:
        """Each name must be of the kind that its key takes: a column, a component or a data set."""
        for name in node.sources:
            if node.role == ENCODER and not column_of(name):
                hint = f" Write data.{name} for the column that it hides." if COLUMN + name in self.covers else ""
                message = f"{node.declaration.name} reads columns, and '{name}' is a component.{hint}"
                problems.add(*node.problem(message, "inputs"))
        for key in node.declaration.references:
            other = node.parameters.get(key)
            if other and other not in self.pipeline.keys() - self.disabled:
                problems.add(*node.problem(f"no component is named '{other}'.{suggest(other, self.nodes)}", key))
        for name in node.common.only or ():
            if name not in (*self.datasets, "all"):
                problems.add(*node.problem(f"no data set is named '{name}'.{suggest(name, self.datasets)}", "only"))
        by = node.common.by
        if by not in (None, "dataset") and self._all_data_was_read and f"{COLUMN}{by}" not in self.covers:
            hint = suggest(str(by), ["dataset", *self._column_names()])
            problems.add(*node.problem(f"should be 'dataset' or a column, and none is named '{by}'.{hint}", "by"))

    def _order(self, problems: Problems) -> list[str]:
        needs = {name: [up for up in self.upstream(node) if up in self.nodes] for name, node in self.nodes.items()}
        while True:
            try:
                sorter = TopologicalSorter(needs)
                sorter.prepare()
                break
            except CycleError as error:
                cycle = error.args[1]
                problems.add(*self.nodes[cycle[0]].problem(f"the wiring has a cycle: {' -> '.join(cycle)}.", "inputs"))
                for name in cycle:
                    needs[name] = []
                    self.nodes[name].valid = False
        # Losses go as early as they can: a prediction learns from its loss what its classes or units are.
        by_role = {ENCODER: 0, LOSS: 1}
        priority = {name: (by_role.get(node.role, 2), index) for index, (name, node) in enumerate(self.nodes.items())}
        ready: list[tuple[tuple[int, int], str]] = []
        order = []
        while sorter.is_active():
            for name in sorter.get_ready():
                heapq.heappush(ready, (priority[name], name))
            _, name = heapq.heappop(ready)
            order.append(name)
            sorter.done(name)
        return order

    def _cover(self, node: Node) -> RowSubset:
        only = node.common.only
        if only == []:
            raise Mistake(node.problem("names no data set, so it would never run.", "only"))
        if only and not set(only) <= set(self.datasets):  # what is left over is 'all'
            only = None
        requested = RowSubset(frozenset(map(self.datasets.index, only))) if only else self.everywhere
        covers = [self.cover_of(stream) for stream in node.sources]
        if node.declaration.covers_any:
            cover = RowSubset(frozenset().union(*(cover.datasets for cover in covers)))
            if any(cover.masks for cover in covers) and node.role != EXPORTER:
                self.covers[union_mask(node.name)] = cover
                cover = cover._replace(masks=frozenset({union_mask(node.name)}))
        else:
            for stream, cover in zip(node.sources, covers, strict=True):
                lacking = requested.datasets - cover.datasets
                if column_of(stream) and lacking:
                    message = (
                        f"'{self._dataset_names(lacking)}' has no column '{column_of(stream)}'. "
                        f"Set only: [{self._dataset_names(cover.datasets)}]."
                    )
                    raise Mistake(node.problem(message, "inputs"))
            cover = functools.reduce(operator.and_, covers)
        if node.mask:
            cover &= self.cover_of(node.mask) & self.everywhere._replace(masks=frozenset({node.mask}))
        lacking = requested.datasets - cover.datasets
        if only and lacking:
            raise Mistake(node.problem(f"its inputs have no rows of '{self._dataset_names(lacking)}'.", "only"))
        if not cover.datasets:
            raise Mistake(node.problem("its inputs share no data set, so it would never run.", "inputs"))
        return cover & requested

    def _column_names(self) -> list[str]:
        return [column for column in map(column_of, self.covers) if column]

    def _dataset_names(self, datasets: Iterable[int]) -> str:
        return ", ".join(self.datasets[index] for index in sorted(datasets))
