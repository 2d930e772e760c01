"""The search for a number of replicas, against a simulator whose latencies follow a formula."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies as st

from roofcast.roofline.api import Targets, Workload
from roofcast.roofline.forecast.simulator import FleetSimulator
from roofcast.roofline.schema.job import MAX_REPLICAS
from roofcast.roofline.search.replica_count import ReplicaSizer, galloping_search

CAPACITY = 10  # requests a second


def queueing(rate, samples):
    """TTFT in milliseconds on one replica, as in M/M/1."""
    return 1e3 / (CAPACITY - rate) if rate < CAPACITY else math.inf


class FakeSimulator(FleetSimulator):
    """It keeps the real choice of when to sample again. Its standard error is `noise` on one sample."""

    def __init__(self, ttft, noise):
        super().__init__(None, 0, "least-busy")
        self.ttft, self.noise, self.runs = ttft, noise, []
        self.run_unloaded = lambda workload: self._result(0, 1)

    def max_throughput_uncached(self, workload):
        return CAPACITY

    def _add_sample(self, workload, replicas, headroom, targets=None):
        before = self._results.get(key := (workload, replicas, headroom))
        self.runs.append(replicas)
        self._results[key] = self._result(workload.rate * headroom / replicas, len(before.samples) + 1 if before else 1)

    def _result(self, rate, samples):
        statistic, error = self.ttft(rate, samples), self.noise / samples
        return SimpleNamespace(
            samples=[None] * samples, statistic=lambda *_: statistic, standard_error=lambda *_: error
        )


def sizer(rate, ttft_ms=None, headroom=1.0, ttft=queueing, noise=0.0, **traffic):
    replica = SimpleNamespace(
        simulator=FakeSimulator(ttft, noise),
        upstream=(),
        estimate=lambda *_: SimpleNamespace(max_rate=1.2 * CAPACITY),
        conversations_kept=lambda workload: 100,
    )
    return ReplicaSizer(replica, Workload(rate=rate, **traffic), Targets(ttft_ms=ttft_ms), headroom)


@given(st.integers(1, 300), st.integers(1, 400), st.integers(1, 50), st.integers(50, 400))
def test_galloping_finds_the_threshold_from_any_start(threshold, start, least, most):
    found = galloping_search(lambda n: n >= threshold, min(max(start, least), most), least, most)
    assert found == (max(threshold, least) if threshold <= most else None)


@given(st.integers(1, 100_000), st.sampled_from([1, 1.5]), st.booleans())
def test_the_count_is_the_one_that_the_formula_gives(rate, headroom, confirm):
    search = sizer(rate + 0.5, ttft_ms=250, headroom=headroom)  # which is met at up to 6 requests a second
    assert search.min_replicas(1, MAX_REPLICAS, confirm=confirm) == math.ceil((rate + 0.5) * headroom / 6)
    assert len(search.replica.simulator.runs) <= 12 + 2 * math.log2(rate)


@pytest.mark.parametrize(
    ("options", "replicas", "cause"),
    [({}, 10, "capacity"), ({"ttft_ms": 250}, 16, "p95 TTFT"), ({"conversations": 3000}, 30, "conversations")],
)
def test_one_replica_fewer_violates_what_sets_the_count(options, replicas, cause):
    search = sizer(95, **options)
    assert search.min_replicas(1, MAX_REPLICAS) == replicas
    assert (search.violation(replicas), search.violation(replicas - 1)) == (None, cause)


def test_a_lucky_first_sample_is_overturned_only_where_the_call_is_close():
    def lucky(rate, samples):
        return queueing(rate, samples) - (30 if samples == 1 else 0)

    search = sizer(95, ttft_ms=250, ttft=lucky, noise=5)
    assert (search.min_replicas(1, 100), search.min_replicas(1, 100, confirm=True)) == (15, 16)
    assert search.violation(40) is None
    assert search.replica.simulator.runs.count(40) == 1


def test_a_fleet_must_hold_at_its_own_rate_as_well_as_with_headroom():
    def worse_when_light(rate, samples):
        return 400 if 4 < rate < 5 else queueing(rate, samples)

    search = sizer(40.5, ttft_ms=250, headroom=1.3, ttft=worse_when_light)
    assert [search.min_replicas(9, 20, confirm=confirm) for confirm in (False, True)] == [9, 14]


def test_a_target_that_an_idle_replica_misses_ends_the_search_at_once():
    search = sizer(95, ttft_ms=50)
    assert (search.min_replicas(1, MAX_REPLICAS), len(search.replica.simulator.runs)) == (None, 1)


def test_a_limit_that_the_estimate_is_sure_of_needs_no_simulation():
    search = sizer(1000, ttft_ms=250)
    assert (search.min_replicas(1, 20), search.replica.simulator.runs) == (None, [])
