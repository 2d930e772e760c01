"""An option is declared once, and an engine is one module and one entry."""

import json
import sys
from types import SimpleNamespace

import pytest

from roofcast.catalog import files
from roofcast.cli.app import main
from roofcast.cli.commands.compare import compare
from roofcast.cli.commands.plan import plan
from roofcast.roofline import api
from roofcast.roofline.engines import Engine
from roofcast.roofline.schema.job import OPTIONS

CHOSEN = {"tp": 2, "rate": 3.5, "ttft_ms": 900, "spare": 1, "gpu_hour": 2.0}


def test_every_field_of_a_job_is_an_option_of_the_commands():
    parts = api.Setup, api.Workload, api.Targets, api.Sizing, api.Prices, api.Split, api.BatchJob
    assert {field for part in parts for field in part.__struct_fields__} - OPTIONS.keys() == {
        "name",
        "origin",
        "observed",
    }
    assert OPTIONS.keys() <= plan.options.keys()
    assert OPTIONS.keys() - compare.options.keys() == {"spec", "sweep", "replicas", "ranges"}


def test_flags_cells_and_keywords_ask_the_same_question(tmp_path, capsys):
    def answer(*arguments):
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    flags = [word for name, value in CHOSEN.items() for word in (OPTIONS[name].flags[0], str(value))]
    (tmp_path / "cases.csv").write_text(",".join(CHOSEN) + "\n" + ",".join(map(str, CHOSEN.values())))
    by_flags = answer("plan", "Qwen3-8B", "--gpu", "l40s", *flags)
    assert answer("plan", "Qwen3-8B", "--gpu", "l40s", "--cases", str(tmp_path / "cases.csv")) == [by_flags]
    assert answer("compare", "l40s", "--model", "Qwen3-8B", *flags)["serving"][0]["plan"] == by_flags
    solved = api.solve(api.Job.of("Qwen3-8B", **CHOSEN), "l40s").plan
    assert (solved.tpot_ms.mean, solved.cost.per_hour) == (by_flags["tpot_ms"]["mean"], by_flags["cost"]["per_hour"])


@pytest.mark.parametrize(
    ("options", "cause"), [({"concurency": 4}, "Did you mean 'concurrency'"), ({"tp": 0}, "between 1")]
)
def test_a_keyword_is_checked_as_a_flag_is(options, cause):
    with pytest.raises(api.InputError, match=cause):
        api.Job.of("Qwen3-8B", **options)


def test_a_new_engine_needs_only_its_module_and_its_entry(monkeypatch):
    class Toy(Engine):
        across_nodes = "it cannot"

        def pool_bytes(self, fraction, card, claims):
            return fraction * 2**30

        def command(self, deployment, memory, nodes):
            return f"toy --length {deployment.max_model_len}"

    entries = files.read_data("engines.toml")
    monkeypatch.setitem(entries, "toy", entries["trtllm"] | {"title": "Toy", "aliases": []})
    monkeypatch.setitem(sys.modules, "roofcast.roofline.engines.toy", SimpleNamespace(ENGINE=Toy))
    answer = api.plan("Qwen3-8B", "l40s", setup=api.Setup(engine="toy", memory_fraction=0.5))
    assert (answer.engine, answer.memory.kv_pool_bytes, answer.launch.command) == ("toy", 2**29, "toy --length 3072")


def test_the_assumptions_cover_every_option_that_bears_on_an_answer():
    stated = {each.option: each for each in api.assumptions(api.Job.of("Qwen3-8B", **CHOSEN))}
    only_inputs = {"--workload", "--metrics", "--metrics-interval", "--trace-columns", "--time-unit", "--trace-model"}
    left_out = {
        *only_inputs,
        "--serve-command",
        "--data-parallel-size",
        "--attn-dp-size",
        "--ep-size",
        "--sweep",
        "--ranges",
    }
    assert {option.flags[0] for option in OPTIONS.values()} - stated.keys() == left_out
    given = {flag: each.value for flag, each in stated.items() if not each.is_default}
    assert given == {"--tp": "2", "--rate": "3.5", "--ttft-slo": "900 ms", "--spare": "1", "--price": "2.00"}
