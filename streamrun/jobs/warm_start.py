"""`load`: a component's weights from another run, with the fitted state that gives those weights their meaning."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from streamrun.config.tree import from_python
from streamrun.data.dataset import Dataset
from streamrun.errors import Mistake, Problems, suggest
from streamrun.graph.declaration import ENCODER, LOSS
from streamrun.graph.graph import Graph
from streamrun.graph.model import load_or_explain
from streamrun.graph.node import Node
from streamrun.graph.protocols import Hooks
from streamrun.graph.spec import Spec
from streamrun.graph.wiring import Wiring, column_of
from streamrun.jobs.trained_rows import Entry, seen_rows
from streamrun.rundir import checkpoints
from streamrun.rundir.directory import RunDirectory

Outline = Mapping[str, Mapping[str, Any]]  # `Node.outline()` by name


class _SourceRun:
    """A run that lends weights. None of its code is imported."""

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
    def weighted(self) -> set[str]:
        owners = {key.partition(".")[0] for key in self.weights}
        return {name for name in self.outline if self.original(name) in owners}

    def original(self, name: str) -> str:
        return str(self.outline[name]["like"] or name)

    def weights_of(self, name: str) -> dict[str, Any]:
        prefix = f"{self.original(name)}."
        return {key.removeprefix(prefix): value for key, value in self.weights.items() if key.startswith(prefix)}

    def is_fitted(self, name: str) -> bool:
        return self.encoders[name]["fitted"] is not None or bool(self.encoders[name]["spec"]["vocabulary"])


class WarmStart:
    """Made before the graph is built, to give it `encoders`. `apply` then gives it the weights."""

    def __init__(self, wiring: Wiring, fitted: Mapping[str, Any] | None, problems: Problems) -> None:
        """With `fitted`, the run exists and holds all that it loaded. The other run may be gone."""
        self.nodes = {name: node for name, node in wiring.nodes.items() if node.valid}
        self.outline = {name: node.outline() for name, node in self.nodes.items()}
        self.encoders: dict[str, Mapping[str, Any]] = {}
        self._weights: dict[str, dict[str, Any]] = {}
        self._guarded: dict[str, _SourceRun] = {}  # by component, those whose training rows may not be held out
        self._askers: dict[str, Node] = {}  # the component whose `load` brought each encoder
        self.settings: dict[str, Any] = dict(fitted.get("loaded", {})) if fitted else {}
        for name in self.settings.keys() & self.nodes.keys():
            with problems.collect():
                _inherit_parameters(self.nodes[name], self.settings[name], "another run")
        source_runs: dict[tuple[Path, str], _SourceRun] = {}
        for node in () if fitted else self.nodes.values():
            if (load := node.common.load) and not node.common.like:
                _, place, key = node.problem("", "load")
                with problems.collect(place, key):
                    if (load.run, load.checkpoint) not in source_runs:
                        source_runs[load.run, load.checkpoint] = _SourceRun(load.run, load.checkpoint)
                    self._add(node, source_runs[load.run, load.checkpoint], load.component or node.name)
                    if not load.allow_seen_rows:
                        self._guarded[node.name] = source_runs[load.run, load.checkpoint]

    @property
    def trained_rows(self) -> list[Entry]:
        return [entry for source_run in dict.fromkeys(self._guarded.values()) for entry in source_run.trained_rows]

    def refuse_seen_rows(self, graph: Graph, datasets: Iterable[Dataset]) -> None:
        askers = {source_run: graph.nodes[name] for name, source_run in self._guarded.items() if name in graph.nodes}
        for (source_run, node), dataset in itertools.product(askers.items(), datasets):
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
                problems.add(*self._askers[name].problem(message, "load"))
        for name, weights in self._weights.items():
            node = graph.nodes.get(name)
            if node is None or node.module is None:
                continue
            if misfit := load_or_explain(node.module, weights):
                problems.add(*node.problem(f"that run's weights do not fit: {misfit}", "load"))

    def _add(self, node: Node, source_run: _SourceRun, old: str) -> None:
        lenders = [
            n
            for n in source_run.outline
            if n in source_run.weighted or (n in source_run.encoders and source_run.is_fitted(n))
        ]
        if old not in lenders:
            hint = suggest(old, lenders) + " Name it with 'component'." * (old == node.name)
            raise Mistake(f"{source_run.directory} has no component '{old}' with weights or fitted state.{hint}")
        self._weights[node.name] = source_run.weights_of(old)
        if node.role == ENCODER or old in source_run.encoders:
            return self._adopt(node, node, source_run, old)
        for user in (other for other in self.nodes.values() if node.name in (other.name, other.common.like)):
            shared = (
                user is not node
                and user.name in source_run.outline
                and source_run.original(user.name) == source_run.original(old)
            )
            counterpart = user.name if shared else old
            for port, streams in source_run.outline[counterpart]["inputs"].items():
                self._pair(node, user.inputs.get(port) or user.sources, source_run, streams, "reads")
        self._pair(node, _targets(self.outline, node.name), source_run, _targets(source_run.outline, old), "predicts")

    def _pair(self, asker: Node, streams: list[str], source_run: _SourceRun, old_streams: list[str], verb: str) -> None:
        """Encoders of one type are matched in the order in which the wiring reaches them."""
        old = [
            name
            for name in _feeders(source_run.outline, old_streams, source_run.weighted)
            if source_run.is_fitted(name)
        ]
        new = _feeders(self.outline, streams, set())
        for kind in dict.fromkeys(source_run.outline[name]["type"] for name in old) if streams else ():
            theirs = [name for name in old if source_run.outline[name]["type"] == kind]
            ours = [name for name in new if self.outline[name]["type"] == kind]
            if len(ours) != len(theirs):
                raise Mistake(
                    f"in {source_run.directory} it {verb} {', '.join(map(repr, theirs))}, of type {kind}, and here "
                    f"{', '.join(map(repr, ours)) or 'nothing of that type'}. The ids or scaling would not match."
                )
            for name, old_name in zip(ours, theirs, strict=True):
                self._adopt(asker, self.nodes[name], source_run, old_name)

    def _adopt(self, asker: Node, encoder: Node, source_run: _SourceRun, old: str) -> None:
        then, where = source_run.outline[old], f"'{old}' of {source_run.directory}"
        if then["type"] != encoder.declaration.name:
            raise Mistake(
                f"{where} is of type {then['type']}, and '{encoder.name}' of type {encoder.declaration.name}."
            )
        for port in then["inputs"].keys() | encoder.inputs.keys():
            ours, theirs = (
                [column_of(s) or s for s in inputs.get(port, ())] for inputs in (encoder.inputs, then["inputs"])
            )
            # A column may have another name, and not the name that its neighbour had.
            if len(ours) != len(theirs) or any(a != b and a in theirs for a, b in zip(ours, theirs, strict=True)):
                raise Mistake(f"'{encoder.name}' needs its columns as {where} had them: {port}: [{', '.join(theirs)}].")
        owner = self.nodes[encoder.common.like or encoder.name]
        if (
            self.encoders.setdefault(owner.name, source_run.encoders[old])["fitted"]
            != source_run.encoders[old]["fitted"]
        ):
            other = self._askers[owner.name].name
            raise Mistake(f"needs '{owner.name}' fitted as {where} was, and '{other}' needs it fitted otherwise.")
        self._askers.setdefault(owner.name, asker)
        own = owner.declaration.parameters.arguments
        self.settings[owner.name] = {k: v for k, v in source_run.pipeline[source_run.original(old)].items() if k in own}
        _inherit_parameters(owner, self.settings[owner.name], where)


def _inherit_parameters(encoder: Node, settings: Mapping[str, Any], where: str) -> None:
    """A vocabulary means the same only under the same settings, such as `lowercase`."""
    declaration = encoder.declaration
    theirs = declaration.parameters.read(from_python(settings, encoder.tree.origin), encoder.key)
    free = {*declaration.references, *(Hooks(declaration.target).adjustable or ())}
    for key in (key for key in settings if key not in free):
        if key in encoder.tree and encoder.parameters[key] != theirs[key]:
            message = f"must stay {json.dumps(settings[key])}, since the fitted state comes from {where}. Leave it out."
            raise Mistake(encoder.problem(message, key))
        encoder.parameters[key] = theirs[key]


def _feeders(outline: Outline, streams: list[str], opaque: set[str]) -> list[str]:
    """The encoders behind these streams. The search does not pass through the `opaque` components."""
    seen = set(opaque)

    def visit(streams: list[str]) -> Iterator[str]:
        for name in (stream.partition(".")[0] for stream in streams if not column_of(stream)):
            if name in outline and name not in seen:
                seen.add(name)
                yield from [name] if outline[name]["role"] == ENCODER else visit(_sources(outline[name]))

    seen -= {name for name in opaque if outline[name]["role"] == ENCODER}
    return list(visit(streams))


def _targets(outline: Outline, name: str) -> list[str]:
    """The streams whose classes or units a component's output has: by `size`, or else through its loss."""
    compared = (_sources(entry) for entry in outline.values() if entry["role"] == LOSS)
    return list(outline[name]["sized_by"].values()) or [pair[1] for pair in compared if pair[:-1] == [name]]


def _sources(entry: Mapping[str, Any]) -> list[str]:
    return [stream for streams in entry["inputs"].values() for stream in streams]
