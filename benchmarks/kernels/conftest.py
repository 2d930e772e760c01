"""Times probe cases with the probes' own timer, and ends with each kernel's speed against its peer's."""

import statistics
from collections import defaultdict

import pytest
import torch

from roofcast.probes.harness.measure import Rig

# For each contest and operation, the seconds of ours and of the peer.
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
        rig.timer.rest(loop)
        timed = loop.burst()
        benchmark.group = contest
        benchmark.extra_info.update(gb_s=op.traffic / timed.seconds / 1e9, tflop_s=op.flops / timed.seconds / 1e12)
        benchmark.pedantic(CLOCK.advance, (iter(timed.samples),), rounds=len(timed.samples))
        RESULTS[contest][op]["ours" if impl == "triton" else "peer"] = timed.seconds

    return run


def pytest_terminal_summary(terminalreporter):
    if RESULTS:
        terminalreporter.section("the peer's time over ours: geometric mean, worst and best shape; our best rates")
    for contest, ops in RESULTS.items():
        ours = {op: times["ours"] for op, times in ops.items() if "ours" in times}
        ratios = [ops[op]["peer"] / seconds for op, seconds in ours.items() if "peer" in ops[op]]
        line = f"{contest:<40}"
        if ratios:
            line += (
                f"{statistics.geometric_mean(ratios):6.3f}{min(ratios):6.2f}{max(ratios):6.2f}{len(ratios):4} shapes"
            )
        if ours:
            line += f"{max(op.traffic / seconds for op, seconds in ours.items()) / 1e9:7,.0f} GB/s"
            line += f"{max(op.flops / seconds for op, seconds in ours.items()) / 1e12:7,.0f} TFLOP/s"
        terminalreporter.line(line)
