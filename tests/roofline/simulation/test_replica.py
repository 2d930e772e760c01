"""The simulator against answers worked out without it."""

import math
import random
from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcast.catalog.schedulers import Policy
from roofcast.roofline.simulation.replica import Request, Server, Simulation

CHUNKED = Policy(chunks=True, mixes=True, preempts=True, overlaps=False)
PREFILL_FIRST = Policy(chunks=True, mixes=False, preempts=True, overlaps=False)
NO_EVICT = Policy(chunks=False, mixes=True, preempts=False, overlaps=False)
BLOCK = 16


def server(step_time=lambda decodes, context, chunks: 1.0, policy=CHUNKED, **limits):
    limits = {"pool": 10**9, "max_sequences": 1000, "max_tokens": 10**6} | limits
    return Server(step_time=step_time, footprint=lambda n: math.ceil(n / BLOCK) * BLOCK * 100, policy=policy, **limits)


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
    Simulation(server(linear), [request]).run()
    assert request.first_token == pytest.approx(0.02)
    assert request.finished == pytest.approx(0.02 + sum(linear(1, context, ()) for context in range(101, 600)))


def test_a_long_prompt_is_jumped_over_at_the_cost_of_its_chunks_one_by_one():
    calls = []

    def step_time(decodes, context, chunks):
        calls.append(chunks)
        return 1 + context + sum(tokens * cached for tokens, cached in chunks)

    decoding, long = Request(1, 600), Request(10_000, 1, sent=1)
    Simulation(server(step_time, max_tokens=11), [decoding, long]).run()
    shared = sum(1 + (2 + step) + 10 * (10 * step) for step in range(599))
    alone = sum(1 + min(11, 10_000 - cached) * cached for cached in range(5990, 10_000, 11))
    assert (decoding.finished, long.first_token) == pytest.approx((1 + shared, 1 + shared + alone), rel=1e-4)
    assert len(calls) < 10


@pytest.mark.parametrize("load", [0.3, 0.7])
def test_one_slot_is_an_m_d_1_queue(load):
    requests = poisson(load / 5, [(10, 5)] * 20_000)
    Simulation(server(max_sequences=1), requests).run()
    assert mean(r.started - r.sent for r in requests) == pytest.approx(5 * load / (2 * (1 - load)), rel=0.06)


def test_littles_law_holds_for_the_decoding_batch():
    generator = random.Random(2)
    requests = poisson(5, [(generator.randint(1, 900), generator.randint(1, 200)) for _ in range(1000)])
    totals = Simulation(server(linear), requests).run()
    assert totals.batch_integral == pytest.approx(sum(r.finished - r.first_token for r in requests))


def test_littles_law_holds_for_clients():
    requests = [Request(100 + 7 * (n % 13), 20 + n % 31) for n in range(3000)]
    simulation = Simulation(server(linear, max_sequences=4), requests, clients=10)
    simulation.run()
    assert len(requests) / simulation.now * mean(r.finished - r.sent for r in requests) == pytest.approx(10, rel=0.01)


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
    simulation = Simulation(server(linear, policy, pool=pool, max_tokens=max_tokens), requests, clients)
    totals = simulation.run()
    assert totals.output_tokens == sum(reply for _, reply in lengths)
    recomputed = totals.prefill_tokens - sum(prompt for prompt, _ in lengths)
    assert recomputed > 0 if totals.preemptions else recomputed == 0
    assert simulation.pool_used == 0
    assert totals.peak_pool <= pool
    assert all(r.sent <= r.started < r.first_token <= r.finished and r.generated == r.reply for r in requests)


@pytest.mark.parametrize(("policy", "finished"), [(CHUNKED, 10), (PREFILL_FIRST, 13)])
def test_a_long_prompt_shares_steps_with_decodes_or_stalls_them(policy, finished):
    decoding, long = Request(1, 10), Request(250, 1, sent=2)
    Simulation(server(policy=policy, max_tokens=100), [decoding, long]).run()
    assert (long.first_token, decoding.finished) == (5, finished)


def test_without_chunking_a_prompt_runs_whole_or_waits():
    requests = [Request(60, 1), Request(60, 1), Request(250, 1)]
    Simulation(server(policy=NO_EVICT, max_tokens=100), requests).run()
    assert [r.first_token for r in requests] == [1, 2, 3]


@pytest.mark.parametrize(("policy", "second_starts", "preemptions"), [(CHUNKED, 0, 1), (NO_EVICT, 144, 0)])
def test_a_small_pool_preempts_or_holds_back(policy, second_starts, preemptions):
    requests = [Request(16, 144), Request(16, 144)]
    totals = Simulation(server(policy=policy, pool=15 * BLOCK * 100), requests).run()
    assert (requests[0].finished, requests[1].started, totals.preemptions) == (144, second_starts, preemptions)
    assert totals.seconds_short_of_pool > 0


def test_cached_tokens_are_attended_to_but_not_computed():
    seen = []
    Simulation(server(lambda decodes, context, chunks: seen.extend(chunks) or 1.0), [Request(900, 1, cached=800)]).run()
    assert seen == [(100, 800)]


def test_an_overlapping_scheduler_sees_an_arrival_one_step_late():
    requests = [Request(1, 10), Request(1, 1, sent=2.5)]
    Simulation(server(policy=Policy(chunks=True, mixes=True, preempts=True, overlaps=True)), requests).run()
    assert requests[1].started == 4
