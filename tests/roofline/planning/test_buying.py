"""Own, rent or an API; batch jobs; and mixed fleets."""

import json
import math

import pytest

from roofcast.cli.app import main
from roofcast.roofline import api

ONE_GPU = {"tp": 1, "pp": 1, "input_len": 750, "output_len": 250}
OWNED = {"purchase_price": 8760.0, "lifetime_years": 2, "electricity_price": 0.2}


def plan(gpu="l40s", model="Qwen3-8B", **options):
    return api.solve(api.Job.of(model, **ONE_GPU | options), gpu).plan


def test_owning_by_hand():
    result = plan(rate=1, spare=1, gpu_hour=1.07, api_output=1.0, **OWNED)
    cost, power = result.cost, 0.350 * 0.2
    assert (result.fleet.gpus, cost.watts, cost.power_source) == (2, 350, "datasheet")
    assert (cost.own_per_hour, cost.rent_per_hour, cost.api_per_hour) == pytest.approx((2 * (0.5 + power), 2.14, 0.9))
    assert (cost.hosting, cost.cheapest, cost.per_hour) == ("own", "api", cost.own_per_hour)
    assert cost.payback_months == pytest.approx({"rent": 12, "api": 2 * 8760 / (0.9 - 2 * power) / 730})
    own = cost.ways.to_frame().set_index("way").loc["own"]
    assert (own.per_month, own.per_million_output_tokens) == pytest.approx((730 * 1.14, 1.14 / 0.9))


def test_probed_power_replaces_the_rated(monkeypatch):
    monkeypatch.setattr(api.Calibration, "watts", lambda self, op: 400.0)
    cost = plan("h100-sxm", tp=2, **OWNED).cost
    assert (cost.power_source, cost.own_per_hour) == ("probed", pytest.approx(2 * (0.5 + 0.08)))


def test_a_purchase_never_pays_back_if_its_power_costs_more_than_the_api():
    assert plan(rate=0.01, api_output=0.1, **OWNED).cost.payback_months == {"api": None}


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
    result = plan(rate=100, ranges=True)
    fleet, reply = result.fleet, result.latency_ms
    needed = 100 / 0.7 / fleet.replica_capacity
    assert (fleet.gpus_low, fleet.gpus_high) == tuple(
        math.ceil(needed * end / reply.mean) for end in (reply.low, reply.high)
    )


def test_a_target_within_the_error_of_an_idle_card_has_no_upper_count():
    fleet = plan(rate=0.05, tpot_ms=1.1 * plan().tpot_ms.mean, ranges=True).fleet
    assert (fleet.gpus_low, fleet.gpus_high) == (1, None)


def test_a_sweep_of_rates_passes_through_the_plan():
    result = plan(rate=8, ttft_ms=400, sweep=True)
    point = next(at for at in result.rate_sweep if at.rate == 8)
    assert (point.ttft_ms, point.output_tok_s) == (result.ttft_ms, result.output_tok_s)
    assert result.rate_sweep[0].tpot_ms.mean < point.tpot_ms.mean < result.rate_sweep[-1].tpot_ms.mean


def test_a_sweep_of_users_who_pause_still_reaches_saturation():
    assert plan(think_time=60, max_num_seqs=8, sweep=True).sweep[-1].limit == "sequence limit"


def test_a_batch_job_takes_the_fewest_gpus_that_end_in_time():
    job = {"batch_requests": 500_000, "deadline": 8 * 3600, "gpu_hour": 2.0}
    result = plan(**job)
    run, gpus = result.batch, result.fleet.gpus
    assert run.hours_low < run.hours <= 8
    assert run.cost == pytest.approx(2 * gpus * run.hours)
    assert "deadline" in plan(**job, replicas=gpus - 1).problems[0]
    saturated = plan(concurrency=result.requests_that_fit, length_spread=0.05)
    assert run.hours == pytest.approx(500_000 / (gpus * saturated.requests_per_s) / 3600, rel=0.1)


def test_a_small_job_runs_at_its_own_speed_and_is_set_against_the_api(capsys):
    assert plan(batch_requests=1).batch.output_tok_s == pytest.approx(plan().output_tok_s.mean, rel=0.02)
    job = "l40s --model Qwen3-8B --tp 1 --pp 1 --batch-requests 10k --output-len 100 --price 1 --api-price 0.01"
    assert main(["compare", *job.split()]) == 0
    assert "cheapest is the API, at 0.0100 for the job" in capsys.readouterr().out
    assert main(["compare", *job.split(), "--csv"]) == 0
    assert "serving.batch.api_cost" in capsys.readouterr().out


def test_a_reply_of_one_token_is_as_sure_as_its_first_token():
    result = plan(output_len=1, concurrency=4)
    assert (result.latency_ms.low, result.latency_ms.high) == pytest.approx((result.ttft_ms.low, result.ttft_ms.high))


def test_a_cell_of_prices_is_a_list_for_several_cards_and_a_number_for_one(tmp_path, capsys):
    (path := tmp_path / "cases.csv").write_text("model;gpu;price\nQwen3-8B;l40s,h100-sxm;1,3\nQwen3-8B;l40s;1,3\n")
    assert main(["plan", "--cases", str(path), "--json"]) == 0
    assert [each["cost"]["per_hour"] for each in json.loads(capsys.readouterr().out)] == [1, 1.3]


def test_a_short_deadline_allows_for_the_last_reply():
    alone = plan().latency_ms.mean / 1e3
    assert plan(batch_requests=1, deadline=60).batch.hours * 3600 == pytest.approx(alone, rel=0.02)
    assert plan(batch_requests=100, deadline=alone + 2).batch.hours * 3600 <= alone + 2
    with pytest.raises(api.InfeasibleError, match="One request alone"):
        plan(batch_requests=100, deadline=alone / 2)


def test_a_batch_job_takes_only_lengths_from_a_log(tmp_path):
    (path := tmp_path / "log.csv").write_text("prompt_tokens,completion_tokens\n" + "750,250\n" * 3)
    logged = plan(batch_requests=10_000, trace=path, input_len=None, output_len=None)
    assert logged.batch.hours == pytest.approx(plan(batch_requests=10_000).batch.hours, rel=0.05)


@pytest.fixture
def routed(tmp_path):
    def routed(routes, top="rate = 10"):
        rows = "100,100\n" * 6 + "1000,100\n" * 3 + "20000,100\n"
        (tmp_path / "log.csv").write_text(f"prompt_tokens,completion_tokens\n{rows}")
        (path := tmp_path / "load.toml").write_text(f'{top}\ntrace = "log.csv"\n{routes}')
        return path

    return routed


ROUTES = '[routes.short]\nup_to = 100\nmodel = "Qwen3-0.6B"\n[routes.long]\nabove = "8k"\napi = true\n'
PRICES = {"gpu_hour": 1.0, "api_input": 0.01, "api_output": 1.0, "input_len": None, "output_len": None}


def test_routes_are_priced_beside_one_model_for_everything(routed):
    result = plan(workload=routed(ROUTES), **PRICES)
    short, long, rest = result.mixed.routes
    assert [each.share for each in (short, long, rest)] == pytest.approx([0.6, 0.1, 0.3])
    assert long.cost_per_hour == pytest.approx(3600 * (20_000 * 0.01 + 100) / 1e6)
    assert short.gpus == plan(model="Qwen3-0.6B", rate=6, input_len=100, output_len=100).fleet.gpus
    assert rest.gpus == plan(rate=3, input_len=1000, output_len=100).fleet.gpus
    assert result.mixed.cost_per_hour == pytest.approx(short.gpus + rest.gpus + long.cost_per_hour)
    assert result.mixed.single_gpus == result.fleet.gpus == plan(workload=routed(""), **PRICES).fleet.gpus


def test_routes_can_meet_a_target_that_one_model_cannot(routed):
    mixed = plan(workload=routed(ROUTES), ttft_ms=600, **PRICES).mixed
    assert (mixed.single_gpus, mixed.mix_wins) == (None, True)


def test_what_the_api_takes_in_another_scenario_is_priced_too(tmp_path):
    scenarios = "[day]\nrate = 2\ninput_len = 400\n[night]\nrate = 1\ninput_len = 12000\n"
    (path := tmp_path / "load.toml").write_text(f"{scenarios}[routes.long]\nabove = 8000\napi = true")
    long = plan(workload=path, **PRICES).mixed.routes[0]
    assert (long.cost_per_hour, long.dearest_per_hour) == (0, pytest.approx(3600 * (120 + 256) / 1e6))


def test_a_route_to_gguf_weights_takes_their_engine(routed):
    routes = '[routes.short]\nup_to = 100\nmodel = "Qwen3-0.6B"\nweights = "q4_0"'
    assert plan(workload=routed(routes), **PRICES).mixed.routes[0].command.startswith("llama-server")


def test_a_route_takes_its_share_of_stated_lengths():
    route = api.Route(name="long", above=2000, share=0.5, api=True)
    load, prices = api.Workload(rate=1, input_len=800, input_p95=2000), api.Prices(gpu_hour=1, api_output=1)
    mixed = api.plan("Qwen3-8B", "l40s", load, setup=api.Setup(tp=1, pp=1), prices=prices, routes=[route]).mixed
    assert mixed.routes[0].share == pytest.approx(0.025, rel=0.05)


def test_a_scenario_may_still_be_called_routes(tmp_path):
    (path := tmp_path / "load.toml").write_text("[routes]\nrate = 2")
    assert ([each.name for each in api.read_scenarios(path)], api.read_routes(path)) == (["routes"], [])


@pytest.mark.parametrize(
    ("routes", "top", "cause"),
    [
        ("[routes.a]\nup_to = 5", "rate = 1", "either model"),
        ("[routes.a]\napi = true", "rate = 1", "every request"),
        ("[routes.a]\napi = true\nabove = 9\nup_to = 5", "rate = 1", "Swap them"),
        ("[routes.a]\napi = true\nabov = 9", "rate = 1", "Did you mean 'above'"),
        ("[routes.a]\napi = true\nabove = 9", "rate = 1", "--api-price"),
        ('[routes.a]\nmodel = "Qwen3-4B"\nabove = 9', "concurrency = 2", "Give a rate"),
    ],
)
def test_a_route_that_makes_no_sense_is_refused(routed, routes, top, cause):
    with pytest.raises(api.InputError, match=cause):
        api.solve(api.Job.of("Qwen3-8B", workload=routed(routes, top)), "l40s")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--deadline 8h", "add --batch-requests"),
        ("--batch-requests 10 --deadline 8", "with its unit"),
        ("--batch-requests 10 --rate 3", "Leave out rates"),
        ("--batch-requests 10 --tpot-slo 30", "latency targets"),
        ("--electricity-price 0.2", "add --purchase-price"),
        ("--purchase-price 30,000", "thousands"),
        ("--purchase-price 7,500", "one price for each card"),
        ("--purchase-price nan", "above 0"),
    ],
)
def test_options_that_do_not_go_together_get_one_line(words, cause, capsys):
    assert main(["plan", "Qwen3-8B", "--gpu", "l40s", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
