"""The examples in the docs work as printed."""

import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from made_up import gemms, profile_of, stored

import roofcast
from roofcast.roofline import api

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    ("index", "printed"), [(0, "vllm serve Qwen/Qwen3-32B"), (1, "H100"), (2, "40960"), (3, "all-reduce")]
)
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


def test_every_tabular_answer_is_a_frame(tmp_path):
    (log := tmp_path / "log.csv").write_text("prompt_tokens,completion_tokens\n20,5\n")
    assert api.simulate(log, step_ms=(10, 0), kv_pool_tokens=1000).to_frame()["tpot_ms.mean"][0] == pytest.approx(10)
    result = api.plan("Qwen3-8B", "l40s", setup=api.Setup(max_num_seqs=2), sweep=True)
    assert result.to_frame()["fleet.gpus"].tolist() == [1]
    assert result.sweep.to_frame().concurrency.tolist() == [1, 2, 4]
    assert result.scenarios.to_frame()["load.input_len"].tolist() == [1024]
    rates = api.compare(["h100-sxm", "l40s"]).to_frame().set_index(["card", "figure"])
    assert rates.datasheet["L40S", "bandwidth"] == pytest.approx(864e9)
    profile = stored(profile_of(gemms(0.1)))
    assert api.check(profile).to_frame().short.all()
    assert api.check(str(profile), against=profile).healthy


def test_the_package_offers_the_stable_names_and_loads_none_until_asked():
    assert all(getattr(roofcast, name) is getattr(api, name) for name in roofcast.__all__)
    assert {"plan", "compare", "Workload"} <= set(roofcast.__all__)
    script = "import roofcast, sys; print([name for name in sys.modules if name.startswith(('numpy', 'roofcast.'))])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_names_and_paths_are_alike(tmp_path):
    api.save_profile(api.calibrate("h100-sxm").profile, str(path := tmp_path / "card.json"))
    assert api.plan("Qwen3-8B", path).tpot_ms == api.plan("Qwen3-8B", str(path)).tpot_ms
    assert api.summarize_card(path) == api.summarize_card(str(path)) == api.summarize_card(api.calibrate(path))
    assert len(api.compare([path, "l40s"], baseline=path).cards) == 2
    assert api.fits("Qwen3-8B", path)[0].fits
    assert api.Job.of("Qwen3-8B", precisions="fp8,int4").precisions == ("fp8", "int4")


@pytest.mark.parametrize(
    "call",
    [
        lambda: api.plan("Qwen3-8B", 4090),
        lambda: api.plan(None, "l40s"),
        lambda: api.plan("Qwen3-8B", "l40s", {"rate": 3}),
        lambda: api.plan("Qwen3-8B", "l40s", rate=3),
        lambda: api.solve("Qwen3-8B", "l40s"),
        lambda: api.Job.of("Qwen3-8B", precisions="fp7"),
        lambda: api.Job.of("Qwen3-8B", rate=[3]),
        lambda: api.Job.of("Qwen3-8B", price="cheap"),
        lambda: api.Sizing(precisions="fp8"),
        lambda: api.Workload(rate="fast"),
        lambda: api.Workload(trace="log.csv"),
        lambda: api.compare([1, 2]),
        lambda: api.summarize_card(None),
        lambda: api.read_trace(3),
        lambda: api.time_step("Qwen3-8B", "l40s", "train", 1, 1),
        lambda: api.time_step("Qwen3-8B", "l40s", "decode", 0, 1),
        lambda: api.Stepper("Qwen3-8B", "l40s"),
    ],
)
def test_a_bad_argument_is_an_input_error(call):
    with pytest.raises(api.InputError):
        call()


@pytest.mark.parametrize("collect", [set, iter, lambda names: dict.fromkeys(names).keys(), numpy.array])
def test_any_collection_stands_for_a_list(collect):
    assert api.fits(collect(["Qwen3-8B"]), "l40s") == api.fits(["Qwen3-8B"], "l40s")


def test_numpys_booleans_are_booleans():
    assert api.calibrate("l40s", spec=numpy.True_) == api.calibrate("l40s", spec=True)
