"""One benchmark of a server: its load, its result, and what it says of the set-up."""

from typing import Any

import msgspec

from ..engines.fit_store import Means
from ..workload.workload import Workload

BENCH_KEY = "roofcast"


class BenchNotes(msgspec.Struct, frozen=True, kw_only=True):
    """What `roofcast bench` adds, under BENCH_KEY, to a result in the form of vLLM's. MeasuredRun explains them."""

    name: str
    is_held_out: bool = False
    flaws: tuple[str, ...] = ()
    preemptions: int = 0
    untuned: tuple[str, ...] = ()


class MeasuredRun(msgspec.Struct, frozen=True):
    """`server` holds whatever the file says of the set-up: `model`, `gpu` and fields of Setup."""

    workload: Workload
    measured: Means
    server: dict[str, Any]
    unmodelled: tuple[str, ...] = ()  # what the server did that no forecast allows for
    failed: int = 0  # requests
    assumed: tuple[str, ...] = ()  # sentences on what the file left to be inferred
    is_from_bench: bool = False  # then the server was warm, its prompts needed no tokenising, and the rest is known
    is_held_out: bool = False  # it tests a fit, and is no part of it
    flaws: tuple[str, ...] = ()  # each of which makes it no measure of the server
    preemptions: int = 0
    untuned: tuple[str, ...] = ()  # kernels for which the server's log says that it has no tuned settings
