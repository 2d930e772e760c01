"""What a given fleet carries, what it costs in whole machines, and what would make it smaller."""

import pytest

from roofcast.cli.report.reports import comparison_report, plan_report
from roofcast.roofline import api

LOAD = {"tp": 1, "pp": 1, "input_len": 750, "output_len": 100}


def plan(gpu="l40s", model="Qwen3-8B", **options):
    return api.solve(api.Job.of(model, **LOAD | options), gpu).plan


@pytest.mark.parametrize("target", [{"ttft_ms": 300}, {"tpot_ms": 40}, {"itl_ms": 60}, {"ttft_ms": 60_000}])
def test_the_highest_rate_holds_and_a_higher_one_does_not(target):
    found = plan(replicas=2, **target)
    at, above = (plan(replicas=2, **target, rate=times * found.fleet.max_rate) for times in (1, 1.15))
    assert (at.problems, at.tpot_ms, at.fleet.max_rate, bool(above.problems)) == ([], found.tpot_ms, None, True)


def test_users_follow_from_the_rate_by_littles_law():
    found = plan(replicas=1, ttft_ms=300, think_time=20)
    assert found.fleet.max_users == int(found.fleet.max_rate * (20 + found.latency_ms.mean / 1e3))
    assert plan(replicas=1, concurrency=found.fleet.max_users, think_time=20).requests_per_s == pytest.approx(
        found.fleet.max_rate, rel=0.1
    )


def test_a_target_that_an_idle_fleet_misses_has_no_rate():
    with pytest.raises(api.InfeasibleError, match="nearest workable"):
        plan(replicas=4, tpot_ms=5)


def test_given_fleets_are_ranked_by_what_they_carry():
    result = api.compare(["1xl40s", "1xh100-sxm", "8xl40s"], "Qwen3-8B", **LOAD, ttft_ms=400, price=[1, 1, 1])
    assert [each.name for each in result.ranked] == ["8 × L40S", "1 × H100 SXM", "1 × L40S"]
    assert all(
        each.plan.fleet.max_rate_low < each.plan.fleet.max_rate < each.plan.fleet.max_rate_high
        for each in result.ranked
    )


@pytest.mark.parametrize(
    ("gpu", "options", "bought"),
    [
        ("h100-sxm", {"replicas": 3}, 4),
        ("h100-sxm", {"replicas": 5}, 8),
        ("h100-sxm", {"replicas": 3, "sold_in": 1}, 3),
        ("l40s", {"replicas": 3}, 3),
        ("l40s", {"replicas": 3, "sold_in": "8"}, 8),
        ("h100-sxm", {"replicas": 2, "prefill_replicas": 2, "prefill_tp": 1}, 4),
    ],
)
def test_owning_is_costed_in_whole_machines_and_renting_by_the_gpu(gpu, options, bought):
    found = plan(gpu, **options, rate=2, purchase_price=8760, lifetime_years=1, price=9)
    cost = found.cost
    assert (cost.gpus_bought, cost.purchase, cost.own_per_hour, cost.rent_per_hour) == (
        bought,
        8760 * bought,
        bought,
        9 * found.fleet.gpus,
    )


def test_a_spare_node_covers_the_loss_of_one():
    bare, covered = (
        plan(rate=40, utilisation=1, gpus_per_node=4, **each).fleet for each in ({"spare": 1}, {"spare_nodes": 1})
    )
    assert [[outage.holds for outage in fleet.outages] for fleet in (bare, covered)] == [[True, False], [True, True]]
    assert covered.gpus == bare.gpus - 1 + 4


def test_the_limit_is_that_at_the_sizing_load_and_its_cure_is_named():
    load = {"model": "Qwen3-32B", "weights": "fp8", "rate": 4, "input_len": 2000, "output_len": 500}
    found = plan(**load)
    [saving] = found.fleet.savings
    assert (found.limit, found.scenarios[0].forecast.limit) == ("KV pool", "memory bandwidth")
    assert (saving.change, saving.affects_quality) == ("--kv-dtype fp8", True)
    assert saving.gpus == plan(**load, kv_dtype="fp8").fleet.gpus < found.fleet.gpus


def test_the_verdict_carries_what_decides_it():
    job = api.Job.of("Qwen3-8B", **LOAD, rate=2, purchase_price=9000, api_output=0.01, sweep=True)
    report, charts = plan_report(job, api.solve(job, "l40s"))
    assert report.sentence == (
        "The API is cheaper than Qwen/Qwen3-8B on 1 × L40S, sized for the mean load with no peak at 70% utilisation,"
        " with no latency target, with GPUs that last 3 years and free electricity"
    )
    assert comparison_report(api.compare_cards(["l40s"], job)).answer.startswith("The API is cheaper")
    assert (charts[0].plots[0].x_label, charts[0].plots[0].lines[1].points[0][0]) == (
        "Requests/s on the whole fleet",
        2,
    )


def test_a_batch_job_has_no_latency_chart():
    job = api.Job.of("Qwen3-8B", **LOAD, batch_requests=10_000, sweep=True)
    assert "latency" not in [chart.name for chart in plan_report(job, api.solve(job, "l40s"))[1]]


def test_the_winner_at_other_loads_can_be_a_given_or_a_disaggregated_fleet():
    result = api.compare(["l40s", "1xh100-sxm"], "Qwen3-8B", **LOAD, rate=20, sweep=True)
    assert ("1 × H100 SXM" in result.winners[0].winners, result.winners[-1].winners) == (True, ("L40S",))
    assert api.compare(["l40s"], "Qwen3-8B", **LOAD, rate=20, sweep=True, disaggregate=True).curves.keys() == {"L40S"}


def test_given_fleets_can_be_ranked_by_the_cost_of_a_token_at_their_highest_rates():
    result = api.compare(["1xh100-sxm", "1xl40s"], "Qwen3-8B", **LOAD, ttft_ms=400, price=[9, 1], objective="cost")
    assert comparison_report(result).answer == "1 × L40S serves Qwen/Qwen3-8B at the lowest cost"
