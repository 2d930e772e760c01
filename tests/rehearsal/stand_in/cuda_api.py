"""`torch.cuda` for the stand-in card: its properties, streams, events and graphs."""

import warnings
from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace

import torch

# From NVIDIA's table of minor version compatibility.
FIRST_DRIVER = {"12": 525, "13": 580}


def install(card):
    gpu = card.gpu
    major, minor = gpu.compute_capability
    properties = SimpleNamespace(
        name=gpu.names[0],
        major=major,
        minor=minor,
        multi_processor_count=gpu.sm_count,
        total_memory=gpu.memory_bytes,
        L2_cache_size=gpu.l2_bytes,
        uuid="stand-in",
    )

    def is_available():
        if card.cuda and int(card.driver.partition(".")[0]) < FIRST_DRIVER[card.cuda.partition(".")[0]]:
            warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=2)
            return False
        return card.cuda is not None

    def synchronize(*_):
        card.wait_for_host("synchronize")

    class Graph:
        seconds = 0.0

        def capture_begin(self, pool=None, capture_error_mode="global"):
            card.graph = self

        def capture_end(self):
            card.graph = None

        def pool(self):
            return 0, 1

        def replay(self):
            card.spend(self.seconds)

    class Event:
        def __init__(self, enable_timing=False):
            self.synchronize = synchronize

        def record(self):
            self.seconds = card.now()

        def elapsed_time(self, end):
            return 1e3 * (end.seconds - self.seconds)

    import_module("torch._dynamo")  # dispatch modes import it, and it inspects the real torch.cuda as it loads
    torch.version.cuda = card.cuda
    vars(torch.cuda).update(
        is_available=is_available,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_properties=lambda device=None: properties,
        get_device_name=lambda device=None: properties.name,
        get_device_capability=lambda device=None: (major, minor),
        mem_get_info=lambda device=None: (card.free_bytes, gpu.memory_bytes),
        synchronize=synchronize,
        Stream=lambda device=None: SimpleNamespace(synchronize=synchronize),
        stream=nullcontext,
        Event=Event,
        CUDAGraph=Graph,
        **dict.fromkeys(("_lazy_init", "set_device", "empty_cache"), lambda *_: None),
    )
