"""The device, threads and batch size for scoring that suit a graph, and torch's settings while it runs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from streamrun.config.training import Training
from streamrun.errors import Mistake
from streamrun.graph import random_state
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node

ONE_THREAD_WORK = 4e6  # below this, waking a second thread costs more than it gives
SCORING_ELEMENTS = {"cpu": 2**21, "cuda": 2**25}  # a CPU is fastest within its cache, and a GPU on few launches


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise Mistake(f"there is no GPU {index}: torch sees {torch.cuda.device_count()}. Set training.device=cpu.")
    return torch.device("cuda", index)


def choose_threads(graph: Graph, training: Training) -> int:
    """From the model's size and never from a timing, since the thread count changes the bits."""
    worthwhile = 1 + int(work(graph.nodes.values(), training.rows_per_batch) / ONE_THREAD_WORK)
    return min(worthwhile, torch.get_num_threads())


def work(nodes: Iterable[Node], rows: int) -> float:
    """A rough count of the products in a forward pass."""
    return rows * sum(sum(w.numel() for w in node.weights) + 20 * node.activations_per_row for node in nodes)


def choose_scoring_batch_size(graph: Graph, training: Training) -> int:
    if any(node.hooks.compares_rows for node in graph.nodes.values()):
        return training.rows_per_batch
    activations_per_row = sum(node.activations_per_row for node in graph.nodes.values()) + 1
    activations_per_row += sum(spec.width for spec in graph.specs.values())
    if any(spec.is_sequence for spec in graph.specs.values()):
        return 4 * training.rows_per_batch  # a few rows tell little about how long the others are
    rows = min(8192, int(SCORING_ELEMENTS[graph.device.type] / activations_per_row))
    return max(training.rows_per_batch, rows - rows % 32)  # matrix kernels are up to a fifth slower on odd sizes


def precision(training: Training, device: torch.device) -> AbstractContextManager[Any]:
    if training.precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)  # a cached cast would be captured stale


@contextmanager
def torch_settings(training: Training, device: torch.device) -> Iterator[None]:
    """Whatever is set here, random state included, is put back afterwards."""
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    current_gpu = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with random_state.preserved(device), current_gpu:
        try:
            torch.set_num_threads(training.threads or threads)
            if training.deterministic:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                torch.use_deterministic_algorithms(True)
            yield
        finally:
            torch.set_num_threads(threads)
            if training.deterministic:
                torch.use_deterministic_algorithms(deterministic)
