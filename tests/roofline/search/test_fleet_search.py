"""Fleets behind a router, and what their caches save."""

from statistics import fmean

import pytest

from roofcast.roofline import api
from roofcast.roofline.forecast import simulator

TAILED = {"rate": 60, "input_len": 700, "input_p95": 2800, "output_len": 100}
LONG_CHATS = {"model": "Qwen3-32B", "weights": "fp8", "input_len": 20_000}


def plan(model="Qwen3-8B", gpu="h100-sxm", **options):
    return api.solve(api.Job.of(model, **{"tp": 1, "pp": 1} | options), gpu).plan


def test_a_least_busy_router_needs_far_fewer_gpus_for_long_prompts_than_a_random_one():
    load = {"gpu": "l40s", "rate": 4, "input_len": 8000, "output_len": 50, "ttft_ms": 1500}
    careful, careless = plan(**load), plan(**load, router="random")
    assert (careful.fleet.router, careless.fleet.router) == ("least-busy", "random")
    assert careless.fleet.gpus > 1.5 * careful.fleet.gpus
    assert "least_conn" in " ".join(careful.launch.advice)
    assert "--policy random" in " ".join(careless.launch.advice)


@pytest.mark.parametrize("utilisation", [0.7, 1])
def test_a_seed_moves_the_figures_but_not_the_count(utilisation):
    plans = [plan(**TAILED, tpot_ms=11, utilisation=utilisation, seed=seed) for seed in (1, 2, 3)]
    assert len({each.fleet.gpus for each in plans}) == 1
    assert len({each.tpot_ms.mean for each in plans}) > 1
    assert all(each.tpot_ms.p95 <= 11 for each in plans)


def test_the_count_holds_within_one_replica_on_other_samples_of_the_search_s_own(monkeypatch):
    source, counts = simulator.TrafficGenerator, []
    for shift in (0, 10, 20, 30):
        monkeypatch.setattr(
            simulator,
            "TrafficGenerator",
            lambda *given, shift=shift: source(*given[:3], shift + sum(given[3:4]), *given[4:]),
        )
        counts.append(plan(**TAILED | {"rate": 150}, tpot_ms=11).fleet.replicas)
    assert min(counts) > 10
    assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tpot_ms": 11, "ttft_ms": 5000}, "p95 TPOT"),
        ({"tpot_ms": 500, "ttft_ms": 140}, "p95 TTFT"),
        ({"ttft_ms": 60_000}, "capacity"),
        ({"conversations": 9000}, "conversations"),
    ],
)
def test_it_names_what_sets_the_count(options, cause):
    assert plan(**TAILED, **options).fleet.sized_by == cause


def test_the_minimum_is_the_fleet_with_no_headroom_or_spares():
    options = TAILED | {"tp": None, "tpot_ms": 11}
    fleet = plan(**options, spare=2).fleet
    assert fleet.minimum_gpus == plan(**options, utilisation=1).fleet.gpus < fleet.gpus - 2


def test_a_target_at_the_forecast_is_a_close_call():
    forecast = plan(**TAILED, replicas=4).tpot_ms.p95
    close, clear = (plan(**TAILED, replicas=4, tpot_ms=share * forecast) for share in (1, 2))
    assert (close.fleet.is_close, clear.fleet.is_close) == (True, False)
    assert "close call" in " ".join(close.warnings)


@pytest.mark.parametrize("router", ["least-busy", "round-robin", "random"])
def test_a_group_of_replicas_stands_for_the_whole_fleet(monkeypatch, router):
    load = TAILED | {"rate": 1200, "replicas": 60, "router": router}

    def mean_over(samples):
        plans = [plan(**load, seed=seed) for seed in range(samples)]
        return fmean(each.tpot_ms.mean for each in plans), fmean(each.ttft_ms.mean for each in plans)

    group = mean_over(9)  # its samples are smaller, and vary more
    monkeypatch.setattr(simulator, "_GROUP_SIZES", (60, 60))
    assert group == pytest.approx(mean_over(3), rel=0.07)


def test_capacity_is_what_a_closed_loop_sustains_when_replies_fill_the_pool():
    load = {"model": "Qwen3-32B", "input_len": 200, "output_len": 2000, "length_spread": 0.3}
    sustained = plan(**load, concurrency=64).requests_per_s
    assert plan(**load, rate=0.1).fleet.replica_capacity == pytest.approx(sustained, rel=0.05)


def test_a_pool_too_small_for_the_chats_saves_nothing_until_the_host_holds_them():
    none, crowded = (plan(**LONG_CHATS, concurrency=40, cache_hit=share) for share in (0, 0.9))
    few, offloaded = (
        plan(**LONG_CHATS, concurrency=4, cache_hit=0.9),
        plan(**LONG_CHATS, concurrency=40, cache_hit=0.9, kv_offload=400),
    )
    assert [each.cache_hit_share for each in (crowded, few, offloaded)] == pytest.approx([0, 0.9, 0.9], abs=0.02)
    assert crowded.output_tok_s.mean == pytest.approx(none.output_tok_s.mean, rel=0.05)
    assert offloaded.output_tok_s.mean > 2 * none.output_tok_s.mean
    assert "90% of prompt tokens could be reused" in " ".join(crowded.warnings)
    assert "--kv-offloading-size 400" in offloaded.launch.command
    assert "GB/s a GPU (probed)" in " ".join(offloaded.notes)


@pytest.mark.parametrize(
    "chats", [{"turns": 5, "input_len": 640, "output_len": 64}, {"cache_hit": 0.75, "input_len": 2048}]
)
def test_chats_hit_where_the_router_keeps_them_and_until_they_pause_too_long(chats):
    load = chats | {"rate": 16, "replicas": 4}
    kept, scattered, slow = (
        plan(**load, router="prefix"),
        plan(**load, router="random"),
        plan(**load, router="prefix", think_time=3600),
    )
    reusable = 0.75 if "cache_hit" in chats else 2 * 704 / (640 + 2 * 704)
    assert kept.cache_hit_share == pytest.approx(reusable, abs=0.04)
    assert 0.15 * reusable < scattered.cache_hit_share < 0.55 * reusable
    assert slow.cache_hit_share < 0.05
    assert kept.fleet.replica_capacity > scattered.fleet.replica_capacity > slow.fleet.replica_capacity


def test_users_who_think_send_less():
    result = plan(concurrency=50, think_time=20, replicas=2)
    assert result.requests_per_s == pytest.approx(50 / (20 + result.latency_ms.mean / 1e3), rel=0.01)


def test_conversations_may_wait_in_host_memory():
    on_card, on_host = (plan(**LONG_CHATS, rate=0.1, conversations=60, kv_offload=size) for size in (0, 400))
    assert (on_card.fleet.sized_by, on_host.fleet.replicas) == ("conversations", 1)


def test_users_who_pause_are_benchmarked_at_the_rate_that_they_make():
    result = plan(concurrency=40, think_time=18)
    words = result.launch.benchmarks["one replica's planned load"].split()
    rate = float(words[words.index("--request-rate") + 1])
    assert rate == pytest.approx(40 / (18 + result.latency_ms.mean / 1e3), rel=0.1)


def test_of_fleets_that_all_fail_one_that_keeps_up_is_shown():
    job = api.Job.of("Qwen3-8B", replicas=1, rate=3, ttft_ms=20, tpot_ms=4)
    assert api.solve(job, ["l4", "h100-sxm"]).plan.fleet.utilisation < 1


def test_chats_that_must_be_kept_go_back_to_their_caches():
    chats = {"rate": 6, "turns": 5, "think_time": 300, "conversations": 200, "ttft_ms": 1000}
    assert plan(gpu="l40s", **chats).fleet.router == "prefix"
