"""Builds the wired components in order. Sizes come from running a few rows through each as it is made."""

import functools
import itertools
import random
import warnings
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamrun.errors import Mistake, Problems, suggest
from streamrun.graph import encoding, random_state
from streamrun.graph.calling import blamed_on, evenly_padded, input_adapters, spec_argument
from streamrun.graph.causality_check import require_causal
from streamrun.graph.declaration import ENCODER, EXPORTER, FROM_UPSTREAM, LOSS, METRIC, MODEL, Declaration
from streamrun.graph.dry_run import ROWS, blank_rows, dry_run, spec_of
from streamrun.graph.encoded_stream import EncodedStream
from streamrun.graph.graph import Graph
from streamrun.graph.node import Adapter, Common, Node
from streamrun.graph.ports import Bound, Port
from streamrun.graph.protocols import Hooks
from streamrun.graph.scalar_losses import in_own_units
from streamrun.graph.spec import Spec
from streamrun.graph.tracing import is_view
from streamrun.graph.values import Gathered, Padded, Partial, Value, tensor_of
from streamrun.graph.wiring import Wiring, column_of
from streamrun.seeds import generator

Fitted = Mapping[str, Mapping[str, Any]]  # an encoder's "fitted" and "spec", as `Graph.fitted` gives them


def build(
    wiring: Wiring,
    train: encoding.SplitRows,
    fitted: Fitted,
    seed: int,
    problems: Problems,
    only: Container[str] | None = None,
    has_weights: bool = False,
) -> Graph:
    """Encoders in `fitted` are restored and the others fitted on `train`, which may be empty if there are none.

    `only` names the components to build. Components with a mistake, and those downstream, are left out.
    `has_weights` says that a checkpoint will be loaded, so no first weights are read.
    """
    builder = _Builder(Graph(wiring), train, fitted, seed, has_weights)
    with random_state.preserved():
        for node in wiring.nodes.values():
            is_wanted = only is None or node.name in only
            if is_wanted and node.valid and all(name in builder.graph.nodes for name in wiring.upstream(node)):
                with problems.collect():
                    builder.add(node)
    return builder.graph


def _try_finishing(node: Node, gathered: Gathered) -> None:
    """Finds a refused setting now, and not after the first epoch. Other errors may only mean too few rows."""
    try:
        with warnings.catch_warnings(action="ignore"):
            if node.hooks.finish:
                node.hooks.finish(*gathered.items)
    except Mistake:
        raise
    except Exception:
        return


class _Builder:
    def __init__(self, graph: Graph, train: encoding.SplitRows, fitted: Fitted, seed: int, has_weights: bool) -> None:
        self.has_weights = has_weights
        self.graph, self.specs, self.train, self.fitted, self.seed = graph, graph.specs, train, fitted, seed
        self.samples: dict[tuple[str, int], Value] = {}  # by stream and data set

    def add(self, node: Node) -> None:
        takes_columns = node.role in (ENCODER, EXPORTER)
        tensors = [stream for stream in node.sources if not (takes_columns and column_of(stream))]
        for stream in (*tensors, *node.sized_by.values()):
            self._require(node, stream)
        if node.mask:
            self._require_mask(node, node.mask)
        if not takes_columns:
            self._check_ports(node)
            self._check_target_is_given(node)
        # A seed for each component: adding or removing one leaves the others' first weights alone.
        seed = int(generator(self.seed, "weights", node.name).integers(2**62))
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        node.instance = self.graph.nodes[node.common.like].instance if node.common.like else self._construct(node)
        node.hooks = Hooks(node.instance)
        if node.hooks.initialise and self.train and not self.has_weights and not node.common.like:
            with blamed_on(node), torch.no_grad():
                node.hooks.initialise()
        if node.module is not None:
            node.module.eval()
        with torch.no_grad():
            if node.role == ENCODER:
                self._add_encoder(node)
            elif node.role != EXPORTER:
                with blamed_on(node, f"on {', '.join(f'{name} ({self.specs[name]})' for name in node.sources)}"):
                    self._add_function(node)
        self._check_common_keys(node)
        if node.role == LOSS and self.train:
            dataset = min(node.cover.datasets)
            require_causal(self.graph, node, {s: v for (s, own), v in self.samples.items() if own == dataset})
        self.graph.nodes[node.name] = node

    def _require(self, user: Node, stream: str) -> None:
        if stream in self.specs:
            return
        if not (column := column_of(stream)):
            owner, _, port = stream.partition(".")
            ports = [name.partition(".")[2] for name in self.specs if name.startswith(f"{owner}.")]
            hint = suggest(port, ports) if ports else f" Its only output is '{owner}'."
            raise Mistake(user.problem(f"'{owner}' has no output '{port}'.{hint}", "inputs"))
        spec = self.graph.column_spec(stream)
        if spec.element not in ("float", "int", "bool") or None in spec.shape[1:]:
            message = f"needs a tensor, and column '{column}' is {spec}. Pass it through an encoder first"
            raise Mistake(user.problem(f"{message}: tabular, numbers, labels, tokens or image.", "inputs"))
        node = Node(stream, user.tree, Common(), Declaration("column", encoding.AsTensor), role=ENCODER)
        node.inputs, node.sources, node.cover = {"column": [stream]}, [stream], self.graph.covers[stream]
        self.add(node)

    def _require_mask(self, user: Node, mask: str) -> None:
        if not column_of(mask):
            self._require(user, mask)
        spec = self.graph.column_spec(mask) if column_of(mask) else self.specs[mask]
        if Port("bool", "").sizes(spec) is None:
            message = f"needs true or false for each row, and '{column_of(mask) or mask}' is {spec}. 'mask' makes that."
            raise Mistake(user.problem(message, "when"))
        self._require(user, mask)

    def _check_ports(self, node: Node) -> None:
        problems, bound = Problems(), Bound()
        timelines = []
        for name, streams in node.inputs.items():
            port = node.declaration.inputs[name].port
            for stream in streams:
                if mismatch := port.mismatch(column_of(stream) or stream, self.specs[stream], bound):
                    problems.add(*node.problem(f"{node.declaration.name}'s port '{name}' {mismatch}", "inputs"))
                if port.matched and (timeline := self.specs[stream].timeline):
                    timelines.append(timeline)
        problems.raise_any()
        self.graph.aligned += [(node, timelines[0], other) for other in timelines if other != timelines[0]]

    def _check_target_is_given(self, node: Node) -> None:
        """scikit-learn puts the truth first, and R2 or precision would take that without complaint."""
        if node.role in (LOSS, METRIC) and list(node.inputs)[1:] in (["target"], ["truth"]):
            first, second = node.sources[0], node.sources[-1]
            if self.graph.producers[first].role == ENCODER and any(n.weights for n in self.graph.needed([second])):
                raise Mistake(node.problem(f"takes the prediction first. Write [{second}, {first}].", "inputs"))

    def _construct(self, node: Node) -> Any:
        declaration = node.declaration
        values: dict[str, Any] = node.parameters | {
            key: self.specs[stream].size for key, stream in node.sized_by.items()
        }
        values |= {key: self.graph.nodes[values[key]].instance for key in declaration.references if values[key]}
        if node.role not in (ENCODER, EXPORTER):
            inferred = FROM_UPSTREAM.keys() & declaration.parameters.arguments.keys() - values.keys()
            values |= {key: FROM_UPSTREAM[key](self.specs[node.sources[0]]) for key in inferred}
        known = self.specs | {
            s: self.graph.column_spec(s) for s in node.sources if column_of(s) and s not in self.specs
        }
        values |= {argument.name: spec_argument(argument, node, known) for argument in declaration.spec_arguments}
        with blamed_on(node):
            if not declaration.is_class:
                return functools.partial(declaration.target, **values) if values else declaration.target
            return declaration.target(**values)

    def _add_encoder(self, node: Node) -> None:
        saved = self.fitted.get(node.name)
        if saved and saved["fitted"] is not None:
            node.instance.fitted = saved["fitted"]
        elif not self.train and not saved and not column_of(node.name):
            raise Mistake(node.problem("was not fitted in this run. An encoder can only be added to a new run."))
        elif self.train and not node.common.like:
            encoding.fit(self.graph, node, self.train)
        for dataset in sorted(node.cover.datasets):
            if self.train:
                rows = self.train[self.graph.datasets[dataset]]
                encoded = encoding.encode(self.graph, node, [rows.taking(slice(ROWS))])
                stored, index = EncodedStream(encoded, node.hooks.expand), np.arange(ROWS) % min(ROWS, rows.size)
                with blamed_on(node):
                    sample = stored.expanded(stored.gather(torch.from_numpy(index), stored.longest(index)))
                    spec = self._described(node, spec_of(sample))
            else:
                spec = Spec.from_json(saved["spec"]) if saved else self.graph.column_spec(node.name)
                sample = blank_rows(spec)
            self.samples[node.name, dataset] = sample
        self._publish(node, node.name, spec.but(timeline=node.name if spec.is_sequence else None))

    def _add_function(self, node: Node) -> None:
        node.adapters = self._input_adapters(node)
        names: list[str] = []
        for dataset in sorted(node.cover.datasets):
            values: list[Any] = [self.samples.get((stream, dataset)) for stream in node.sources]
            if node.declaration.covers_any:
                values = self._partials(node, values)
            if not names:
                _first, *other_ports = dry_run(node, values)
                names = [node.name, *(f"{node.name}.{port}" for port in other_ports)]
            result = node.call(*values)
            outputs = dict(zip(names, result if len(names) > 1 else [result], strict=True))
            self.samples |= {(name, dataset): output for name, output in outputs.items()}
        if node.role == MODEL:
            self._publish_outputs(node, values, outputs)
        else:
            self._publish_score(node, result)

    def _input_adapters(self, node: Node) -> list[Adapter]:
        adapters = input_adapters(node, self.specs)
        matched = [
            bool(node.declaration.inputs[name].port.matched) and self.specs[stream].is_sequence
            for name, streams in node.inputs.items()
            for stream in streams
        ]
        is_routed = len(self.graph.datasets) > 1 or any(cover.masks for cover in self.graph.covers.values())
        if is_routed and sum(matched) > 1 and not node.declaration.covers_any:
            adapters.append(functools.partial(evenly_padded, matched))
        return adapters

    def _publish_score(self, node: Node, result: Any) -> None:
        self._publish(node, node.name, Spec("float"))
        self._learn_meaning(node)
        self._check_ranges(node)
        if isinstance(result, Gathered) and self.train:
            _try_finishing(node, result)
        scales = [self.specs[stream].scale for stream in node.sources]
        if node.is_mean and any(scales):
            node.adapters.append(in_own_units(scales))

    def _publish_outputs(self, node: Node, values: list[Any], outputs: dict[str, Value]) -> None:
        for name, output in outputs.items():
            spec = spec_of(output)
            if isinstance(output, Padded):
                same_lengths = (
                    self.specs[stream].timeline
                    for stream, value in zip(node.sources, values, strict=True)
                    if isinstance(value, Padded) and value.lengths is output.lengths
                )
                spec = spec.but(timeline=next(same_lengths, name))
            if name == node.name:
                given = values[0]
                same_values = isinstance(given, Tensor | Padded) and is_view(tensor_of(output), tensor_of(given))
                spec = self._described(node, self._inherited(node, spec.but(ending=node.ending), same_values))
            self._publish(node, name, spec)

    def _partials(self, node: Node, values: list[Any]) -> list[Partial | None]:
        """The sample rows go to the first input that has any, and to those that are sure to share rows with it."""
        masks = [self.graph.covers[stream].masks for stream in node.sources]
        first = next(own for own, value in zip(masks, values, strict=True) if value is not None)
        return [
            Partial(value, torch.arange(ROWS), ROWS) if value is not None and (own <= first or own >= first) else None
            for own, value in zip(masks, values, strict=True)
        ]

    def _inherited(self, node: Node, spec: Spec, same_values: bool) -> Spec:
        """The classes or units that an output gets from `size:`, or keeps through a step without weights."""
        original = self.graph.nodes[node.common.like] if node.common.like else node
        for stream in original.sized_by.values():
            if self.specs[stream].size in (spec.item_shape[:1] + spec.item_shape[-1:]):
                return spec.meaning_from(self.specs[stream])
        source = self.specs[node.sources[0]]
        keeps_type = (source.shape, source.element) == (spec.shape, spec.element)
        if keeps_type and not node.weights and len(node.sources) == 1:
            spec = spec.meaning_from(source).but(scale=None, prepared_for=source.prepared_for)
        if same_values:
            return spec.but(ending=source.ending, scale=source.scale if source.width == spec.width else None)
        return spec

    def _learn_meaning(self, node: Node) -> None:
        """A prediction that was sized by number still scores its target's classes, or is in its target's units."""
        if node.hooks.compares_rows:
            return
        for stream, other in itertools.permutations(node.sources[:2], 2):
            prediction, target = self.specs[stream], self.specs[other]
            blank = prediction.element == "float" and not (prediction.vocabulary or prediction.scale)
            one_for_two = prediction.item_shape == (1,) and target.vocabulary and target.size == 2
            if (
                blank
                and self.graph.producers[stream].role == MODEL
                and (prediction.width == target.size or one_for_two)
            ):
                self.specs[stream] = prediction.meaning_from(target)
                return

    def _check_ranges(self, scorer: Node) -> None:
        for stream in scorer.sources:
            spec = self.specs[stream]
            if spec.scale and (spec.is_probability or spec.ending in ("relu", "softplus")):
                raise Mistake(
                    f"'{stream}' ends in a {spec.ending}, so it could never fall below the standardised target's mean. "
                    "Leave that out, or set 'standardize: false' on the target."
                )
        if scorer.takes_scores:
            self.specs[scorer.sources[0]].require_scores()

    def _described(self, node: Node, spec: Spec) -> Spec:
        described: Spec = node.hooks.describe(spec) if node.hooks.describe else spec
        return described

    def _publish(self, node: Node, stream: str, spec: Spec) -> None:
        node.outputs.append(stream)
        self.specs[stream], self.graph.covers[stream], self.graph.producers[stream] = spec, node.cover, node

    def _check_common_keys(self, node: Node) -> None:
        own_weights = bool(node.weights) and not node.common.like
        own_state = node.module is not None and bool(node.module.state_dict()) and not node.common.like
        applies = {
            "freeze": (own_weights or not node.common.freeze, "components with weights of their own"),
            "lr": (own_weights and not node.common.freeze, "components with weights of their own that are not frozen"),
            "load": (own_state or node.role == ENCODER, "encoders and components with weights of their own"),
            "loss_weight": (node.role == LOSS, "losses"),
            "by": (node.role in (LOSS, METRIC), "losses and metrics"),
        }
        for key, (fits, where) in applies.items():
            if key in node.common.model_fields_set and getattr(node.common, key) is not None and not fits:
                raise Mistake(node.problem(f"has no effect here: it applies to {where}.", key))
        if node.common.freeze and node.module is not None:
            node.module.requires_grad_(False)
