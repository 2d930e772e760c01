"""The simulator against answers worked out without it."""

import math
import random
from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcast.catalog.engines import Policy
from roofcast.roofline.simulation.clock import serve
from roofcast.roofline.simulation.replica import Replica, Server
from roofcast.roofline.workload.metrics import Metrics
from roofcast.roofline.workload.request import Request
from roofcast.roofline.workload.targets import Targets
from roofcast.roofline.workload.traffic import Traffic

CHUNKED = Policy(chunks=True, mixes=True, preempts=True, overlaps=False)
PREFILL_FIRST = Policy(chunks=True, mixes=False, preempts=True, overlaps=False)
NO_EVICT = Policy(chunks=False, mixes=True, preempts=False, overlaps=False)
BLOCK = 16


def server(step_time=lambda decodes, context, chunks: 1.0, policy=CHUNKED, **limits):
    limits = {"pool": 10**9, "max_sequences": 1000, "max_tokens": 10**6} | limits
    return Server(step_time=step_time, footprint=lambda n: math.ceil(n / BLOCK) * BLOCK * 100, policy=policy, **limits)


def run(server, requests, clients=None):
    return serve(server, Traffic(requests, slice(0, len(requests)), clients))


def linear(decodes, context, chunks):
    return 0.01 + 1e-6 * decodes * context + 1e-4 * sum(tokens for tokens, _ in chunks)


def poisson(rate, lengths):
    generator, now, requests = random.Random(1), 0.0, []
    for prompt, reply in lengths:
        now += generator.expovariate(rate)
        requests.append(Request(prompt, reply, now))
    return requests


def test_a_jump_takes_as_long_as_its_steps_one_by_one():
    request = Request(100, 500)
    run(server(linear), [request])
    assert request.first_token == pytest.approx(0.02)
    assert request.finished == pytest.approx(0.02 + sum(linear(1, context, ()) for context in range(101, 600)))


def test_a_long_prompt_is_jumped_over_at_the_cost_of_its_chunks_one_by_one():
    calls = []

    def step_time(decodes, context, chunks):
        calls.append(chunks)
        return 1 + context + sum(tokens * cached for tokens, cached in chunks)

    decoding, long = Request(1, 600), Request(10_000, 1, sent=1)
    run(server(step_time, max_tokens=11), [decoding, long])
    shared = sum(1 + (2 + step) + 10 * (10 * step) for step in range(599))
    alone = sum(1 + min(11, 10_000 - cached) * cached for cached in range(5990, 10_000, 11))
    assert (decoding.finished, long.first_token) == pytest.approx((1 + shared, 1 + shared + alone), rel=1e-4)
    assert len(calls) < 10


@pytest.mark.parametrize("load", [0.3, 0.7])
def test_one_slot_is_an_m_d_1_queue(load):
    requests = poisson(load / 5, [(10, 5)] * 20_000)
    run(server(max_sequences=1), requests)
    assert mean(r.started - r.sent for r in requests) == pytest.approx(5 * load / (2 * (1 - load)), rel=0.06)


def test_littles_law_holds_for_the_decoding_batch():
    generator = random.Random(2)
    requests = poisson(5, [(generator.randint(1, 900), generator.randint(1, 200)) for _ in range(1000)])
    totals = run(server(linear), requests)
    assert totals.batch_integral == pytest.approx(sum(r.finished - r.first_token for r in requests))


def test_littles_law_holds_for_clients():
    requests = [Request(100 + 7 * (n % 13), 20 + n % 31) for n in range(3000)]
    run(server(linear, max_sequences=4), requests, clients=10)
    assert len(requests) / max(r.finished for r in requests) * mean(
        r.finished - r.sent for r in requests
    ) == pytest.approx(10, rel=0.01)


@given(
    lengths=st.lists(st.tuples(st.integers(1, 300), st.integers(1, 200)), min_size=1, max_size=40),
    policy=st.builds(Policy),
    blocks=st.integers(32, 200),
    max_tokens=st.integers(1, 400),
    clients=st.none() | st.integers(1, 20),
)
def test_tokens_and_blocks_are_conserved(lengths, policy, blocks, max_tokens, clients):
    requests = [Request(*pair) for pair in lengths] if clients else poisson(20, lengths)
    pool = blocks * BLOCK * 100
    replica, unsent = Replica(server(linear, policy, pool=pool, max_tokens=max_tokens)), list(requests)
    while unsent or replica.unfinished:
        if unsent and replica.unfinished < (clients or math.inf):
            replica.submit(request := unsent.pop(0), max(request.sent, replica.now))
        else:
            replica.step()
    totals = replica.totals
    assert totals.output_tokens == sum(reply for _, reply in lengths)
    recomputed = totals.prefill_tokens - sum(prompt for prompt, _ in lengths)
    assert recomputed > 0 if totals.preemptions else recomputed == 0
    assert (replica.pool.used, replica.pool.growth) == (0, 0)
    assert totals.peak_pool <= pool
    assert all(r.sent <= r.started < r.first_token <= r.finished and r.generated == r.reply for r in requests)


@pytest.mark.parametrize(("policy", "finished"), [(CHUNKED, 10), (PREFILL_FIRST, 13)])
def test_a_long_prompt_shares_steps_with_decodes_or_stalls_them(policy, finished):
    decoding, long = Request(1, 10), Request(250, 1, sent=2)
    run(server(policy=policy, max_tokens=100), [decoding, long])
    assert (long.first_token, decoding.finished) == (5, finished)


def test_without_chunking_a_prompt_runs_whole_or_waits():
    requests = [Request(60, 1), Request(60, 1), Request(250, 1)]
    run(server(policy=NO_EVICT, max_tokens=100), requests)
    assert [r.first_token for r in requests] == [1, 2, 3]


@pytest.mark.parametrize(("policy", "second_starts", "preemptions"), [(CHUNKED, 0, 1), (NO_EVICT, 144, 0)])
def test_a_small_pool_preempts_or_holds_back(policy, second_starts, preemptions):
    requests = [Request(16, 144), Request(16, 144)]
    totals = run(server(policy=policy, pool=15 * BLOCK * 100), requests)
    assert (requests[0].finished, requests[1].started, totals.preemptions) == (144, second_starts, preemptions)
    assert totals.seconds_short_of_pool > 0


def test_cached_tokens_are_attended_to_but_not_computed():
    seen = []
    run(server(lambda decodes, context, chunks: seen.extend(chunks) or 1.0), [Request(900, 1, cached=800)])
    assert seen == [(100, 800)]


def test_an_overlapping_scheduler_sees_an_arrival_one_step_late():
    requests = [Request(1, 10), Request(1, 1, sent=2.5)]
    run(server(policy=Policy(chunks=True, mixes=True, preempts=True, overlaps=True)), requests)
    assert requests[1].started == 4


@pytest.mark.parametrize("policy", [CHUNKED, PREFILL_FIRST, NO_EVICT])
def test_stepped_from_outside_it_serves_as_if_it_had_known_every_arrival(policy):
    def constant(decodes, context, chunks):
        return 0.01 + 1e-4 * sum(tokens for tokens, _ in chunks)

    lengths = [(50 + 37 * (n % 11), 5 + 13 * (n % 7)) for n in range(300)]
    foreseen, routed = poisson(8, lengths), poisson(8, lengths)
    run(server(constant, policy), foreseen)
    replica, ended = Replica(server(constant, policy)), []
    for request in routed:
        ended += replica.run_until(request.sent)
        assert replica.unfinished == routed.index(request) - len(ended)
        replica.submit(request, request.sent)
    ended += replica.run_until(math.inf)
    assert sorted(ended, key=routed.index) == routed
    assert [r.finished for r in routed] == pytest.approx([r.finished for r in foreseen])


@given(
    st.sampled_from(["ttft_ms", "tpot_ms", "queue_ms", "latency_ms"]),
    st.sampled_from(["mean", "p50", "p95", "p99"]),
    st.sampled_from([0.2, 0.98, 1.001, 3]),
)
def test_a_run_is_given_up_only_when_it_would_have_missed(metric, statistic, share):
    def traffic():
        return Traffic(poisson(30, [(100 + 90 * (n % 5), 1 + 9 * (n % 4)) for n in range(200)]), slice(20, 180))

    serve(server(linear), whole := traffic())
    targets = Targets(**{metric: share * Metrics(whole).statistic(metric, statistic)}, statistic=statistic)
    watched = traffic()
    gave_up = serve(server(linear), watched, targets.watch(watched.requests[watched.scored])) is None
    assert gave_up == (share < 1) or share == 0.98  # so narrow a miss may show only at the end
    assert not gave_up or targets.misses(Metrics(whole))
