"""With nothing but defaults, the fleet carries the traffic that was described."""

import pytest
from hypothesis import given, settings, strategies as st

from roofcast.cli.app import main
from roofcast.roofline import api
from roofcast.roofline.api import InfeasibleError, InputError, Job


def plan(model="Qwen3-8B", gpu="h100-sxm", **options):
    return api.solve(Job.of(model, **options), gpu).plan


SHORT = {"tp": 1, "pp": 1, "input_len": 2000, "output_len": 64}
LOADS = st.sampled_from([{"concurrency": 120}, {"concurrency": 400, "think_time": 2}, {"rate": 30, "utilisation": 1}])
LOOSE = st.sampled_from([{"latency_ms": 600_000}, {"ttft_ms": 400_000}, {"queue_ms": 400_000}, {"ttft_ms": 300}])


@settings(max_examples=8)
@given(LOADS, st.sampled_from([25, 60]), LOOSE)
def test_another_target_never_needs_fewer_gpus(load, tpot_ms, another):
    options = SHORT | load | {"tpot_ms": tpot_ms}
    assert plan(**options, **another).fleet.gpus >= plan(**options).fleet.gpus


@settings(max_examples=8)
@given(LOADS, st.sampled_from([{"tpot_ms": 25}, {"tpot_ms": 1000}, {"tpot_ms": 60, "ttft_ms": 400}]))
def test_a_given_fleet_is_judged_as_the_search_judges_it(load, targets):
    replicas = plan(**SHORT, **load, **targets).fleet.replicas
    assert not plan(**SHORT, **load, **targets, replicas=replicas).problems
    assert replicas == 1 or plan(**SHORT, **load, **targets, replicas=replicas - 1).problems


@pytest.mark.parametrize("more", [{"think_time": 10}, {"latency_ms": 600_000}])
def test_clients_are_not_left_in_a_queue_to_meet_a_tpot_target(more):
    result = plan("Qwen3-32B", tp=2, pp=1, concurrency=300, input_len=4000, tpot_ms=100, **more)
    assert result.ttft_ms.mean < 5000


def test_chats_get_the_router_that_keeps_their_history_unless_one_is_named():
    chats = SHORT | {"rate": 40, "input_len": 8000, "cache_hit": 0.9}
    chosen, named = plan(**chats), plan(**chats, router="round-robin")
    assert (chosen.fleet.router, named.fleet.router) == ("prefix", "round-robin")
    assert chosen.fleet.gpus < named.fleet.gpus
    assert "--policy cache_aware" in " ".join(chosen.launch.advice)
    assert plan(**SHORT, rate=40).fleet.router == "least-busy"


def test_chats_that_the_caches_forget_anyway_get_the_least_busy_router():
    chats = {"gpu": "l40s", "tp": 1, "pp": 1, "rate": 12, "cache_hit": 0.8, "input_len": 6000, "think_time": 30}
    chosen, named = (plan("Qwen3-14B", **chats, ttft_ms=2000, router=router).fleet for router in (None, "prefix"))
    assert (chosen.router, chosen.gpus < named.gpus) == ("least-busy", True)


@pytest.mark.parametrize("prefix", [400, 5000])
def test_a_chat_has_its_shared_prefix_once_before_its_turns(prefix):
    result = plan(turns=4, input_len=1000, output_len=200, shared_prefix=prefix, concurrency=2)
    assert result.load.input_len == prefix + 2.5 * 1000 + 1.5 * 200


def test_requests_that_the_engine_would_reject_fail_the_plan_with_their_share():
    tail = {"rate": 5, "input_len": 1500, "input_p95": 4000, "output_len": 96, "max_model_len": 4096}
    with pytest.raises(InfeasibleError, match=r"reject 5% of the requests.*--max-rejected 0.055"):
        plan(**tail)
    assert "reject the 5%" in " ".join(plan(**tail, max_rejected=0.055).warnings)


def test_a_context_beyond_the_trained_length_names_yarn():
    with pytest.raises(api.RoofcastError, match="YaRN"):
        plan(input_len=60_000)


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"rate": 5, "think_time": 10}, "--think-time"),
        ({"rate": 5, "burst_seconds": 3}, "--burst-seconds"),
        ({"statistic": "p99"}, "--slo-percentile"),
        ({"concurrency": 5, "utilisation": 0.5}, "--utilisation"),
        ({"rate": 5, "replicas": 2, "utilisation": 0.5}, "--utilisation"),
        ({"router": "prefix"}, "--router"),
        ({"gpu_hour": 2, "prefill_gpu_hour": 3}, "prefill workers"),
        ({"language_model_only": True}, "--language-model-only"),
        ({"state_ratio": 0.5}, "--mamba-full-memory-ratio"),
    ],
)
def test_an_option_that_would_change_nothing_is_refused(options, flag):
    with pytest.raises(InputError, match=flag):
        plan(**options)


def test_a_table_of_cases_marks_those_that_fail(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    (tmp_path / "cases.csv").write_text("rate,replicas\n1,1\n500,1\n")
    main(["plan", "Qwen3-8B", "--gpu", "h100-sxm", "--cases", str(tmp_path / "cases.csv")])
    out, err = capsys.readouterr()
    assert (out.count("overload"), "1 of 2 cases are overloaded" in err) == (1, True)
