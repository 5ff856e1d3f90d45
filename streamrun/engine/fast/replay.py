"""Replays a recording for each batch layout: of the whole step as a CUDA graph, or of its gradients on a CPU."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from streamrun.loader.encoded_split import Layout

Fed = Sequence[tuple[Layout, list[Tensor]]]  # the batches that one step accumulates
Result = TypeVar("Result")


class NotRecorded(Exception):
    """The function has not run."""


class CudaRecorder:
    """The calls that need a GPU."""

    warm_ups = 2  # steps that a layout first takes as they stand. They are real steps, so nothing is trained twice.
    most_recordings = 64

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], Any]) -> Any:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = function()
        torch.cuda.current_stream().wait_stream(self.stream)
        return result

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Runs it once. Returns what replays it, and the tensors that each replay overwrites."""
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[self.stream.device_index]
        unrecorded = generator.clone_state()
        try:
            # Where ending a capture fails, torch stays on its stream. The outer context goes back.
            with torch.cuda.stream(torch.cuda.current_stream()):  # noqa: SIM117
                # Other threads write checkpoints and prefetch meanwhile.
                with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                    result = function()
        except Exception as error:
            generator.graphsafe_set_state(unrecorded)  # one that is left capturing refuses every later draw
            raise NotRecorded(error.__cause__ or error) from None
        graph.replay()
        return graph.replay, result


class _Recording(NamedTuple):
    replay: Callable[[], None]
    inputs: Fed
    result: Any


class Replayer(Generic[Result]):
    """Stands in for a function of some batches. What it returns is good until the next call."""

    def __init__(
        self, function: Callable[[Fed], Result], device: torch.device, recorder: Any, say: Callable[[str], None]
    ) -> None:
        self.function, self.device, self.recorder, self.say = function, device, recorder, say
        self.recordings: dict[Any, _Recording] = {}
        self.seen: Counter[Any] = Counter()
        self.gave_up = False

    def __call__(self, batches: Fed) -> Result:
        key = tuple(layout for layout, _ in batches)
        if not (recording := self.recordings.get(key)):
            result: Result = self._meet(key, on_device(batches, self.device, copy=True))
            return result
        for (_, slots), (_, tensors) in zip(recording.inputs, batches, strict=True):
            for slot, tensor in zip(slots, tensors, strict=True):
                slot.copy_(tensor, non_blocking=True)
        try:
            recording.replay()
        except Exception:
            self.function(recording.inputs)  # fails too, and within a component that the message can name
            raise
        result = recording.result
        return result

    def _meet(self, key: Any, inputs: Fed) -> Any:
        if self.gave_up or len(self.recordings) >= self.recorder.most_recordings:
            return self.function(inputs)
        self.seen[key] += 1
        if self.seen[key] <= self.recorder.warm_ups:
            return self.recorder.warm_up(lambda: self.function(inputs))
        try:
            replay, result = self.recorder.record(lambda: self.function(inputs))
        except NotRecorded as error:
            self.say(f"The step runs without a CUDA graph: recording it failed ({error}).")
            replay, result = None, self.function(inputs)
        if replay:
            self.recordings[key] = _Recording(replay, inputs, result)
        else:
            self.gave_up = True
            self.recordings.clear()  # on a GPU, they draw from the random state that has just been replaced
        return result


def on_device(batches: Fed, device: torch.device, copy: bool = False) -> Fed:
    return [(layout, [tensor.to(device, non_blocking=True, copy=copy) for tensor in fed]) for layout, fed in batches]
