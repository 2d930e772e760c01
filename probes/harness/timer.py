"""The one timer. On a GPU it replays calls in a CUDA graph, so that launching from Python is not what is timed."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch

from .case import Call
from .host import HOST

ROUND_SECONDS = 1e-3  # long beside the few microseconds between replays
BURST_SECONDS = 0.01
SETTLING_SHARE = 1 / 3  # of a sustained run: the time for clocks to fall to what the power limit allows

_LONGEST_REST = 0.05
_FEWEST_ROUNDS = 3
_MOST_CALLS = 512
_HOST_BURST_SECONDS = 0.05

Rounds = Callable[[int], list[float]]  # runs so many rounds, and gives the seconds of each


@dataclass(frozen=True)
class Timed:
    samples: list[float]  # seconds a call

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range over the median."""
        low, middle, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / middle


@dataclass(frozen=True)
class Loop:
    """A round of `calls` calls, warmed up and ready to repeat."""

    rounds: Rounds
    calls: int
    round_seconds: float
    burst_seconds: float
    output: Callable[[], object]  # of the last call in the latest round

    def run(self, rounds: int) -> Timed:
        return Timed([seconds / self.calls for seconds in self.rounds(rounds)])

    def burst(self) -> Timed:
        """Over before the power limit bites."""
        return self._run_for(self.burst_seconds)

    def sustained(self, seconds: float) -> Timed:
        samples = self._run_for(seconds).samples
        return Timed(samples[int(len(samples) * SETTLING_SHARE) :])

    def _run_for(self, seconds: float) -> Timed:
        return self.run(max(_FEWEST_ROUNDS, math.ceil(seconds / self.round_seconds)))


@dataclass
class _Round:
    """Once this has been captured in a graph, `output` is where every replay's last call writes."""

    calls: Sequence[Call]
    output: object = None

    def __call__(self) -> None:
        self.output = None  # so that its memory is used again
        for call in self.calls[:-1]:
            call()
        self.output = self.calls[-1]()


class Timer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._graph: torch.cuda.CUDAGraph | None = None  # the latest, whose memory pool the next one reuses

    def loop(self, calls: Sequence[Call], *, eager: bool = False, laps: int | None = None) -> Loop:
        """A round makes `laps` passes over `calls`: by default, enough to last about ROUND_SECONDS."""
        calls[0]()  # compiling, and whatever else happens only once
        if laps:
            return self._loop(list(calls) * laps, eager)
        loop = self._loop(calls, eager)
        while loop.round_seconds < ROUND_SECONDS / 2 and loop.calls < _MOST_CALLS:
            wanted = min(loop.calls * ROUND_SECONDS / loop.round_seconds, _MOST_CALLS)
            loop = self._loop(list(calls) * math.ceil(wanted / len(calls)), eager)
        return loop

    def rest(self, loop: Loop) -> None:
        """Idle for as long as a burst and its warm-up work, so that bursts do not add up to a sustained run."""
        if self._stream is not None:
            HOST.sleep(min(max(loop.burst_seconds, 2 * _FEWEST_ROUNDS * loop.round_seconds), _LONGEST_REST))

    def release(self) -> None:
        """Give back the memory that graphs and torch's allocator hold."""
        self._graph = None
        if self._stream is not None:
            torch.cuda.empty_cache()

    def _loop(self, sequence: Sequence[Call], eager: bool) -> Loop:
        one_round = _Round(sequence)
        if eager or self._stream is None:
            rounds, burst_seconds = partial(self._host_rounds, one_round), _HOST_BURST_SECONDS
        else:
            rounds, burst_seconds = partial(_replay, self._capture(one_round)), BURST_SECONDS
        return Loop(rounds, len(sequence), rounds(1)[0], burst_seconds, lambda: one_round.output)

    def _capture(self, one_round: _Round) -> torch.cuda.CUDAGraph:
        """Without `torch.cuda.graph`, whose emptying of the allocator's cache would take longer than most timings."""
        assert self._stream is not None
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._stream):
            one_round.calls[0]()  # cuBLAS takes a workspace for each stream, which must not come from the graph's pool
            graph.capture_begin(self._graph.pool() if self._graph else None, capture_error_mode="thread_local")
            try:
                one_round()
            finally:
                graph.capture_end()
        self._stream.synchronize()
        self._graph = graph
        return graph

    def _host_rounds(self, one_round: _Round, rounds: int) -> list[float]:
        marks = [self._now()]
        for _ in range(rounds):
            one_round()
            marks.append(self._now())
        return [end - start for start, end in pairwise(marks)]

    def _now(self) -> float:
        if self._stream is not None:
            torch.cuda.synchronize(self.device)
        return HOST.now()


def _replay(graph: torch.cuda.CUDAGraph, rounds: int) -> list[float]:
    """The first replay is not timed. It keeps the card busy while the host queues the rest."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]  # type: ignore[no-untyped-call]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(marks)]
