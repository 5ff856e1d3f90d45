"""What stands in for the functions and classes of `torch.cuda`."""

import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

from tests.pretend_gpu.device import CUDA
from tests.pretend_gpu.graph import Graph


def replacements(gpu):
    return _device(gpu) | _memory(gpu) | _random_numbers(gpu) | _streams_and_graphs(gpu)


def _do_nothing(*args, **kwargs):
    pass


def _returning(value):
    return lambda *args, **kwargs: value


def _device(gpu):
    class Device(nullcontext):
        """There is only one to choose."""

    properties = SimpleNamespace(name="Pretend GPU", major=9, minor=0, total_memory=gpu.total_memory)
    return {
        "is_available": _returning(True),
        "is_bf16_supported": _returning(True),
        "device_count": _returning(1),
        "current_device": _returning(0),
        "set_device": _do_nothing,
        "init": _do_nothing,
        "_initialized": True,
        "device": Device,
        "get_device_name": _returning(properties.name),
        "get_device_capability": _returning((properties.major, properties.minor)),
        "get_device_properties": _returning(properties),
    }


def _memory(gpu):
    def used(device=None):
        return gpu.total_memory - gpu.free_memory

    return {
        "mem_get_info": lambda device=None: (gpu.free_memory, gpu.total_memory),
        "memory_allocated": used,
        "memory_reserved": used,
        "max_memory_allocated": used,
        "max_memory_reserved": used,
        "reset_peak_memory_stats": _do_nothing,
        "empty_cache": _do_nothing,
    }


def _random_numbers(gpu):
    def manual_seed(seed):
        gpu.refuse_in_capture("seeding")
        gpu.generator.manual_seed(seed)

    def set_rng_state(state, device=None):
        gpu.refuse_in_capture("setting the random state")
        gpu.generator.set_state(state)

    return {
        "default_generators": (gpu.generator,),
        "manual_seed": manual_seed,
        "manual_seed_all": manual_seed,
        "initial_seed": gpu.generator.initial_seed,
        "get_rng_state": lambda device=None: gpu.generator.get_state(),
        "set_rng_state": set_rng_state,
        "get_rng_state_all": lambda: [gpu.generator.get_state()],
        "set_rng_state_all": lambda states: set_rng_state(*states),
    }


def _streams_and_graphs(gpu):
    def synchronize(device=None):
        gpu.read_back("synchronize")

    def is_capturing():
        return gpu.thread.capture is not None

    class Event:
        __init__ = wait = _do_nothing
        query = _returning(True)

        def record(self, stream=None):
            self.seconds = time.perf_counter()

        def elapsed_time(self, end):
            return 1000 * (end.seconds - self.seconds)

        def synchronize(self):
            synchronize()

    class Stream:
        device, device_index = CUDA, CUDA.index
        __init__ = wait_stream = wait_event = _do_nothing
        query = _returning(True)

        def record_event(self, event=None):
            event = event or Event()
            event.record(self)
            return event

        def is_capturing(self):
            return is_capturing()

        def synchronize(self):
            synchronize()

    class CUDAGraph(Graph):
        def __init__(self, keep_graph=False):
            super().__init__(gpu)

    default_stream = Stream()

    def use_stream(stream):
        if stream is None:
            return nullcontext()
        return gpu.thread.using(stream=None if stream is default_stream else stream)

    @contextmanager
    def capture(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        with use_stream(stream or Stream()):
            cuda_graph.capture_begin(pool, capture_error_mode)
            try:
                yield
            finally:
                cuda_graph.capture_end()

    return {
        "Event": Event,
        "Stream": Stream,
        "stream": use_stream,
        "default_stream": _returning(default_stream),
        "current_stream": lambda device=None: gpu.thread.stream or default_stream,
        "synchronize": synchronize,
        "CUDAGraph": CUDAGraph,
        "graph": capture,
        "graph_pool_handle": _returning((0, 1)),
        "is_current_stream_capturing": is_capturing,
    }
