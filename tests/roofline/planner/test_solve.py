"""Whole plans, through the Python API."""

import math
import re

import msgspec
import pytest

from roofcast.catalog.overheads import Overheads
from roofcast.roofline import api
from roofcast.roofline.api import InfeasibleError, Prices, Setup, Sizing, Targets, Workload
from roofcast.roofline.engines.step_time import EngineStepModel

SMALL = "Qwen/Qwen3-8B"
ONE_GPU = Setup(tp=1, pp=1)


def plan(workload=None, gpu="h100-sxm", model=SMALL, setup=ONE_GPU, **more):
    return api.plan(model, gpu, workload, setup=setup, **more)


@pytest.mark.parametrize(("users", "prompt", "ceiling"), [(1, 100, 92), (32, 7900, 1870)])
def test_the_datasheet_ceilings_of_a_72b_model_on_two_cards(users, prompt, ceiling):
    load = Workload(concurrency=users, input_len=prompt, output_len=100)
    result = plan(load, model="Qwen/Qwen2.5-72B-Instruct", setup=Setup(tp=2, weights="fp8", kv_dtype="fp8"), spec=True)
    assert result.decode_tok_s == pytest.approx(ceiling, rel=0.05)
    assert result.calibration.source == "spec"


@pytest.mark.parametrize("model", [SMALL, "Qwen/Qwen3-30B-A3B", "openai/gpt-oss-20b"])
def test_tabulated_steps_agree_with_steps_built_from_operations(model):
    stepper = api.Stepper(api.load_model(model), api.calibrate("h200-sxm"), tp=2)
    times = EngineStepModel(
        Setup(tp=2).deploy(stepper.model, stepper.calibration.gpu, 8192), stepper.calibration, Overheads(), 0
    )
    for batch in (api.Batch(7, 900), api.Batch(100, 5000), api.Batch(40, 700, (api.Chunk(3000, 1500), api.Chunk(90)))):
        assert times.pass_seconds(batch) == pytest.approx(stepper.seconds(batch), rel=0.06)


def test_a_plan_is_repeatable_ordered_and_under_its_ceiling():
    load = Workload(concurrency=16, input_len=700, input_p95=2000)
    result = plan(load)
    assert msgspec.json.encode(result) == msgspec.json.encode(plan(load))
    for latency, ceiling in ((result.ttft_ms, result.ceiling.ttft_ms), (result.tpot_ms, result.ceiling.tpot_ms)):
        assert ceiling.mean <= latency.mean
        assert latency.low < latency.mean < latency.high
        assert latency.p50 <= latency.p95 <= latency.p99
    assert result.ceiling.latency_ms.mean < result.latency_ms.mean
    assert result.output_tok_s.mean == pytest.approx(16 * 256 / result.latency_ms.mean * 1000)


def test_a_borrowed_card_has_a_wider_range():
    measured, borrowed = plan(), plan(gpu="rtx-5090")
    assert borrowed.calibration.source == "borrowed"
    assert borrowed.tpot_ms.high / borrowed.tpot_ms.low > measured.tpot_ms.high / measured.tpot_ms.low


def test_too_many_users_make_a_queue():
    result = plan(Workload(concurrency=200, input_len=4000), gpu="l40s")
    assert (result.limit, result.problems, result.fleet.gpus) == ("KV pool", [], 1)
    assert result.queue_ms.mean > result.latency_ms.mean / 2
    assert any("the rest queue" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("load", "setup", "gpu", "limit"),
    [
        (Workload(), ONE_GPU, "h100-sxm", "memory bandwidth"),
        (Workload(input_len=4000, output_len=2), ONE_GPU, "h100-sxm", "compute"),
        (Workload(input_len=4000, output_len=2), Setup(tp=8), "l40s", "interconnect"),
        (Workload(concurrency=16), Setup(max_num_seqs=4), "h100-sxm", "sequence limit"),
    ],
)
def test_the_limiting_resource(load, setup, gpu, limit):
    assert plan(load, gpu, setup=setup).limit == limit


def test_a_shared_prefix_saves_time_and_memory():
    apart, shared = (plan(Workload(concurrency=8, input_len=4000, shared_prefix=prefix)) for prefix in (0, 3500))
    assert shared.ttft_ms.mean < apart.ttft_ms.mean / 3
    assert shared.requests_that_fit > 5 * apart.requests_that_fit


def test_a_pipeline_adds_throughput_but_no_speed_for_one_user():
    def ratio(users):
        one, two = (plan(Workload(concurrency=users, length_spread=0.5), setup=Setup(tp=1, pp=pp)) for pp in (1, 2))
        return two.output_tok_s.mean / one.output_tok_s.mean

    assert 0.95 < ratio(1) <= 1
    assert 1.1 < ratio(256) < 2


def test_the_smallest_tp_is_picked_and_a_misfit_has_remedies():
    assert plan(model="Qwen/Qwen3-32B", gpu="l40s", setup=Setup()).layout.tp == 2
    with pytest.raises(InfeasibleError, match=r"GiB short.*--tp 2.*--weights fp8"):
        plan(model="Qwen/Qwen3-32B", gpu="l40s")


def test_replicas_are_the_rate_over_seventy_percent_of_capacity():
    result = plan(Workload(rate=100), sizing=Sizing(spare=1, gpus_per_node=4))
    needed = math.ceil(100 / (0.7 * result.fleet.replica_capacity))
    assert (result.fleet.replicas, result.fleet.nodes) == (needed + 1, math.ceil((needed + 1) / 4))
    assert result.output_tok_s.mean == pytest.approx(100 * 256)
    one_replica, one_node = result.fleet.outages
    assert (one_replica.replicas_left, one_replica.holds, one_node.replicas_left) == (needed, True, needed - 3)


def test_capacity_divides_a_stable_queue_from_overload():
    capacity = plan(Workload(rate=1)).fleet.replica_capacity
    under, over = (plan(Workload(rate=share * capacity), sizing=Sizing(replicas=1)) for share in (0.85, 1.3))
    assert (under.overloaded, over.overloaded) == (False, True)
    assert over.queue_ms.p95 > 20 * under.queue_ms.p95
    assert over.requests_per_s == pytest.approx(capacity)
    assert "overload" in over.problems[0]


def test_the_fleet_for_a_target_is_the_smallest_that_meets_it():
    load, targets = Workload(rate=40), Targets(tpot_ms=12)
    found = plan(load, targets=targets, sizing=Sizing(utilisation=1))
    assert found.tpot_ms.p95 <= 12
    fewer = plan(load, targets=targets, sizing=Sizing(replicas=found.fleet.replicas - 1))
    assert "p95 TPOT" in fewer.problems[0]


def test_clients_are_divided_among_replicas_to_meet_a_target():
    result = plan(Workload(concurrency=200), targets=Targets(tpot_ms=12))
    assert result.fleet.replicas > 1
    assert result.tpot_ms.p95 <= 12
    assert result.requests_per_s * result.latency_ms.mean / 1000 == pytest.approx(200)


def test_a_tpot_target_is_not_met_by_leaving_clients_in_the_queue():
    result = plan(Workload(concurrency=1000), gpu="l40s", targets=Targets(tpot_ms=500))
    assert result.fleet.replicas == math.ceil(1000 / result.requests_that_fit)


def test_a_crowd_gets_the_smallest_fleet_even_if_that_is_below_the_first_guess():
    load, targets = Workload(concurrency=2000, input_len=64, output_len=8), Targets(latency_ms=7000)
    replicas = plan(load, targets=targets).fleet.replicas
    assert 1 < replicas < 4
    assert plan(load, targets=targets, sizing=Sizing(replicas=replicas - 1)).problems


def test_more_replicas_smooth_bursty_arrivals():
    result = plan(Workload(rate=5, burstiness=0.02), targets=Targets(ttft_ms=200))
    assert result.fleet.replicas < 20


def test_a_pipeline_spans_nodes_only_at_the_widest_tp():
    fleet = plan(Workload(rate=1), model="DeepSeek-V3", setup=Setup(dp_attention=1)).fleet
    assert [(option.layout.tp, option.layout.pp) for option in (fleet, *fleet.runners_up)] == [(8, 2)]


def test_tp_stays_within_small_nodes_without_a_search_too():
    layout = plan(gpu="l40s", model="Llama-3.3-70B", setup=Setup(), sizing=Sizing(gpus_per_node=2)).layout
    assert (layout.tp, layout.pp) == (2, 2)


def test_a_tie_between_cards_goes_to_the_faster():
    assert plan(gpu=["l40s", "h100-sxm"]).layout.gpu == "h100-sxm"


def test_an_impossible_target_names_one_that_works():
    with pytest.raises(InfeasibleError, match="cannot be met by any number") as refusal:
        plan(Workload(rate=2), targets=Targets(tpot_ms=1))
    nearest = float(re.search(r"nearest workable target is TPOT ([\d.]+) ms", str(refusal.value))[1])
    assert plan(Workload(rate=2), targets=Targets(tpot_ms=nearest)).tpot_ms.p95 <= nearest


def test_the_hardest_scenario_sets_the_fleet():
    normal, bad = Workload(name="normal", rate=5), Workload(name="bad", rate=30, retries=0.2, burst=40)
    result = plan([normal, bad])
    assert (result.load.name, result.fleet.replicas) == ("bad", plan(bad).fleet.replicas)
    assert [scenario.problems for scenario in result.scenarios] == [[], []]


def test_open_conversations_need_room_in_the_pools():
    result = plan(Workload(rate=1, conversations=1000, input_len=4000))
    assert result.fleet.replicas == math.ceil(1000 / result.requests_that_fit)


@pytest.mark.parametrize(("objective", "winner"), [("gpus", "h100-sxm"), ("cost", "l40s")])
def test_fewest_gpus_or_lowest_cost(objective, winner):
    cards, sizing = ["h100-sxm", "l40s"], Sizing(objective=objective)
    fleet = plan(Workload(rate=10), cards, sizing=sizing, prices=Prices(gpu_hour=(10, 0.5))).fleet
    assert fleet.layout.gpu == winner
    assert {fleet.layout.gpu, fleet.runners_up[0].layout.gpu} == set(cards)


def test_the_search_covers_layouts_and_precisions():
    sizing = Sizing(precisions=("bf16", "fp8"))
    fleet = plan(Workload(rate=0.5), "l40s", "Qwen/Qwen3-32B", Setup(), sizing=sizing).fleet
    assert (fleet.layout.weights, fleet.gpus) == ("fp8", 1)
    assert {(o.layout.weights, o.layout.tp, o.layout.pp) for o in fleet.runners_up} == {("bf16", 2, 1), ("bf16", 1, 2)}


def test_runners_up_are_in_order_and_a_much_faster_one_is_pointed_out():
    def search(targets):
        return plan(Workload(rate=1), model="Qwen3-235B-A22B", setup=Setup(), targets=targets)

    result = search(Targets())
    gpus = [option.gpus for option in (result.fleet, *result.fleet.runners_up)]
    assert len(gpus) > 2
    assert gpus == sorted(gpus)
    assert "--tpot-slo" in " ".join(result.warnings)
    assert "--tpot-slo" not in " ".join(search(Targets(tpot_ms=1000)).warnings)


def test_cost_and_break_even_by_hand():
    load = Workload(rate=2, peak_rate=4, input_len=750, output_len=250)
    cost = plan(load, prices=Prices(gpu_hour=3.6, api_input=0.2, api_output=1.0)).cost
    assert (cost.per_hour, cost.per_million_output_tokens, cost.per_million_tokens) == pytest.approx((3.6, 2, 0.5))
    assert (cost.api_per_hour, cost.break_even_rate, cost.breaks_even) == pytest.approx((2.88, 2.5, True))


def test_energy_is_power_over_throughput(monkeypatch):
    monkeypatch.setattr(api.Calibration, "watts", lambda self, op: 500.0)
    result = plan(Workload(concurrency=8), setup=Setup(tp=2))
    assert result.joules_per_token == pytest.approx(2 * 500 / result.output_tok_s.mean, rel=0.1)


def test_a_sweep_trades_latency_for_throughput():
    points = plan(setup=Setup(max_num_seqs=32), sweep=True).sweep
    assert [point.concurrency for point in points] == [1, 2, 4, 8, 16, 32, 64]
    for figures in ([p.output_tok_s.mean for p in points[:-1]], [p.tpot_ms.mean for p in points[:-1]]):
        assert figures == sorted(figures)
