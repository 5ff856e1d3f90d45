"""Records a function as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch

from streamrun.engine.fast.eligibility import NotReplayable
from streamrun.graph.random_state import device_generator


class CudaRecorder:
    most_recordings = 64

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], Any]) -> Any:
        """Libraries set up their workspace for each stream on first use, which they cannot do while it is captured."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = function()
        torch.cuda.current_stream().wait_stream(self.stream)
        return result

    def has_room_for(self, size: int) -> bool:
        """Whether so many more bytes fit, beside the graph's own copy of a step's activations."""
        free, _total = torch.cuda.mem_get_info(self.device)
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        one_step = torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(self.device)
        return size + 2 * one_step <= 0.8 * (free + cached)

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Returns what replays the function, and its result, which each replay overwrites."""
        graph = torch.cuda.CUDAGraph()
        generator = device_generator(self.device)
        unrecorded = generator.clone_state()
        try:
            # Where ending a capture fails, torch stays on its stream. The outer context goes back.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                # Other threads write checkpoints and prefetch meanwhile.
                torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
            ):
                result = function()
        except Exception as error:
            generator.graphsafe_set_state(unrecorded)  # one that is left capturing refuses every later draw
            raise NotReplayable(f"recording it failed ({_first_cause(error)})") from None
        return graph.replay, result


def _first_cause(error: BaseException) -> str:
    """Ending a capture that has failed raises too, with a text that says nothing."""
    while error.__context__:
        error = error.__context__
    return str(error).strip().partition("\n")[0]
