"""`load`: a component's weights from another run, with the fitted state that gives those weights their meaning."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from streamrun.config.tree import from_python
from streamrun.data.dataset import Dataset
from streamrun.errors import Mistake, Problems, suggest
from streamrun.graph.declaration import ENCODER, LOSS
from streamrun.graph.graph import Graph
from streamrun.graph.model import load_or_explain
from streamrun.graph.node import Node, Outline
from streamrun.graph.protocols import Hooks
from streamrun.graph.spec import Spec
from streamrun.graph.wiring import Wiring, column_of, component_of
from streamrun.jobs.trained_rows import Entry, seen_rows
from streamrun.rundir import checkpoints
from streamrun.rundir.directory import RunDirectory


class _SourceRun:
    """The run that weights are loaded from. None of its code is imported."""

    def __init__(self, path: Path, checkpoint: str) -> None:
        self.directory = RunDirectory.open(path)
        self.weights, _ = checkpoints.read(self.directory.existing_checkpoint(checkpoint))
        fitted = json.loads(checkpoints.read_checked(self.directory.encoders))
        self.encoders, self.outline = fitted["encoders"], fitted["wiring"]
        self.trained_rows: list[Entry] = fitted["trained_rows"]
        config = self.directory.read_record()["config"]
        self.pipeline = config["pipeline"]
        self.seeds = {name: dataset.get("seed", config["seed"]) for name, dataset in config["data"].items()}

    @cached_property
    def with_weights(self) -> set[str]:
        owners = {key.partition(".")[0] for key in self.weights}
        return {name for name in self.outline if self.original(name) in owners}

    def original(self, name: str) -> str:
        return str(self.outline[name]["like"] or name)

    def weights_of(self, name: str) -> dict[str, Any]:
        prefix = f"{self.original(name)}."
        return {key.removeprefix(prefix): value for key, value in self.weights.items() if key.startswith(prefix)}

    def is_fitted(self, name: str) -> bool:
        return self.encoders[name]["fitted"] is not None or bool(self.encoders[name]["spec"]["vocabulary"])

    def loadable(self) -> list[str]:
        """The components that have weights or fitted state."""
        fitted = {name for name in self.encoders if self.is_fitted(name)}
        return [name for name in self.outline if name in self.with_weights or name in fitted]


class WarmStart:
    """Made before the graph is built, to give it `encoders`. `apply` then gives it the weights."""

    def __init__(self, wiring: Wiring, fitted: Mapping[str, Any] | None, problems: Problems) -> None:
        """With `fitted`, the run exists and holds all that it loaded. The other run may be gone."""
        self.nodes = {name: node for name, node in wiring.nodes.items() if node.valid}
        self.outline = {name: node.outline() for name, node in self.nodes.items()}
        self.encoders: dict[str, Mapping[str, Any]] = {}
        self._weights: dict[str, dict[str, Any]] = {}
        self._seen_rows_from: dict[str, _SourceRun] = {}  # by component, unless it sets `allow_seen_rows`
        self._loaded_by: dict[str, Node] = {}  # the component whose `load` brought each encoder
        self.settings: dict[str, Any] = dict(fitted.get("loaded", {})) if fitted else {}
        for name in self.settings.keys() & self.nodes.keys():
            with problems.collect():
                _inherit_parameters(self.nodes[name], self.settings[name], "another run")
        if not fitted:
            self._read_source_runs(problems)

    def _read_source_runs(self, problems: Problems) -> None:
        open_run = cache(_SourceRun)
        for node in self.nodes.values():
            load = node.common.load
            if not load or node.common.like:
                continue
            _, place, key = node.problem("", "load")
            with problems.collect(place, key):
                source_run = open_run(load.run, load.checkpoint)
                self._add(node, source_run, load.component or node.name)
                if not load.allow_seen_rows:
                    self._seen_rows_from[node.name] = source_run

    @property
    def trained_rows(self) -> list[Entry]:
        source_runs = dict.fromkeys(self._seen_rows_from.values())
        return [entry for source_run in source_runs for entry in source_run.trained_rows]

    def refuse_seen_rows(self, graph: Graph, datasets: Iterable[Dataset]) -> None:
        """Refuses held-out rows that the loaded weights were trained on."""
        loading = {run: graph.nodes[name] for name, run in self._seen_rows_from.items() if name in graph.nodes}
        for (source_run, node), dataset in itertools.product(loading.items(), datasets):
            if seen := seen_rows(dataset, source_run.trained_rows):
                counts = " and ".join(f"{count:,} {split}" for split, count in seen.items())
                seeds = " ".join(f"data.{name}.seed={seed}" for name, seed in source_run.seeds.items())
                message = (
                    f"these weights were trained on {counts} rows of '{dataset.name}'. Hold out what that run did: "
                    f"its shares come from {seeds}. Where it does no harm, set 'allow_seen_rows: true'."
                )
                raise Mistake(node.problem(message, "load"))

    def apply(self, graph: Graph, problems: Problems) -> None:
        for name, saved in self.encoders.items():
            now, then = graph.specs.get(name), Spec.from_json(saved["spec"])
            if now and (now.vocabulary, now.scale) != (then.vocabulary, then.scale):
                message = f"'{name}' does not have the vocabulary or scaling that it had in that run."
                problems.add(*self._loaded_by[name].problem(message, "load"))
        for name, weights in self._weights.items():
            node = graph.nodes.get(name)
            if node is None or node.module is None:
                continue
            if misfit := load_or_explain(node.module, weights):
                problems.add(*node.problem(f"that run's weights do not fit: {misfit}", "load"))

    def _add(self, node: Node, source_run: _SourceRun, old: str) -> None:
        """Takes the weights of the component `old` for `node`, and the state of the encoders that they depend on."""
        loadable = source_run.loadable()
        if old not in loadable:
            hint = suggest(old, loadable)
            if old == node.name:
                hint += " Name it with 'component'."
            raise Mistake(f"{source_run.directory} has no component '{old}' with weights or fitted state.{hint}")
        self._weights[node.name] = source_run.weights_of(old)
        if node.role == ENCODER or old in source_run.encoders:
            self._load_encoder(node, node, source_run, old)
            return
        users = [other for other in self.nodes.values() if node.name in (other.name, other.common.like)]
        for user in users:
            shared_there_too = (
                user is not node
                and user.name in source_run.outline
                and source_run.original(user.name) == source_run.original(old)
            )
            counterpart = user.name if shared_there_too else old
            for port, streams in source_run.outline[counterpart]["inputs"].items():
                self._match_encoders(node, user.inputs.get(port) or user.sources, source_run, streams, "reads")
        targets, old_targets = _targets(self.outline, node.name), _targets(source_run.outline, old)
        self._match_encoders(node, targets, source_run, old_targets, "predicts")

    def _match_encoders(
        self, loading: Node, streams: list[str], source_run: _SourceRun, old_streams: list[str], verb: str
    ) -> None:
        """Encoders of one type are matched in the order in which the wiring reaches them."""
        if not streams:
            return
        old = _upstream_encoders(source_run.outline, old_streams, stop_at=source_run.with_weights)
        old = [name for name in old if source_run.is_fitted(name)]
        new = _upstream_encoders(self.outline, streams, stop_at=set())
        for kind in dict.fromkeys(source_run.outline[name]["type"] for name in old):
            theirs = [name for name in old if source_run.outline[name]["type"] == kind]
            ours = [name for name in new if self.outline[name]["type"] == kind]
            if len(ours) != len(theirs):
                raise Mistake(
                    f"in {source_run.directory} it {verb} {', '.join(map(repr, theirs))}, of type {kind}, and here "
                    f"{', '.join(map(repr, ours)) or 'nothing of that type'}. The ids or scaling would not match."
                )
            for name, old_name in zip(ours, theirs, strict=True):
                self._load_encoder(loading, self.nodes[name], source_run, old_name)

    def _load_encoder(self, loading: Node, encoder: Node, source_run: _SourceRun, old: str) -> None:
        """Gives `encoder` the fitted state and the parameters of `old`, because the component `loading` needs them."""
        outline, where = source_run.outline[old], f"'{old}' of {source_run.directory}"
        kind = encoder.declaration.name
        if outline["type"] != kind:
            raise Mistake(f"{where} is of type {outline['type']}, and '{encoder.name}' of type {kind}.")
        _require_same_columns(encoder, outline["inputs"], where)
        owner = self.nodes[encoder.common.like or encoder.name]
        saved = source_run.encoders[old]
        self.encoders.setdefault(owner.name, saved)
        if self.encoders[owner.name]["fitted"] != saved["fitted"]:
            other = self._loaded_by[owner.name].name
            raise Mistake(f"needs '{owner.name}' fitted as {where} was, and '{other}' needs it fitted otherwise.")
        self._loaded_by.setdefault(owner.name, loading)
        entry, parameters = source_run.pipeline[source_run.original(old)], owner.declaration.parameters.arguments
        self.settings[owner.name] = {key: value for key, value in entry.items() if key in parameters}
        _inherit_parameters(owner, self.settings[owner.name], where)


def _require_same_columns(encoder: Node, old_inputs: Mapping[str, list[str]], where: str) -> None:
    """A column may be renamed, but may not take the name that another column of its port had."""
    for port in old_inputs.keys() | encoder.inputs.keys():
        ours = [column_of(stream) or stream for stream in encoder.inputs.get(port, ())]
        theirs = [column_of(stream) or stream for stream in old_inputs.get(port, ())]
        has_moved = any(new != old and new in theirs for new, old in zip(ours, theirs, strict=False))
        if len(ours) != len(theirs) or has_moved:
            raise Mistake(f"'{encoder.name}' needs its columns as {where} had them: {port}: [{', '.join(theirs)}].")


def _inherit_parameters(encoder: Node, settings: Mapping[str, Any], where: str) -> None:
    """A vocabulary means the same only under the same settings, such as `lowercase`."""
    declaration = encoder.declaration
    theirs = declaration.parameters.read(from_python(settings, encoder.tree.origin), encoder.key)
    free = {*declaration.references, *(Hooks(declaration.target).adjustable or ())}
    for key in settings:
        if key in free:
            continue
        if key in encoder.tree and encoder.parameters[key] != theirs[key]:
            message = f"must stay {json.dumps(settings[key])}, since the fitted state comes from {where}. Leave it out."
            raise Mistake(encoder.problem(message, key))
        encoder.parameters[key] = theirs[key]


def _upstream_encoders(outline: Outline, streams: list[str], stop_at: set[str]) -> list[str]:
    """The encoders behind these streams. The search does not pass through the components in `stop_at`."""
    seen = {name for name in stop_at if outline[name]["role"] != ENCODER}

    def visit(streams: list[str]) -> Iterator[str]:
        for stream in streams:
            name = component_of(stream)
            if column_of(stream) or name not in outline or name in seen:
                continue
            seen.add(name)
            if outline[name]["role"] == ENCODER:
                yield name
            else:
                yield from visit(_sources(outline[name]))

    return list(visit(streams))


def _targets(outline: Outline, name: str) -> list[str]:
    """The streams whose classes or units a component's output has: by `size`, or else through its loss."""
    if outline[name]["sized_by"]:
        return list(outline[name]["sized_by"].values())
    loss_inputs = (_sources(entry) for entry in outline.values() if entry["role"] == LOSS)
    return [inputs[1] for inputs in loss_inputs if len(inputs) == 2 and inputs[0] == name]


def _sources(entry: Mapping[str, Any]) -> list[str]:
    return [stream for streams in entry["inputs"].values() for stream in streams]
