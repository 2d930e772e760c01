"""The frame around every command: options, errors, exit codes and tables of cases."""

import csv
import json
import os
import subprocess
import sys

import pytest

from roofcast.catalog.errors import InputError
from roofcast.cli.app import main

STEP = ["step", "Qwen3-8B", "--gpu", "l40s"]


def answer(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *(([*STEP, "--batch", value], "--batch") for value in ("0", "-1", "nan", "inf", "1e30", "1.5", "many")),
        ([*STEP, "--tp", "3"], "does not divide"),
        ([*STEP, "--weights", "fp7"], "not one of"),
        ([*STEP, "--bach", "2"], "--batch"),
        (["step", "Qwen3-8B"], "--gpu"),
        (["step", "--cases", "absent.csv"], "Cannot read"),
        (["stpe"], "Did you mean"),
        (["list", "cats"], "gpus"),
        (["show", "x" * 5000], "Unknown GPU"),
        (["calibrate", "absent.csv", "--gpu", "l40s"], "Cannot read"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(capsys, arguments, cause):
    assert main(arguments) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert cause in printed.err


def test_debug_lets_the_error_through():
    with pytest.raises(InputError):
        main(["show", "nothing", "--debug"])


def test_version_and_help(capsys):
    assert (main(["--version"]), main([])) == (0, 0)
    printed = capsys.readouterr().out
    assert printed.startswith("roofcast 0.")
    assert "Commands:" in printed


def test_vllms_spellings_mean_the_same(capsys):
    ours = answer(capsys, *STEP, "--tp", 2, "--kv-dtype", "fp8")
    assert answer(capsys, *STEP, "--tensor-parallel-size", 2, "--kv-cache-dtype", "FP8_E4M3") == ours


def test_planning_imports_nothing_heavy_and_prints_in_any_locale(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    script = f"""
import sys
from roofcast.cli.app import main
assert main({STEP}) == main(["show", "l40s"]) == main(["plan", *{STEP[1:]}]) == 0
assert not {{"torch", "triton", "pandas", "scipy", "matplotlib", "huggingface_hub"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr


def test_cases_answer_in_row_order_and_survive_a_bad_row(tmp_path, capsys):
    cases = tmp_path / "cases.csv"
    cases.write_text("My cases\n\nModel;Batch;GPU;Spec\nQwen3-8B;1.024;;TRUE\nQwen3-8B;0;;\nQwen3-8B;;b200;no\n")
    first, failed, last = answer(capsys, "step", "--cases", cases, "--gpu", "l40s")
    assert first == answer(capsys, *STEP, "--batch", 1024, "--spec")
    assert "--batch" in failed["error"]
    assert last == answer(capsys, "step", "Qwen3-8B", "--gpu", "b200")


def test_cases_find_files_beside_the_table(tmp_path, capsys):
    (tmp_path / "mine").mkdir()
    config = {"model_type": "llama", "hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    (tmp_path / "mine" / "config.json").write_text(json.dumps(config | {"intermediate_size": 1024, "vocab_size": 1000}))
    (tmp_path / "cases.csv").write_text("model,gpu\nmine,l40s\n")
    assert answer(capsys, "step", "--cases", tmp_path / "cases.csv")[0]["step_ms"] > 0


def test_cases_print_a_table_and_point_out_a_mistyped_column(tmp_path, capsys):
    (tmp_path / "cases.csv").write_text("model,gpu,bacth\nQwen3-8B,l40s,4\nQwen3-8B,[red]x,4\n")
    assert main(["step", "--cases", str(tmp_path / "cases.csv")]) == 0
    printed = capsys.readouterr()
    assert " ms" in printed.out
    assert "Unknown GPU '[red]x'" in printed.out
    assert "Did you mean 'batch'" in printed.err


@pytest.mark.parametrize("name", ["trt", "TRT", "TensorRT-LLM"])
def test_an_engine_may_go_by_another_name(capsys, name):
    assert answer(capsys, "plan", *STEP[1:], "--engine", name)["engine"] == "trtllm"


def test_a_cell_with_a_unit_means_what_the_flag_does(tmp_path, capsys):
    (tmp_path / "cases.csv").write_text("model,context\nQwen3-8B,32k\nQwen3-8B,32K\nQwen3-8B,32q\n")
    thousands, binary, failed = answer(capsys, "model", "--cases", tmp_path / "cases.csv")
    assert (thousands["context"], binary["context"]) == (32_000, 32_768)
    assert "--context" in failed["error"]


def test_a_warning_is_said_once_for_all_the_cases_that_it_applies_to(tmp_path, capsys):
    (tmp_path / "cases.csv").write_text("model,gpu,batch\n70b,h200-sxm,1\n70b,h200-sxm,2\n")
    for _ in range(2):
        assert main(["step", "--cases", str(tmp_path / "cases.csv")]) == 0
        assert capsys.readouterr().err.count("architecture is estimated") == 1


@pytest.mark.parametrize("arguments", [["list", "gpus"], [*STEP, "--json"], ["--help"]])
def test_a_closed_pipe_ends_it_quietly(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run(
            [sys.executable, "-m", "roofcast.cli", *arguments], stdout=pipe, stderr=subprocess.PIPE, check=False
        )
    assert (done.returncode, done.stderr) == (141, b"")


def test_cases_as_csv_hold_the_question_and_the_figures_of_the_json(tmp_path, capsys):
    (tmp_path / "cases.csv").write_text("model,gpu,concurrency\nQwen3-8B,l40s,4\n=1+1,l40s,4\n")
    expected = answer(capsys, "plan", "--cases", tmp_path / "cases.csv")[0]
    assert main(["plan", "--cases", str(tmp_path / "cases.csv"), "--csv"]) == 0
    first, failed = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (first["model"], first["concurrency"], first["error"]) == ("Qwen3-8B", "4", "")
    assert float(first["tpot_ms.p95"]) == expected["tpot_ms"]["p95"]
    assert (failed["model"], failed["tpot_ms.p95"], bool(failed["error"])) == ("'=1+1", "", True)
