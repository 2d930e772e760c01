"""How a fleet changes with its load and with the forecast's error."""

import math

import pytest

from roofcast.roofline import api

ONE_GPU = {"tp": 1, "pp": 1, "input_len": 750, "output_len": 250}
OWNED = {"purchase_price": 8760.0, "lifetime_years": 2, "electricity_price": 0.2}


def plan(gpu="l40s", model="Qwen3-8B", **options):
    return api.solve(api.Job.of(model, **ONE_GPU | options), gpu).plan


@pytest.mark.parametrize("more", [{}, {"spare": 3}, {"spare": 1, "tpot_ms": 40}])
def test_at_the_break_even_rate_the_fleet_that_is_needed_costs_what_the_api_does(more):
    prices = {"gpu_hour": 1.0, "api_output": 1.5}
    even = plan(rate=30, peak_rate=60, **prices, **more).cost
    at, below = (
        plan(rate=r, peak_rate=2 * r, **prices, **more) for r in (even.break_even_rate, 0.9 * even.break_even_rate)
    )
    assert at.fleet.gpus == even.break_even_gpus
    assert at.cost.per_hour == pytest.approx(at.cost.api_per_hour)
    assert below.cost.cheapest == "api"


def test_hosting_never_breaks_even_if_the_peak_needs_gpus_faster_than_the_api_bills():
    cost = plan(rate=1, peak_rate=10, gpu_hour=1.0, api_output=1.0).cost
    assert (cost.cheapest, cost.breaks_even, cost.break_even_rate) == ("api", False, None)


def test_the_range_of_a_fleet_is_that_of_faster_and_slower_steps():
    solution = api.solve(api.Job.of("Qwen3-8B", **ONE_GPU, rate=100, ranges=True), "l40s")
    fleet, replica, load = solution.plan.fleet, solution.chosen.replica, solution.chosen.scenario
    capacities = (replica.at_end(end, load, fleet.replicas).simulator.max_throughput(load, 1) for end in (0, 1))
    assert [fleet.gpus_low, fleet.gpus_high] == [math.ceil(100 / 0.7 / capacity) for capacity in capacities]
    assert fleet.gpus_low < fleet.gpus < fleet.gpus_high


def test_a_target_within_the_error_of_an_idle_card_has_no_upper_count():
    fleet = plan(rate=0.05, tpot_ms=1.05 * plan().tpot_ms.mean, ranges=True).fleet
    assert (fleet.gpus_low, fleet.gpus_high) == (1, None)


def test_a_sweep_of_rates_passes_through_the_plan():
    result = plan(rate=8, ttft_ms=400, sweep=True)
    point = next(at for at in result.rate_sweep if at.rate == 8)
    assert (point.ttft_ms, point.output_tok_s) == (result.ttft_ms, result.output_tok_s)
    assert result.rate_sweep[0].tpot_ms.mean < point.tpot_ms.mean < result.rate_sweep[-1].tpot_ms.mean


def test_a_sweep_of_users_who_pause_still_reaches_saturation():
    assert plan(think_time=60, max_num_seqs=8, sweep=True).sweep[-1].limit == "sequence limit"
