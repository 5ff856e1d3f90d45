"""An entry of `pipeline`: its type found, its keys typed and its inputs assigned to ports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import nn

from streamrun.config.checking import check, keys_of, plain
from streamrun.config.tree import Items, Map, Text, place_of
from streamrun.config.values import FilePath, OneOrMore, Positive, Ramp, Section
from streamrun.errors import Mistake, Problem, Problems, nearest, suggest
from streamrun.graph.declaration import FROM_UPSTREAM, Declaration
from streamrun.graph.protocols import Hooks
from streamrun.graph.routing import RowSubset
from streamrun.plugins import Catalog

Call = Callable[..., Any]
Adapter = Callable[[Call], Call]
Outline = Mapping[str, Mapping[str, Any]]  # `Node.outline()` by name, as a run saves it


class Load(Section):
    short_form = "run"
    run: FilePath
    component: str | None = None
    checkpoint: str = "best"
    allow_seen_rows: bool = False


class Common(Section):
    """The keys that components share, besides `inputs`."""

    type: str | None = None
    like: str | None = None
    only: OneOrMore[str] | None = None
    when: str | None = None
    disable: bool = False
    freeze: bool = False
    load: Load | None = None
    lr: Positive | None = None
    loss_weight: Annotated[float, Field(ge=0)] | Literal["learned"] | Ramp = 1.0
    by: str | None = None


SHARED_KEYS = (*keys_of(Common), "inputs")


@dataclass(eq=False)
class Node:
    name: str
    tree: Map
    common: Common
    declaration: Declaration
    written: dict[str, list[Text]] = field(default_factory=dict)  # stream names by port, as typed
    parameters: dict[str, Any] = field(default_factory=dict)
    valid: bool = True  # False once a mistake in it, or upstream of it, has been reported

    # From wiring:
    role: str = ""
    inputs: dict[str, list[str]] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)  # the inputs in one list
    mask: str | None = None
    sized_by: dict[str, str] = field(default_factory=dict)  # a stream by parameter
    cover: RowSubset = field(default_factory=RowSubset)

    # From building:
    instance: Any = None
    outputs: list[str] = field(default_factory=list)
    hooks: Hooks = field(default_factory=Hooks)
    adapters: list[Adapter] = field(default_factory=list)  # the innermost first
    capture_blocker: str | None = None  # why a step that runs it cannot be replayed
    keeps_python_state: bool = False
    activations_per_row: float = 0  # elements computed for each row
    is_mean: bool = False  # a loss or metric that returns one number, and no total and count
    takes_scores: bool = False  # it gives its first input to one of torch's losses on unnormalised scores
    ending: str | None = None  # as in a `Spec`

    @property
    def key(self) -> str:
        return f"pipeline.{self.name}"

    @property
    def module(self) -> nn.Module | None:
        return self.instance if isinstance(self.instance, nn.Module) else None

    @property
    def weights(self) -> list[nn.Parameter]:
        return [] if self.module is None else list(self.module.parameters())

    def adapted(self, component: Call) -> Call:
        """A component as a function from the values of `sources` to its output, or to a tuple of several."""
        for adapter in self.adapters:
            component = adapter(component)
        return component

    def call(self, *values: Any) -> Any:
        return self.adapted(self.instance)(*values)

    def by_stream(self, result: Any) -> dict[str, Any]:
        """What a call returned, by the names of its streams."""
        if len(self.outputs) == 1:
            return {self.name: result}
        return dict(zip(self.outputs, result, strict=True))

    def problem(self, message: str, *path: str) -> Problem:
        return Problem(message, place_of(self.tree, *path), ".".join([self.key, *path]))

    def outline(self) -> dict[str, Any]:
        """Its place in the wiring, as a run records it."""
        return {
            "type": self.declaration.name,
            "role": self.role,
            "like": self.common.like,
            "inputs": self.inputs,
            "sized_by": self.sized_by,
        }

    def saved(self) -> dict[str, Any]:
        """Its entry in a run's config.yaml."""
        common = {key: value for key, value in plain(self.common).items() if key in self.common.model_fields_set}
        heading = {key: common.pop(key) for key in ("type", "like") if key in common}
        inputs = {"inputs": plain(self.tree["inputs"])} if self.tree.get("inputs") else {}
        return heading | inputs | self.declaration.parameters.saved(self.parameters) | common


def declare_nodes(pipeline: Map, catalog: Catalog, problems: Problems) -> tuple[dict[str, Node], set[str]]:
    """The components that are switched on and whose type was found, and the names of those that are switched off."""
    commons: dict[str, Common] = {}
    for name, tree in pipeline.items():
        with problems.collect():
            commons[name] = check(Common, tree.only(keys_of(Common)), f"pipeline.{name}")
    disabled = {name for name, common in commons.items() if common.disable}
    nodes = {}
    for name, common in commons.items():
        if name in disabled:
            continue
        tree = pipeline[name]
        key = "like" if common.like else "type"
        with problems.collect(place_of(tree, key), f"pipeline.{name}.{key}"):
            kind = _type_of(name, commons, tree)
            node = Node(str(name), tree, common, Declaration(kind, catalog.find(kind)))
            nodes[node.name] = node
            before = len(problems.found)
            with problems.collect():
                node.parameters = _parameters(node)
            with problems.collect(place_of(tree, "inputs"), f"pipeline.{name}.inputs"):
                node.written = _assign_ports(node.declaration, tree.get("inputs"))
            node.valid = len(problems.found) == before
    return nodes, disabled


def _type_of(name: str, commons: dict[str, Common], tree: Map) -> str:
    common = commons[name]
    if name == "data":
        raise Mistake("'data' cannot name a component, since data.NAME reaches the columns.")
    if common.like is None:
        if common.type is None:
            typos = [key for key in tree if nearest(key, ["type"])]
            raise Mistake(f"is required. Is '{typos[0]}' misspelt?" if typos else "is required.")
        return common.type
    originals = {other: found.type for other, found in commons.items() if found.type and not found.disable}
    if common.type:
        raise Mistake("takes the place of 'type'. Give one of them.")
    if common.like not in originals:
        raise Mistake(f"no component with a type is named '{common.like}'.{suggest(common.like, originals)}")
    return originals[common.like]


def _parameters(node: Node) -> dict[str, Any]:
    own = node.tree.without(SHARED_KEYS)
    if node.common.like is None:
        return node.declaration.parameters.read(own, node.key, SHARED_KEYS, later=FROM_UPSTREAM)
    if own:
        message = f"has no effect: the parameters are those of '{node.common.like}'."
        raise Mistake(node.problem(message, next(iter(own))))
    return {}


def _assign_ports(declaration: Declaration, written: Any) -> dict[str, list[Text]]:
    ports = declaration.inputs
    listed = f"{declaration.name} takes: {', '.join(ports)}."
    if isinstance(written, Map):
        for name in written:
            if name not in ports:
                raise Mistake(f"{declaration.name} has no port '{name}'.{suggest(name, ports)}")
        assigned = {port: _names(written[port]) for port in ports if written.get(port)}
    elif written and sum(port.many for port in ports.values()) > 1:
        raise Mistake(f"should be a map from port to streams. {listed}")
    else:
        assigned = {}
        names = _names(written) if written else []
        for name, port in ports.items():
            if names:
                taken = len(names) if port.many else 1
                assigned[name], names = names[:taken], names[taken:]
        if names:
            raise Mistake(f"'{names[0]}' is one too many. {listed}")
    for name, port in ports.items():
        if port.required and name not in assigned:
            raise Mistake(f"needs a stream for '{name}'. {listed}")
        if not port.many and len(assigned.get(name, [])) > 1:
            raise Mistake(f"'{name}' takes one stream, not a list.")
    if not assigned:
        raise Mistake(f"needs a stream. {listed}")
    return assigned


def _names(written: Any) -> list[Text]:
    names = list(written) if isinstance(written, Items) else [written]
    if not all(isinstance(name, Text) for name in names):
        raise Mistake("should be a stream's name, a list of names, or a map from port to name.")
    return names
