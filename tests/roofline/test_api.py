"""The examples in the docs work as printed."""

import re
from pathlib import Path

import pytest

from roofcast.roofline import api

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(("index", "printed"), [(0, "vllm serve Qwen/Qwen3-32B"), (1, "all-reduce")])
def test_the_python_examples(index, printed, capsys):
    exec(examples("api.md", "python")[index], {})
    assert printed in capsys.readouterr().out


def test_the_workload_file(tmp_path):
    (path := tmp_path / "load.toml").write_text(examples("planning.md", "toml")[0])
    assert [scenario.name for scenario in api.read_scenarios(path)] == ["normal", "long", "bad day"]
