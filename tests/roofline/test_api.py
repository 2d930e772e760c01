"""The examples in the docs work as printed."""

import re
from pathlib import Path

import pytest

from roofcast.roofline import api

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(("index", "printed"), [(0, "vllm serve Qwen/Qwen3-32B"), (1, "H100"), (2, "all-reduce")])
def test_the_python_examples(index, printed, capsys):
    exec(examples("api.md", "python")[index], {})
    assert printed in capsys.readouterr().out


def test_the_workload_file(tmp_path):
    (path := tmp_path / "load.toml").write_text(examples("planning.md", "toml")[0])
    rows = "".join(f"2026-01-05 09:00:{second:02},300,50\n" for second in range(60))
    (tmp_path / "monday.csv").write_text(f"timestamp,prompt_tokens,completion_tokens\n{rows}")
    lengths = {scenario.name: scenario.mean_input for scenario in api.read_scenarios(path)}
    assert lengths == {"normal": 700, "long": 4000, "bad day": 700, "monday": 300}


def test_paths_may_be_strings_and_prices_a_list(tmp_path):
    (tmp_path / "log.csv").write_text("prompt_tokens,completion_tokens\n20,5\n")
    (tmp_path / "day.toml").write_text("concurrency = 2")
    trace = api.read_trace(f"{tmp_path}/log.csv")
    scenarios = api.read_scenarios(f"{tmp_path}/day.toml", {"trace": trace})
    result = api.plan("Qwen3-8B", ["l40s", "h100-sxm"], scenarios, prices=api.Prices(gpu_hour=[1, 3]))
    assert (result.load.input_len, result.load.concurrency, result.cost.per_hour) == (20, 2, 1)
