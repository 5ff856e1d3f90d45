"""Replays the whole step as one CUDA graph for each batch layout."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from streamrun.engine.step import Fed, Step
from streamrun.graph.values import Loss

WARM_UP = 2  # steps that a layout first takes as they stand. They are real steps, so nothing is trained twice.
MAX_GRAPHS = 64


class CudaRecorder:
    """The calls that need a GPU."""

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
        """Records without running. Returns what replays it, and the tensors that each replay overwrites."""
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[self.stream.device_index]
        unrecorded = generator.clone_state()
        try:
            # Where ending a capture fails, torch stays on its stream. The outer context goes back.
            with torch.cuda.stream(torch.cuda.current_stream()):  # noqa: SIM117
                # Other threads write checkpoints and prefetch meanwhile.
                with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                    result = function()
        except Exception:
            generator.graphsafe_set_state(unrecorded)  # one that is left capturing refuses every later draw
            raise
        return graph.replay, result


class _Recording(NamedTuple):
    replay: Callable[[], None]
    inputs: Fed
    losses: dict[str, Loss]


class Replayer:
    """Stands in for a step. What it returns is good until the next call."""

    def __init__(self, step: Step, recorder: Any, say: Callable[[str], None]) -> None:
        self.step, self.recorder, self.say = step, recorder, say
        self.recordings: dict[Any, _Recording] = {}
        self.seen: Counter[Any] = Counter()
        self.gave_up = False
        step.store.bucketed = True
        step.optimizer.keep_rates_on_device()

    def __call__(self, batches: Fed) -> dict[str, Loss]:
        key = tuple(layout for layout, _ in batches)
        if recording := self.recordings.get(key):
            for (_, slots), (_, tensors) in zip(recording.inputs, batches, strict=True):
                for slot, tensor in zip(slots, tensors, strict=True):
                    slot.copy_(tensor, non_blocking=True)
        else:
            inputs = on_device(batches, self.step.store.graph.device, copy=True)
            if self.gave_up or len(self.recordings) >= MAX_GRAPHS:
                return self.step(inputs)
            self.seen[key] += 1
            if self.seen[key] <= WARM_UP:
                return self.recorder.warm_up(lambda: self.step(inputs))
            try:
                replay, losses = self.recorder.record(lambda: self.step(inputs))
            except Exception as error:
                self.gave_up = True
                self.recordings.clear()  # they draw from the random state that has just been replaced
                self.say(f"The step runs without a CUDA graph: recording it failed ({error.__cause__ or error}).")
                return self.step(inputs)
            recording = self.recordings[key] = _Recording(replay, inputs, losses)
        recording.replay()
        return recording.losses


def on_device(batches: Fed, device: torch.device, copy: bool = False) -> Fed:
    return [(layout, [tensor.to(device, non_blocking=True, copy=copy) for tensor in fed]) for layout, fed in batches]
