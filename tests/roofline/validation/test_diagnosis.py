"""Each fault is planted in a simulated server, whose runs are like those of `bench`."""

import pytest
from msgspec.structs import replace

from roofcast.cli.app import main
from roofcast.roofline import api
from roofcast.roofline.engines import find_engine

LOADS = (1, 128, 64), (1, 512, 16), (1, 2048, 16), (4, 128, 64), (16, 128, 64), (64, 128, 64), (16, 4096, 128)


def runs(planted, untuned=(), loads=LOADS, **server):
    server = {"model": "Qwen3-8B", "gpu": "l40s", "tp": 1, "max_model_len": 8192} | server
    found = []
    for users, prompt, reply in loads:
        load = api.Workload(concurrency=users, requests=users, input_len=prompt, output_len=reply)
        run = api.MeasuredRun(load, api.Means(None, None, None), server, untuned=untuned, is_from_bench=True)
        measured = api.benchmark_of(run, {}).predict(replace(find_engine("vllm").spec.overheads, **planted))
        found.append(api.benchmark_of(replace(run, measured=measured), {}))
    return found


@pytest.mark.parametrize(
    ("planted", "server", "fault", "flag"),
    [
        ({"floor_ms": 45}, {}, "eager mode", "--enforce-eager"),
        ({}, {"enforce_eager": True, "gpu": "h100-sxm"}, "eager mode", "--enforce-eager"),
        ({}, {"kv_pool_tokens": 12_000}, "small KV pool", "--gpu-memory-utilization 1"),
        ({}, {"max_num_seqs": 4}, "low sequence limit", "--max-num-seqs 256"),
        ({"loop_sequence_us": 1500}, {}, "slow host", "--api-server-count 2"),
        ({"link_factor": 6}, {"tp": 2}, "slow link", "NCCL_P2P_DISABLE"),
        ({"kernel_factor": 2.6}, {}, "throttled card", None),
        (
            {"kernel_factor": 2, "attention_factor": 0.5},
            {"model": "Qwen3-30B-A3B", "gpu": "h100-sxm"},
            "untuned kernel",
            "VLLM_TUNED_CONFIG_FOLDER",
        ),
    ],
)
def test_a_planted_fault_is_named_alone(planted, server, fault, flag):
    diagnosis = api.diagnose(runs(planted, **server))
    assert ([(each.name, each.flag) for each in diagnosis.faults], diagnosis.is_short) == ([(fault, flag)], True)


def test_a_server_within_the_forecasts_error_has_no_fault():
    diagnosis = api.diagnose(runs({"kernel_factor": 1.1, "delay_ms": 14}))
    assert (diagnosis.faults, diagnosis.is_short) == ([], False)
    ratios = {cause.name: cause.measured_ms / cause.expected_ms for cause in diagnosis.causes}
    assert ratios == pytest.approx({"weights": 1.1, "batch": 1.1, "attention": 1.1, "prefill": 1.1, "host": 2}, rel=0.2)


def test_the_gain_is_what_the_fault_costs():
    [fault] = api.diagnose(runs({"kernel_factor": 2})).faults
    assert (fault.speed_up, fault.capacity_gain) == pytest.approx((2, 2), rel=0.07)


def test_a_fault_that_another_hides_is_named_too():
    diagnosis = api.diagnose(runs({}, kv_pool_tokens=12_000, max_num_seqs=8))
    assert ({each.name for each in diagnosis.faults}, diagnosis.limit) == (
        {"small KV pool", "low sequence limit"},
        "sequence limit",
    )


def test_the_log_proves_an_untuned_kernel_and_one_load_proves_no_cause():
    slow = {"kernel_factor": 2}
    assert [each.name for each in api.diagnose(runs(slow, loads=LOADS[:1])).faults] == ["slow steps"]
    assert [each.name for each in api.diagnose(runs(slow, untuned=("FP8",))).faults] == ["untuned kernel"]


def test_a_bench_fit_gives_plans_the_servers_settings_and_its_own_range():
    measured = runs({"kernel_factor": 1.3}, kv_pool_tokens=96_000, max_num_seqs=80, engine_version="0.36.0")
    api.fit_and_store(measured)
    load = api.Workload(concurrency=8, requests=16, input_len=900, output_len=100)
    fitted, shipped, changed = (
        api.plan("Qwen3-8B", "l40s", load, setup=api.Setup(**each))
        for each in ({}, {"use_fit": "none"}, {"kv_dtype": "fp8"})
    )
    assert (fitted.memory.kv_pool_tokens, fitted.memory.max_num_seqs, fitted.engine_version) == (96_000, 80, "0.36.0")
    assert fitted.max_model_len == 8192 < api.plan("Qwen3-8B", "l40s", api.Workload(input_len=9000)).max_model_len
    assert fitted.tpot_ms.mean / shipped.tpot_ms.mean == pytest.approx(1.3, rel=0.03)
    assert fitted.tpot_ms.high / fitted.tpot_ms.low < 1.1 < shipped.tpot_ms.high / shipped.tpot_ms.low
    assert changed.memory.kv_pool_tokens > 2 * 96_000
    assert changed.calibration.fit == fitted.calibration.fit


def test_validate_diagnoses_a_table_of_runs(tmp_path, capsys):
    rows = [
        f"Qwen3-8B;{users};{users};{prompt};{reply};{ttft:.1f};{tpot:.1f};inf;N/A".replace(".", ",")
        for (users, prompt, reply), run in zip(LOADS, runs({"kernel_factor": 2.6}), strict=True)
        for ttft, tpot in [(run.run.measured.ttft_ms, run.run.measured.tpot_ms)]
    ]
    header = (
        "Model;concurrency;requests;input-len;output_len;measured_ttft_ms;measured_tpot_ms;rate;measured_output_tok_s"
    )
    (table := tmp_path / "runs.csv").write_text("\r\n".join([header, *rows]), encoding="utf-8-sig")
    command = "vllm serve Qwen/Qwen3-8B -tp 1 --api-key secret"
    assert (
        main(["validate", str(table), "--gpu", "l40s", "--serve-command", command, "-o", str(tmp_path / "a.html")]) == 0
    )
    out, err = capsys.readouterr()
    assert "well short of what it should do: throttled card" in out
    assert ("ignored: --api-key." in err, "secret" in out + err + (tmp_path / "a.html").read_text()) == (True, False)


def test_a_server_that_is_faster_than_its_card_allows_is_not_called_sound():
    assert api.diagnose(runs({"kernel_factor": 0.25})).is_too_fast
