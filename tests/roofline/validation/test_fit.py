"""A fit belongs to the deployment that it was made on, and is never lost."""

import json
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from roofcast.cli.app import main
from roofcast.roofline import api
from roofcast.roofline.engines import find_engine
from roofcast.roofline.engines.fit_store import stored_fits

MODEL = "Qwen/Qwen3-8B"
FIXTURES = Path(__file__).parents[2] / "fixtures"
RUN = {"model_id": MODEL, "completed": 40, "total_input_tokens": 20_000, "total_output_tokens": 4000}


def results(folder, gpu="h100-sxm", users=(1, 4, 16, 40), **slower):
    """Benchmarks of a server whose overheads differ from the shipped ones by `slower`."""
    paths = [folder / f"{gpu}-{count}.json" for count in users]
    for path, count in zip(paths, users, strict=True):
        path.write_text(json.dumps(run := RUN | {"gpu": gpu, "max_concurrency": count, "mean_tpot_ms": 1}))
        means = api.benchmark_of(api.read_runs(path)[0], {}).predict(
            replace(find_engine("vllm").spec.overheads, **slower)
        )
        measured = {"mean_ttft_ms": means.ttft_ms, "mean_tpot_ms": means.tpot_ms}
        path.write_text(json.dumps(run | measured | {"output_throughput": means.output_tok_s}))
    return list(map(str, paths))


def tpot(model=MODEL, gpu="h100-sxm", **options):
    return api.solve(api.Job.of(model, **options), gpu).plan.tpot_ms.mean


def added_ms(*arguments, **options):
    return tpot(*arguments, **options) - tpot(*arguments, **options, use_fit="none")


@pytest.fixture
def slow_h100(home):
    """A stored fit of Qwen3-8B whose host adds 3 ms to a step, and whose kernels take half as long again."""
    fit, shipped = json.loads((FIXTURES / "engine-fit-format-3.json").read_text()), find_engine("vllm").spec.overheads
    fit["constants"] = {"step_ms": shipped.step_ms + 3, "kernel_factor": 1.5 * shipped.kernel_factor}
    fit["engine_version"] = str(find_engine("vllm").version)
    (home / "fits").mkdir(parents=True)
    (home / "fits" / "slow.json").write_text(json.dumps(fit))


def test_a_fit_recovers_a_slow_host_and_later_plans_use_it(tmp_path, capsys):
    paths = results(tmp_path, step_ms=4.0, sequence_us=60)
    assert main(["validate", paths[0], "--fit"]) == 2
    assert main(["validate", *paths, "--fit"]) == 0
    shipped, _, left_out = capsys.readouterr().out.split("TPOT, ms")[-1].split()[:3]
    assert float(left_out[:-1]) < 5 < 25 < float(shipped[:-1])
    assert added_ms() == pytest.approx(3.8, rel=0.2)
    assert "your 4 benchmarks" in api.plan(MODEL, "h100-sxm").calibration.engine_overheads


def test_each_deployment_gets_a_fit_of_its_own_and_none_is_replaced(tmp_path, capsys):
    h100, l40s = (results(tmp_path, gpu, (1, 8), step_ms=ms) for gpu, ms in (("h100-sxm", 2.0), ("l40s", 6.0)))
    assert main(["validate", *h100, *l40s, "--fit"]) == main(["validate", *h100, "--fit"]) == 0
    capsys.readouterr()
    assert main(["list", "fits", "--json"]) == 0
    fits = json.loads(capsys.readouterr().out)
    assert len({fit["name"] for fit in fits}) == 3
    assert sorted(fit["subject"]["gpu"] for fit in fits) == ["h100-sxm", "h100-sxm", "l40s"]
    assert [[run["concurrency"] for run in fit["runs"]] for fit in fits] == [[1, 8]] * 3
    assert api.plan(MODEL, "h100-sxm").calibration.fit == fits[0]["name"]


@pytest.mark.usefixtures("slow_h100")
def test_a_fit_applies_in_full_to_its_deployment_and_its_host_to_that_card_and_engine():
    assert added_ms() == added_ms(engine_version=str(find_engine("vllm").version).removesuffix(".0")) > 5
    for other in ({"model": "Qwen3-14B"}, {"tp": 2}, {"weights": "fp8"}):
        assert added_ms(**other) == pytest.approx(3, abs=0.05)
    for unrelated in ({"gpu": "b200"}, {"engine": "sglang"}, {"engine_version": "0.20"}):
        assert added_ms(**unrelated) == 0


@pytest.mark.usefixtures("slow_h100")
def test_a_named_fit_is_used_anywhere_with_a_warning(capsys):
    assert added_ms(gpu="b200") == 0 < tpot(gpu="b200", use_fit="slow") - tpot(gpu="b200") - 3
    assert main(["plan", MODEL, "--gpu", "b200", "--use-fit", "slow"]) == 0
    assert "made on another card" in capsys.readouterr().err
    with pytest.raises(api.InputError, match=r"no fit 'slwo'.*Did you mean"):
        tpot(use_fit="slwo")


@pytest.mark.usefixtures("slow_h100")
@pytest.mark.parametrize(("more", "warns"), [([], True), (["--use-fit", "none"], False)])
def test_compare_says_when_only_some_cards_have_a_fit(capsys, more, warns):
    assert main(["compare", "h100-sxm", "l40s", "--model", MODEL, *more]) == 0
    assert ("Only some cards have a fit" in capsys.readouterr().err) == warns


def test_a_fit_that_fails_on_the_runs_left_out_is_kept_and_not_used(tmp_path, capsys):
    for users, ms in ((4, 6), (5, 90)):
        (tmp_path / f"{ms}.json").write_text(json.dumps(RUN | {"max_concurrency": users, "mean_tpot_ms": ms}))
    assert main(["validate", *map(str, tmp_path.glob("*.json")), "--gpu", "h100-sxm", "--fit"]) == 0
    assert "Plans will not use" in capsys.readouterr().err
    assert (len(stored_fits()), added_ms()) == (1, 0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_fit_that_records_no_card_opens_whole_and_is_used_when_named(home, version):
    (home / "engines").mkdir(parents=True)
    path = shutil.copy(FIXTURES / f"engine-fit-format-{version}.json", home / "engines" / "vllm.json")
    written, [entry] = json.loads(path.read_text()), stored_fits()
    assert written["overheads"].items() <= entry.fit.constants.items()
    assert (entry.name, entry.fit.run_count) == ("vllm", written["runs"])
    assert tpot() == tpot(use_fit="none") < tpot(use_fit="vllm")
    assert "--use-fit vllm" in " ".join(api.plan(MODEL, "h100-sxm").notes)


def test_a_damaged_fit_is_passed_over_with_a_warning(home):
    (home / "fits").mkdir(parents=True)
    (home / "fits" / "cut.json").write_text('{"runs": ')
    assert "cannot be used" in api.plan(MODEL, "h100-sxm").warnings[0]


@pytest.mark.parametrize(
    ("second", "cause"), [({"max_concurrency": 4}, "two different loads"), ({"num_prompts": 400}, "360 requests")]
)
def test_repeats_of_one_load_and_runs_that_mostly_failed_are_not_fitted(tmp_path, capsys, second, cause):
    for name, run in (("a", {"max_concurrency": 4}), ("b", {"max_concurrency": 8} | second)):
        (tmp_path / f"{name}.json").write_text(json.dumps(RUN | {"mean_tpot_ms": 20} | run))
    assert main(["validate", *map(str, tmp_path.glob("*.json")), "--gpu", "h100-sxm", "--fit"]) == 2
    assert (cause in capsys.readouterr().err, stored_fits()) == (True, [])
