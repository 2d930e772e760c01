"""The simulator against answers worked out without it."""

import random
from statistics import mean

import pytest
from hypothesis import given, strategies as st
from servers import CHUNKED, NO_EVICT, PREFILL_FIRST, linear, poisson, run, server

from roofcast.catalog.engines import Policy
from roofcast.roofline.simulation.event_loop import EventLoop
from roofcast.roofline.workload.arrivals import Traffic
from roofcast.roofline.workload.metrics import Metrics
from roofcast.roofline.workload.request import Request
from roofcast.roofline.workload.slo import Targets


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
    stats = run(server(linear), requests).stats
    assert stats.batch_integral == pytest.approx(sum(r.finished - r.first_token for r in requests))


def test_littles_law_holds_for_clients():
    requests = [Request(100 + 7 * (n % 13), 20 + n % 31) for n in range(3000)]
    run(server(linear, max_sequences=4), requests, clients=10)
    assert len(requests) / max(r.finished for r in requests) * mean(
        r.finished - r.sent for r in requests
    ) == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize(("policy", "finished"), [(CHUNKED, 10), (PREFILL_FIRST, 13)])
def test_a_long_prompt_shares_steps_with_decodes_or_stalls_them(policy, finished):
    decoding, long = Request(1, 10), Request(250, 1, sent=2)
    run(server(policy=policy, max_tokens=100), [decoding, long])
    assert (long.first_token, decoding.finished) == (5, finished)


def test_without_chunking_a_prompt_runs_whole_or_waits():
    requests = [Request(60, 1), Request(60, 1), Request(250, 1)]
    run(server(policy=NO_EVICT, max_tokens=100), requests)
    assert [r.first_token for r in requests] == [1, 2, 3]


@pytest.mark.parametrize(
    ("policy", "is_benchmark", "second_starts", "preemptions"),
    [(CHUNKED, True, 0, 1), (NO_EVICT, False, 145, 0), (PREFILL_FIRST, True, 145, 0)],
)
def test_a_small_pool_preempts_or_holds_back(policy, is_benchmark, second_starts, preemptions):
    requests = [Request(16, 145), Request(16, 145)]
    stats = run(server(policy=policy, blocks=15), requests, is_benchmark=is_benchmark).stats
    assert (requests[0].finished, requests[1].started, stats.preemptions) == (145, second_starts, preemptions)
    assert stats.seconds_short_of_pool > 0


@pytest.mark.parametrize(("blocks", "starts_at_once"), [(172, True), (171, False)])
def test_sglang_first_charges_running_requests_70_percent_of_their_replies(blocks, starts_at_once):
    requests = [Request(16, 1601), Request(16, 1601)]  # a block of prompt and 100 of reply each
    run(server(policy=PREFILL_FIRST, blocks=blocks), requests)
    assert (requests[1].started == 0) == starts_at_once


@pytest.mark.parametrize(("arrives", "waits"), [(100, True), (700, False)])
def test_sglang_grows_bolder_over_600_steps(arrives, waits):
    requests = [Request(16, 3201), Request(16, 1601, sent=arrives)]
    run(server(policy=PREFILL_FIRST, blocks=205), requests)
    assert (requests[1].started > arrives) == waits


@pytest.mark.parametrize(("blocks", "starts_at_once"), [(514, True), (513, False)])
def test_sglang_counts_a_reply_up_to_4096_tokens(blocks, starts_at_once):
    requests = [Request(16, 8000), Request(16, 8000)]
    run(server(policy=PREFILL_FIRST, blocks=blocks), requests, is_benchmark=True)
    assert (requests[1].started == 0) == starts_at_once


def test_cached_tokens_are_attended_to_but_not_computed():
    seen = []
    run(server(lambda decodes, context, chunks: seen.extend(chunks) or 1.0), [Request(900, 1, known_hit=800)])
    assert seen == [(100, 800)]


def test_an_overlapping_scheduler_sees_an_arrival_one_step_late():
    requests = [Request(1, 10), Request(1, 1, sent=2.5)]
    run(server(policy=Policy(chunked_prefill=True, mixed_batches=True, async_scheduling=True)), requests)
    assert requests[1].started == 4


def test_an_arrival_ends_a_jump_at_the_next_step():
    requests = [Request(1, 1000), Request(1, 1, sent=500.5), Request(1, 1, sent=700)]
    run(server(), requests)
    assert [(r.started, r.finished) for r in requests] == [(0, 1000), (501, 502), (700, 701)]


@given(
    st.sampled_from(["ttft_ms", "tpot_ms", "queue_ms", "latency_ms"]),
    st.sampled_from(["mean", "p50", "p95", "p99"]),
    st.sampled_from([0.2, 0.98, 1.001, 3]),
)
def test_a_run_is_put_aside_only_when_it_would_have_missed_and_can_be_taken_up(metric, statistic, share):
    def traffic():
        return Traffic(poisson(30, [(100 + 90 * (n % 5), 1 + 9 * (n % 4)) for n in range(200)]), slice(0, 200))

    EventLoop(server(linear), whole := traffic()).run()
    targets = Targets(**{metric: share * Metrics(whole).statistic(metric, statistic)}, statistic=statistic)
    loop = EventLoop(server(linear), watched := traffic())
    gave_up = not loop.run(targets.watch(watched.requests))
    assert gave_up == (share < 1) or share == 0.98  # so narrow a miss may show only at the end
    assert not gave_up or targets.misses(Metrics(whole))
    assert loop.run()
    assert [r.finished for r in watched.requests] == [r.finished for r in whole.requests]


@pytest.mark.parametrize(("policy", "gaps"), [(CHUNKED, [1] * 8 + [5]), (PREFILL_FIRST, [1] * 8 + [6])])
def test_a_prompt_lengthens_one_gap_of_the_reply_that_it_interrupts(policy, gaps):
    """A step takes 1 s, or 5 s with a prompt. Where prompts run alone, the reply waits for that step and its own."""
    requests = [Request(16, 10), Request(16, 1, 7.5)]
    loop = run(server(lambda decodes, context, chunks: 5.0 if chunks else 1.0, policy), requests)
    assert sorted(Metrics(loop.traffic).milliseconds("itl_ms") / 1e3) == gaps
