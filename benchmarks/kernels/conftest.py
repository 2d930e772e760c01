"""Times probe cases with the probes' own timer, and ends with each kernel's speed against its peer's."""

import math
import os
import statistics
from collections import defaultdict

import pytest
import torch

from roofcast.kernels.providers import TRITON
from roofcast.kernels.toolchain import search_path
from roofcast.probes.harness.measure import Rig

# For each contest, provider and operation, the seconds.
RESULTS = defaultdict(lambda: defaultdict(dict))
ABSENT = {}  # a line for each peer that did not race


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
    os.environ["PATH"] = search_path()
    return Rig.on(torch.device("cuda", 0))


@pytest.fixture
def require(rig):
    """Skips a peer that this card cannot have. One that is only not installed fails, so that it is not overlooked."""

    def check(impl, support=None, missing=None):
        arch = rig.bench.chip.arch
        if support and (reason := support.why_not_offered(arch)):
            ABSENT[impl] = f"Not raced: {impl} ({reason})"
            pytest.skip(reason)
        if reason := support.why_unsupported(arch) if support else missing:
            ABSENT[impl] = f"Missing peer: {impl} ({reason})"
            pytest.fail(ABSENT[impl], pytrace=False)

    return check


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
    if ABSENT:
        terminalreporter.section("peers that did not race")
        terminalreporter.line("\n".join(ABSENT.values()))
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
