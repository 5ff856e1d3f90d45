"""What a component's results depend on, as a key for the cache."""

import hashlib
from typing import Any

import torch

from streamrun.files.cache import key_of
from streamrun.files.code_version import code_version
from streamrun.files.fingerprints import fingerprint_options
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node


def original(graph: Graph, node: Node) -> Node:
    """The component that this one is `like`, or else itself."""
    return graph.wiring.nodes[node.common.like] if node.common.like else node


def component_key(graph: Graph, node: Node, with_state: bool = True) -> str:
    """A digest of a component's code, parameters and inputs' names, and what it has fitted or learned."""
    own = original(graph, node)
    referenced = (own.parameters[name] for name in own.declaration.references if own.parameters[name])
    return key_of(
        code_version(own.declaration.target),
        torch.__version__,
        own.declaration.parameters.saved(own.parameters),
        fingerprint_options(own.parameters.values()),
        node.inputs,
        [graph.specs[stream].size for stream in own.sized_by.values()],
        [component_key(graph, graph.nodes[name]) for name in referenced],
        _state(node) if with_state else None,
    )


def _state(node: Node) -> Any:
    digest = hashlib.sha256()
    tensors = [] if node.module is None else [*node.module.named_parameters(), *node.module.named_buffers()]
    for name, tensor in tensors:
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return node.hooks.fitted, digest.hexdigest()
