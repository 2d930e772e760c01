"""`calibrate`, `show`, `list` and `step`, as a user runs them."""

import json

import pytest
from made_up import DEVICE, gemms, profile_of, stored, timed
from msgspec.structs import replace

from roofcast.cli.app import main
from roofcast.cli.commands.show import print_profile
from roofcast.roofline.operations import Gemm, Read
from roofcast.roofline.profiles.profile import Device, Skip, Telemetry
from roofcast.roofline.profiles.store import load_profile, stored_profiles
from roofcast.roofline.profiles.timings import timings_csv


@pytest.fixture
def run(capsys):
    def run(*arguments, exit_code=0):
        assert main(list(map(str, arguments))) == exit_code
        printed = capsys.readouterr()
        return printed.err if exit_code else json.loads(printed.out) if "--json" in arguments else printed.out

    return run


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "timings.csv"
    path.write_text(timings_csv(gemms(0.25, source="published")))
    return path


def test_timings_shown_as_csv_calibrate_to_the_same_answers(run, tmp_path):
    (tmp_path / "l40s.csv").write_text(run("show", "l40s", "--csv"))
    run("calibrate", tmp_path / "l40s.csv", "--gpu", "l40s", "-o", tmp_path / "again.json")
    shipped, again = (run("step", "Qwen3-8B", "--gpu", gpu, "--json") for gpu in ("l40s", tmp_path / "again.json"))
    assert again["step_ms"] == pytest.approx(shipped["step_ms"])
    assert again["step_ms"] == pytest.approx(sum(op["ms"] for op in again["ops"]))


def test_a_stored_calibration_is_used_by_itself_and_named(run, table):
    before = run("step", "Qwen3-8B", "--gpu", "h100-sxm", "--json")
    run("calibrate", table, "--gpu", "h100-sxm")
    after = run("step", "Qwen3-8B", "--gpu", "h100-sxm", "--json")
    assert after["step_ms"] > 2 * before["step_ms"]
    assert stored_profiles()[0].name in after["calibration"]["description"]


def test_a_card_outside_the_catalog_needs_its_memory(run, table):
    assert "--memory-gib" in run("calibrate", table, "--gpu", "Z9000", exit_code=2)
    run("calibrate", table, "--gpu", "Z9000", "--memory-gib", 32)
    assert run("step", "Qwen3-8B", "--gpu", "z9000", "--json")["calibration"]["source"] == "published"


def test_a_merged_profile_names_no_machine(run, table, tmp_path):
    probe = stored(profile_of(gemms(dtype="fp8"), replace(DEVICE, host="node-7", uuid="GPU-1", ecc=True)))
    run("calibrate", probe, table, "--credit", "The lab", "-o", tmp_path / "merged.json")
    merged = load_profile(tmp_path / "merged.json")
    assert (merged.device, merged.credits) == (replace(DEVICE, ecc=True), ["The lab"])
    assert {row.op.dtype for row in merged.measurements} == {"bf16", "fp8"}
    assert "one card" in run("calibrate", probe, "--gpu", "l40s", exit_code=2)


def test_calibrate_refuses_what_would_lose_or_mislead(run, table):
    before = table.read_text()
    assert "command's inputs" in run("calibrate", table, "--gpu", "l40s", "-o", table, exit_code=2)
    assert table.read_text() == before
    table.write_text("op,dtype,m,n,k,us\ngemm,bf16,1,8192,8192,0.05\n")
    assert "microseconds" in run("calibrate", table, "--gpu", "l40s", exit_code=2)
    assert stored_profiles() == []


def test_show_puts_measured_beside_datasheet(run):
    stored(profile_of(gemms(0.5)))
    [line] = [line for line in run("show", "h100-sxm").splitlines() if line.startswith("Matmul bf16  ")]
    assert line.split()[2:] == ["probed:", "library", "989", "TFLOP/s", "495", "TFLOP/s", "50%"]


def test_show_says_what_is_borrowed(run):
    assert {figure["source"] for figure in run("show", "rtx-4090", "--json")["figures"]} == {"borrowed"}
    assert "no timings" in run("show", "rtx-4090", "--csv", exit_code=2)


def test_show_takes_a_profile_too_thin_to_plan_from(run):
    path = stored(profile_of([timed(Read("fp32", 2**30))], Device(name="Z9000")))
    assert "1,675 GB/s" in run("show", path)


def test_a_profile_prints_its_skips_and_warnings_as_plain_text(capsys):
    skip = Skip(op=Gemm("fp8", 1, 8, 8), impl="triton", reason="no [b]FP8[/b] unit", cause="unsupported")
    rows = gemms(telemetry=Telemetry(throttle=("thermal",)))
    print_profile(profile_of(rows, Device(name="\x1b[2J[/]Z"), skips=[skip], warnings=["another process"]))
    printed = capsys.readouterr()
    assert all(text in printed.out for text in ("[/]Z", "no [b]FP8[/b] unit", "thermal in 24 of 24"))
    assert "\x1b" not in printed.out
    assert "another process" in printed.err


def test_the_lists_survive_a_damaged_profile(run):
    path = stored(profile_of(gemms()))
    path.with_name("broken.json").write_text("{")
    profiles = run("list", "profiles", "--json")
    assert [(entry["name"], "error" in entry) for entry in profiles[:2]] == [(path.stem, False), ("broken", True)]
    assert path.stem in run("list", "profiles")
    assert run("list", "gpus").splitlines()[2].split()[:2] == ["h100-sxm", "yours"]
    assert "Qwen/Qwen2.5-72B-Instruct-AWQ" in run("list", "models")


def test_step_warns_of_what_it_cannot_vouch_for(run):
    warnings = " ".join(run("step", "70b", "--gpu", "l40s", "--weights", "int4", "--batch", 64, "--json")["warnings"])
    assert all(text in warnings for text in ("borrowed from H100 SXM for int4 matmul", "estimated", "does not fit"))


def test_step_prints_each_operation(run):
    printed = run("step", "Qwen3-30B-A3B", "--gpu", "b200", "--phase", "prefill", "--tp", 2)
    assert all(name in printed for name in ("experts", "prefill attention", "all-reduce", "Prefill of 1 × 1,024"))
