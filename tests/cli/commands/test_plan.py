import json
import subprocess
import sys

import pytest

from roofcast.cli.app import main
from roofcast.roofline.profiles.store import new_profile_path, save_profile, shipped_profile

PLAN = ["plan", "Qwen3-8B", "--gpu", "h100-sxm"]


@pytest.fixture
def answer(capsys):
    def answer(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return answer


def test_json_has_the_documented_fields(answer):
    plan = answer(*PLAN, "--concurrency", 8)
    assert plan["memory"].keys() >= {"weight_bytes", "kv_pool_bytes", "kv_pool_tokens"}
    assert plan["ttft_ms"].keys() == plan["tpot_ms"].keys() == {"mean", "p50", "p95", "p99", "low", "high"}
    assert plan["output_tok_s"].keys() == {"mean", "low", "high"}
    assert plan["calibration"]["source"] in ("probed", "published")
    assert (plan["fleet"]["replicas"], plan["fleet"]["gpus"], plan["warnings"]) == (1, 1, [])


def test_vllms_spellings_and_units_of_time(answer):
    ours = "--tp 2 --pp 1 --kv-dtype fp8 --memory-fraction 0.8 --ttft-slo 2000"
    ours += " --weights int4 --max-model-len 32768 --max-num-batched-tokens 4000"
    theirs = "--tensor-parallel-size 2 --pp 1 --kv-cache-dtype fp8_e4m3 --gpu-memory-utilization 0.8 --ttft-slo 2s"
    theirs += " --quantization awq --max-model-len 32K --max-num-batched-tokens 4k"
    assert answer(*PLAN, *ours.split()) == answer(*PLAN, *theirs.split())


def test_the_text_shows_every_part_and_keeps_names_as_text(tmp_path, capsys):
    (load := tmp_path / "load.toml").write_text('rate = 2\n[normal]\n["[bold]bad[/] day"]\nrate = 20\n')
    options = "--pp 1 --max-num-seqs 16 --sweep --price 2.5 --api-price 1 --spare 1 --latency-slo 1min"
    assert main([*PLAN, "--workload", str(load), *options.split()]) == 0
    text = capsys.readouterr().out
    parts = ["Assuming 1,024 tokens in and 256", "Calibrated", "Datasheet", "Activations", "[bold]bad[/] day"]
    parts += ["runners-up", "Losing one node", "breaks even", "concurrency rises", "vllm serve", "vllm bench serve"]
    assert [part for part in parts if part not in text] == []


def test_a_trace_with_its_own_column_names(tmp_path, answer):
    (log := tmp_path / "log.csv").write_text("at_s,a,b\n" + "".join(f"{n / 2},300,40\n" for n in range(200)))
    plan = answer(*PLAN, "--tp", 1, "--pp", 1, "--trace", log, "--trace-columns", "input=a,output=b,time=at_s")
    assert (plan["load"]["rate"], plan["output_tok_s"]["mean"]) == pytest.approx((2, 80))


def test_a_logged_request_may_be_shorter_than_the_shared_prefix(tmp_path, answer):
    (log := tmp_path / "log.csv").write_text("isl,osl\n100,28\n3000,28\n")
    assert answer(*PLAN, "--trace", log, "--concurrency", 1, "--shared-prefix", 600)["tpot_ms"]["mean"] > 0


def test_with_no_gpu_named_the_newest_profile_is_used(capsys):
    assert main(PLAN[:2]) == 2
    assert "--gpu" in capsys.readouterr().err
    profile = shipped_profile("l40s")
    save_profile(profile, path := new_profile_path(profile.device))
    assert main(PLAN[:2]) == 0
    text = capsys.readouterr().out
    assert all(words in text for words in ("L40S", "probed last", path.stem))


def test_prices_and_targets_in_a_table_may_have_decimal_commas(tmp_path, answer):
    (cases := tmp_path / "cases.csv").write_text("price;ttft_slo\n2,25;2.500,5\n$3;2s\n")
    rows = answer(*PLAN, "--replicas", 1, "--cases", cases)
    assert [(row["cost"]["per_hour"], row["targets"]["ttft_ms"]) for row in rows] == [(2.25, 2500.5), (3, 2000)]


def test_a_failed_case_does_not_stop_the_rest(tmp_path, answer):
    (cases := tmp_path / "cases.csv").write_text("model,gpu,tp,ttft_slo\nQwen3-8B,l40s,3,\nQwen3-8B,l40s,1,2s\n")
    refused, answered = answer("plan", "--cases", cases)
    assert "error" in refused
    assert answered["targets"]["ttft_ms"] == 2000


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ("--concurrency 0", 2, "--concurrency"),
        ("--rate nan", 2, "--rate"),
        ("--requests 1e12", 2, "200,000"),
        ("--rate 5 --requests 50000", 2, "fleet search"),
        ("--ttft-slo -5", 2, "--ttft-slo"),
        ("--tpot-slo 5parsecs", 2, "500ms"),
        ("--tp 3", 2, "3"),
        ("--price 2,5", 2, "one price for each card"),
        ("--price nan", 2, "price"),
        ("--api-price 1", 2, "--price"),
        ("--precisions fp7", 2, "fp7"),
        ("--input-len 5000 --max-model-len 2048", 2, "--max-model-len is 2,048"),
        ("--input-len 5000000", 2, "trained length"),
        ("--max-num-batched-tokens 64 --max-num-seqs 256", 2, "at least --max-num-seqs"),
        ("--trace-columns input=a", 2, "--trace"),
        ("--tp 1 --memory-fraction 0.1", 1, "does not fit"),
        ("--tp 1 --rate 1 --ttft-slo 1ms", 1, "nearest workable"),
    ],
)
def test_refusals_are_one_line(capsys, options, code, cause):
    assert main([*PLAN, *options.split()]) == code
    captured = capsys.readouterr()
    assert (captured.out, captured.err.count("\n")) == ("", 1)
    assert cause in captured.err


def test_an_overloaded_fleet_is_shown_and_exits_1(capsys):
    assert main([*PLAN, "--rate", "200", "--replicas", "1", "--max-num-seqs", "16"]) == 1
    assert "falls short: overload" in capsys.readouterr().out


def test_planning_imports_nothing_heavy():
    heavy = "{'torch', 'pandas', 'scipy', 'matplotlib', 'huggingface_hub'}"
    script = f"import sys; from roofcast.cli.app import main; sys.exit(main({PLAN}) or len({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-P", "-c", script], capture_output=True).returncode == 0
