"""Builds the wired components in order. Sizes come from running a few rows through each as it is made."""

import functools
import random
import warnings
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamrun.errors import Mistake, Problems, suggest
from streamrun.graph import encoding, meaning, random_state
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


def _try_finish_hook(node: Node, gathered: Gathered) -> None:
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
        self.graph = graph
        self.specs = graph.specs
        self.train = train
        self.fitted = fitted
        self.seed = seed
        self.has_weights = has_weights
        self.samples: dict[tuple[str, int], Value] = {}  # by stream and data set

    def add(self, node: Node) -> None:
        takes_columns = node.role in (ENCODER, EXPORTER)
        tensors = [stream for stream in node.sources if not (takes_columns and column_of(stream))]
        for stream in (*tensors, *node.sized_by.values()):
            self._require_tensor(node, stream)
        if node.mask:
            self._require_mask(node, node.mask)
        if not takes_columns:
            self._check_ports(node)
            self._check_prediction_is_first(node)
        self._seed_for(node)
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
                inputs = ", ".join(f"{name} ({self.specs[name]})" for name in node.sources)
                with blamed_on(node, f"on {inputs}"):
                    self._add_function(node)
        self._check_common_keys(node)
        if node.role == LOSS and self.train:
            first = min(node.cover.datasets)
            samples = {stream: value for (stream, dataset), value in self.samples.items() if dataset == first}
            require_causal(self.graph, node, samples)
        self.graph.nodes[node.name] = node

    def _seed_for(self, node: Node) -> None:
        """Each component has its own seed, so adding or removing one leaves the others' initial weights alone."""
        seed = int(generator(self.seed, "weights", node.name).integers(2**62))
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def _require_tensor(self, user: Node, stream: str) -> None:
        """A numeric column that no encoder reads for `user` gets an encoder of its own here."""
        if stream in self.specs:
            return
        column = column_of(stream)
        if not column:
            owner, _, port = stream.partition(".")
            ports = [name.partition(".")[2] for name in self.specs if name.startswith(f"{owner}.")]
            hint = suggest(port, ports) if ports else f" Its only output is '{owner}'."
            raise Mistake(user.problem(f"'{owner}' has no output '{port}'.{hint}", "inputs"))
        spec = self.graph.column_spec(stream)
        if spec.element not in ("float", "int", "bool") or None in spec.shape[1:]:
            message = f"needs a tensor, and column '{column}' is {spec}. Pass it through an encoder first"
            raise Mistake(user.problem(f"{message}: tabular, numbers, labels, tokens or image.", "inputs"))
        node = Node(stream, user.tree, Common(), Declaration("column", encoding.AsTensor), role=ENCODER)
        node.inputs = {"column": [stream]}
        node.sources = [stream]
        node.cover = self.graph.covers[stream]
        self.add(node)

    def _require_mask(self, user: Node, mask: str) -> None:
        if not column_of(mask):
            self._require_tensor(user, mask)
        spec = self.graph.column_spec(mask) if column_of(mask) else self.specs[mask]
        if Port("bool", "").sizes(spec) is None:
            message = f"needs true or false for each row, and '{column_of(mask) or mask}' is {spec}. 'mask' makes that."
            raise Mistake(user.problem(message, "when"))
        self._require_tensor(user, mask)

    def _check_ports(self, node: Node) -> None:
        problems, bound = Problems(), Bound()
        timelines = []
        for name, streams in node.inputs.items():
            port = node.declaration.inputs[name].port
            for stream in streams:
                if mismatch := port.mismatch(column_of(stream) or stream, self.specs[stream], bound):
                    problems.add(*node.problem(f"{node.declaration.name}'s port '{name}' {mismatch}", "inputs"))
                timeline = self.specs[stream].timeline
                if port.matched and timeline:
                    timelines.append(timeline)
        problems.raise_any()
        self.graph.aligned += [(node, timelines[0], other) for other in timelines if other != timelines[0]]

    def _check_prediction_is_first(self, node: Node) -> None:
        """scikit-learn puts the truth first, and R2 or precision would take that without complaint."""
        if node.role not in (LOSS, METRIC) or list(node.inputs)[1:] not in (["target"], ["truth"]):
            return
        first, second = node.sources[0], node.sources[-1]
        second_is_predicted = any(upstream.weights for upstream in self.graph.needed([second]))
        if self.graph.producers[first].role == ENCODER and second_is_predicted:
            raise Mistake(node.problem(f"takes the prediction first. Write [{second}, {first}].", "inputs"))

    def _construct(self, node: Node) -> Any:
        target, arguments = node.declaration.target, self._arguments(node)
        if not node.declaration.is_class:
            return functools.partial(target, **arguments) if arguments else target
        with blamed_on(node):
            return target(**arguments)

    def _arguments(self, node: Node) -> dict[str, Any]:
        """The config's parameters, with sizes and components in place of their names, and those that are inferred."""
        declaration, arguments = node.declaration, dict(node.parameters)
        for key, stream in node.sized_by.items():
            arguments[key] = self.specs[stream].size
        for key in declaration.references:
            if arguments[key]:
                arguments[key] = self.graph.nodes[arguments[key]].instance
        if node.role not in (ENCODER, EXPORTER):
            for key, infer in FROM_UPSTREAM.items():
                if key in declaration.parameters.arguments and key not in arguments:
                    arguments[key] = infer(self.specs[node.sources[0]])
        specs = dict(self.specs)
        for stream in node.sources:
            if column_of(stream) and stream not in specs:
                specs[stream] = self.graph.column_spec(stream)
        for argument in declaration.spec_arguments:
            arguments[argument.name] = spec_argument(argument, node, specs)
        return arguments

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
                stored = EncodedStream(encoded, node.hooks.expand)
                index = np.arange(ROWS) % min(ROWS, rows.size)  # a tiny data set repeats its rows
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
        meaning.infer_from_target(self.graph, node)
        meaning.check_ranges(self.graph, node)
        if isinstance(result, Gathered) and self.train:
            _try_finish_hook(node, result)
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
                first = values[0]
                is_view_of_input = isinstance(first, Tensor | Padded) and is_view(tensor_of(output), tensor_of(first))
                spec = meaning.inherited(self.graph, node, spec.but(ending=node.ending), is_view_of_input)
                spec = self._described(node, spec)
            self._publish(node, name, spec)

    def _partials(self, node: Node, values: list[Any]) -> list[Partial | None]:
        """The sample rows go to the first input that has any, and to those that are sure to share rows with it."""
        masks = [self.graph.covers[stream].masks for stream in node.sources]
        first = next(own for own, value in zip(masks, values, strict=True) if value is not None)
        partials: list[Partial | None] = []
        for own, value in zip(masks, values, strict=True):
            if value is not None and (own <= first or own >= first):
                partials.append(Partial(value, torch.arange(ROWS), ROWS))
            else:
                partials.append(None)
        return partials

    def _described(self, node: Node, spec: Spec) -> Spec:
        described: Spec = node.hooks.describe(spec) if node.hooks.describe else spec
        return described

    def _publish(self, node: Node, stream: str, spec: Spec) -> None:
        node.outputs.append(stream)
        self.specs[stream] = spec
        self.graph.covers[stream] = node.cover
        self.graph.producers[stream] = node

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
            is_given = key in node.common.model_fields_set and getattr(node.common, key) is not None
            if is_given and not fits:
                raise Mistake(node.problem(f"has no effect here: it applies to {where}.", key))
        if node.common.freeze and node.module is not None:
            node.module.requires_grad_(False)
