import itertools

import pytest
import torch

from roofcast.probes.harness.host import HOST
from roofcast.probes.harness.timer import ROUND_SECONDS, Timed, Timer


class Work:
    """Calls that take scripted times on a clock of their own."""

    def __init__(self, monkeypatch, durations):
        self.now, self.durations, self.order = 0.0, iter(durations), []
        monkeypatch.setattr(HOST, "now", lambda: self.now)

    def call(self, name):
        def run():
            self.order.append(name)
            self.now += next(self.durations)

        return run


def test_median_and_spread_ignore_an_outlier():
    timed = Timed([10, 9, 11, 10, 500])
    assert (timed.seconds, timed.spread) == (10, pytest.approx(0.1))


def test_the_first_call_is_not_timed(monkeypatch):
    work = Work(monkeypatch, itertools.chain([30.0], itertools.repeat(0.002)))
    samples = Timer(torch.device("cpu")).loop([work.call("a")]).burst().samples
    assert samples == pytest.approx([0.002] * len(samples))


def test_short_calls_are_repeated_in_turn_until_a_round_is_long(monkeypatch):
    work = Work(monkeypatch, itertools.repeat(1e-5))
    loop = Timer(torch.device("cpu")).loop([work.call(name) for name in "abc"])
    work.order.clear()
    assert loop.run(1).seconds == pytest.approx(1e-5)
    assert loop.round_seconds >= ROUND_SECONDS / 2
    assert "".join(work.order) == "abc" * (loop.calls // 3)


def test_sustained_speed_leaves_out_the_fast_start(monkeypatch):
    work = Work(monkeypatch, itertools.chain([0.01] * 12, itertools.repeat(0.02)))
    samples = Timer(torch.device("cpu")).loop([work.call("a")]).sustained(0.3).samples
    assert samples == pytest.approx([0.02] * len(samples))


@pytest.mark.gpu
def test_a_graph_replays_every_call_and_agrees_with_the_host_clock():
    counters = torch.zeros(3, 2**26, device="cuda")
    calls = [lambda counter=counter: counter.add_(1) for counter in counters]
    clock = Timer(torch.device("cuda", 0))
    loop = clock.loop(calls)
    counters.zero_()
    replayed = loop.run(5)
    assert counters[:, 0].tolist() == [6 * loop.calls / 3] * 3  # one more replay leads the timed ones
    assert replayed.seconds == pytest.approx(clock.loop(calls, eager=True, laps=20).burst().seconds, rel=0.3)
