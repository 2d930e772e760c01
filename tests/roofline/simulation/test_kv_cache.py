"""The prefix cache and the pool, through the replicas that use them."""

import math
import random

import block_by_block
import pytest
from hypothesis import given, strategies as st
from msgspec.structs import replace
from servers import BLOCK, CHUNKED, NO_EVICT, PREFILL_FIRST, linear, poisson, run, server

from roofcast.catalog.engines import Policy
from roofcast.roofline.simulation.kv_cache import PoolShape
from roofcast.roofline.simulation.router import ROUTERS
from roofcast.roofline.workload.request import TO_THE_END, Request


def mixed_traffic(generator, count):
    """Fresh prompts and shared documents, each with the tokens that it stands for."""
    now = 0.0
    for index in range(count):
        now += generator.choice([0, 0.5, 3, 20]) * generator.randint(0, 2)
        document = generator.randrange(5)
        shared = 23 * document
        prompt, reply = shared + generator.randint(1, 60), generator.randint(1, 70)
        tokens = [document] * shared + [("own", index)] * (prompt - shared + reply)
        yield Request(prompt, reply, now, ((document, shared),) if shared else ()), tokens


@pytest.mark.parametrize("seed", range(40))
def test_it_agrees_with_a_scheduler_that_follows_every_block(seed):
    generator = random.Random(seed)
    size, max_tokens, max_sequences = (generator.choice(each) for each in ([4, 16], [24, 64, 512], [3, 20]))
    blocks = generator.choice([230, 300, 500, 5000]) // size
    requests, tokens = zip(*mixed_traffic(generator, 50), strict=True)
    jobs = [
        block_by_block.Job(r.sent, r.input_len, r.output_len, each) for r, each in zip(requests, tokens, strict=True)
    ]
    reference = block_by_block.Scheduler(blocks, size, max_tokens, max_sequences)
    reference.run(jobs, lambda tokens: 0.25 + tokens / 64)

    def step_time(decodes, context, chunks):
        return 0.25 + (decodes + sum(tokens for tokens, _ in chunks)) / 64

    limits = {"pool": PoolShape.of_blocks(blocks, size), "max_tokens": max_tokens, "max_sequences": max_sequences}
    stats = run(server(step_time, **limits), list(requests)).stats
    assert [(r.cached, r.first_token, r.finished) for r in requests] == [
        (j.cached, j.first_token, j.finished) for j in jobs
    ]
    assert stats.preemptions == reference.preemptions


def windowed(blocks, window, state, host):
    def prefix_bytes(count):
        return 3 * count + 5 * min(count, window) + state * bool(count)

    def sequence_bytes(count, found):
        return prefix_bytes(count - found) + prefix_bytes(found)

    capacity = sequence_bytes(blocks, 0)
    return PoolShape(
        capacity=capacity,
        block_size=BLOCK,
        sequence_bytes=sequence_bytes,
        prefix_bytes=prefix_bytes,
        host_capacity=host * capacity,
        host_rate=1e4,
    )


@given(
    rows=st.lists(st.tuples(st.integers(1, 300), st.integers(1, 200), st.integers(0, 6)), min_size=1, max_size=40),
    policy=st.builds(Policy, reserve=st.sampled_from([each.reserve for each in (CHUNKED, PREFILL_FIRST, NO_EVICT)])),
    pool=st.builds(
        windowed, st.integers(32, 120), st.sampled_from([0, 4, 999]), st.sampled_from([0, 40]), st.integers(0, 2)
    ),
    max_tokens=st.integers(1, 400),
    microbatches=st.integers(1, 2),
    clients=st.none() | st.integers(1, 20),
    replicas=st.integers(1, 3),
    router=st.sampled_from(list(ROUTERS)),
)
def test_every_request_finishes_and_no_block_is_lost_or_held_twice(
    rows, policy, pool, max_tokens, microbatches, clients, replicas, router
):
    requests = poisson(1e9 if clients else 20, [row[:2] for row in rows])
    for index, (request, (*_, kind)) in enumerate(zip(requests, rows, strict=True)):
        request.content = ((), (("system", 40),), (("system", 40), (kind, 130)))[min(kind, 2)]
        if kind > 3:
            request.content = (("system", 40), (kind, TO_THE_END))
        if kind == 6 and request.input_len > 100:
            request.content, request.has_history = (("system", 40), (("history", index), 100)), True
    limits = {"pool": pool, "max_tokens": max_tokens, "microbatches": microbatches}
    loop = run(server(linear, policy, **limits), requests, clients, replicas, router)
    stats = loop.stats
    assert all(r.sent <= r.started < r.first_token <= r.finished and r.generated == r.output_len for r in requests)
    assert stats.output_tokens == sum(request.output_len for request in requests)
    recomputed = stats.prefill_tokens - sum(request.input_len - request.cached for request in requests)
    assert recomputed >= 0 if stats.preemptions else recomputed == 0
    assert not (stats.preemptions and policy.reserve == NO_EVICT.reserve)
    assert stats.peak_pool <= pool.capacity
    for replica in loop.replicas:
        assert (replica.pool.used, replica.pool.future_bytes, replica.pool.next_growth) == (0, 0, 0)
        assert 0 <= replica.pool.cache.idle_bytes <= pool.capacity
        replica.pool.cache.shrink_to(-1)
        assert replica.pool.cache.idle_bytes == 0


def turns(*rows):
    return [Request(prompt, reply, 1000 * n, ((chat, TO_THE_END),)) for n, (chat, prompt, reply) in enumerate(rows)]


def test_a_next_turn_finds_the_last_reply_but_for_its_last_token():
    run(server(), requests := turns(("a", 100, 60), ("a", 200, 1)))
    assert requests[1].cached == (100 + 60 - 1) // BLOCK * BLOCK


def test_the_chat_that_was_idle_longest_loses_its_tail_first():
    requests = turns(("a", 160, 1), ("b", 160, 1), ("c", 160, 1), ("b", 161, 1), ("a", 161, 1))
    run(server(blocks=27), requests)
    assert [request.cached for request in requests[3:]] == [160, 6 * BLOCK]


def test_a_batch_fits_because_it_shares_a_document():
    requests = [Request(1610, 5, 0, (("document", 1600),)) for _ in range(10)]
    loop = run(server(blocks=110), requests)
    assert ({request.finished for request in requests}, loop.stats.peak_pool) == ({5}, 110)


@pytest.mark.parametrize(("host_blocks", "cached", "ttft"), [(0, 0, 1), (15, 0, 1), (100, 160, 1 + 10 / 4)])
def test_the_host_keeps_what_the_pool_has_lost_and_takes_time_to_return_it(host_blocks, cached, ttft):
    pool = replace(
        PoolShape.of_blocks(11, BLOCK), host_capacity=host_blocks, host_rate=4 if host_blocks > 50 else math.inf
    )
    run(server(pool=pool), requests := turns(("a", 160, 1), ("b", 176, 1), ("c", 176, 1), ("a", 170, 1)))
    assert (requests[-1].cached, requests[-1].first_token - requests[-1].sent) == (cached, ttft)
