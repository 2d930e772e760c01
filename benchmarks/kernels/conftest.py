"""Times probe cases with the probes' own timer, and ends with each kernel's speed against its peer's."""

import math
import statistics
from collections import defaultdict

import pytest
import torch

from roofcast.kernels.providers import TRITON
from roofcast.probes.harness.measure import Rig

# For each contest, provider and operation, the seconds.
RESULTS = defaultdict(lambda: defaultdict(dict))


class DeviceClock:
    """pytest-benchmark reads a clock around each round. This one advances by what the card measured."""

    now = 0.0

    def __call__(self):
        return self.now

    def advance(self, samples):
        self.now += next(samples)


CLOCK = DeviceClock()


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.benchmark(timer=CLOCK))


@pytest.fixture(scope="session")
def rig():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")
    return Rig.on(torch.device("cuda", 0))


@pytest.fixture
def race(benchmark, rig):
    def run(contest, op, impl, prepare):
        trial = prepare(rig.bench)
        assert trial.error() <= trial.tolerance
        loop = rig.timer.loop(trial.calls)
        trial.reset(loop.output())
        rig.timer.rest(loop)
        timed = loop.burst()
        assert trial.error_of(loop.output()) <= trial.tolerance
        benchmark.group = contest
        benchmark.extra_info.update(gb_s=op.traffic / timed.seconds / 1e9, tflop_s=op.flops / timed.seconds / 1e12)
        benchmark.pedantic(CLOCK.advance, (iter(timed.samples),), rounds=len(timed.samples))
        RESULTS[contest][impl][op] = timed.seconds

    return run


def pytest_terminal_summary(terminalreporter):
    if RESULTS:
        terminalreporter.section("our best rates; each peer's time over ours: geometric mean, worst and best shape")
    for contest, providers in RESULTS.items():
        if not (ours := providers.get(TRITON)):
            continue
        bandwidth = max(op.traffic / seconds for op, seconds in ours.items()) / 1e9
        rate = max(op.flops / seconds for op, seconds in ours.items()) / 1e12
        terminalreporter.line(f"{contest:<44}{bandwidth:7,.0f} GB/s{rate:7,.0f} TFLOP/s")
        peers = {impl: times for impl, times in providers.items() if impl != TRITON}
        if len(peers) > 1:
            best = {op: min(times.get(op, math.inf) for times in peers.values()) for op in set().union(*peers.values())}
            peers["the fastest peer on each shape"] = best
        for impl, times in peers.items():
            if ratios := [times[op] / seconds for op, seconds in ours.items() if op in times]:
                mean = statistics.geometric_mean(ratios)
                terminalreporter.line(
                    f"  {impl:<42}{mean:7.3f}{min(ratios):6.2f}{max(ratios):6.2f}{len(ratios):4} shapes"
                )
