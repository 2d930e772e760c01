import json
import shlex

import pytest

from roofcast.catalog.gpus import find_gpu
from roofcast.catalog.models.builtin import catalog_names
from roofcast.cli.app import main
from roofcast.roofline import api


def plan(model, **options):
    return api.solve(api.Job.of(model, tp=1, **options), "l40s").plan


def test_the_answers_come_in_the_order_asked_and_agree_with_a_plan(capsys):
    assert main(["fits", "Qwen3-32B", "Qwen3-8B", "DeepSeek-V3", "--gpu", "l40s", "--json"]) == 0
    large, small, huge = json.loads(capsys.readouterr().out)
    assert [(each["fits"], each["max_model_len"]) for each in (large, small, huge)] == [
        (False, 0),
        (True, 40_960),
        (False, 0),
    ]
    assert (large["instead"]["weights"], huge["instead"]) == ("fp8", None)
    alone = plan("Qwen3-8B")
    assert small["requests_at_once"] == alone.requests_that_fit
    assert (small["tok_s"], small["source"]) == (pytest.approx(1e3 / alone.tpot_ms.mean, rel=0.02), "published")


def test_the_longest_context_is_the_last_that_starts_and_is_what_auto_takes():
    (fitting,) = api.fits("Qwen3-32B", "l40s", weights="fp8")
    assert plan("Qwen3-32B", weights="fp8", max_model_len="auto").max_model_len == fitting.max_model_len
    with pytest.raises(api.InfeasibleError):
        plan("Qwen3-32B", weights="fp8", max_model_len=fitting.max_model_len + 256)


def test_with_no_model_it_goes_through_the_catalog(capsys):
    assert main(["fits", "--gpu", "t4", "--max-model-len", "8k"]) == 0
    said = capsys.readouterr().out
    assert all(name in said for name in catalog_names())


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", "llama.cpp"])
def test_models_that_share_a_card_each_start_in_what_the_others_leave(engine):
    shared = api.fits(["Qwen3-8B", "Qwen3-4B", "Qwen3-0.6B"], "l40s", together=True, engine=engine)
    assert [shlex.split(each.command)[-2:] for each in shared] == [["--port", str(each.port)] for each in shared]
    assert len({each.port for each in shared}) == 3
    a_token = [layers * 2 * 8 * 128 * 2 for layers in (36, 36, 28)]
    held = sum(
        each.weight_bytes + each.requests_at_once * 1280 * size for each, size in zip(shared, a_token, strict=True)
    )
    assert 0.7 < held / find_gpu("l40s").memory_bytes < 0.97


def test_vllms_fractions_leave_room_for_each_context_and_hold_each_model():
    shared = api.fits(["Qwen3-8B", "Qwen3-8B"], "l40s", together=True)
    assert sum(each.memory_fraction for each in shared) < 0.97
    for each in shared:
        result = plan(each.model, memory_fraction=each.memory_fraction, max_model_len=each.max_model_len)
        assert each.command == f"{result.launch.command} --port {each.port}"


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("Qwen3-14B Qwen3-8B --together", 1, "GiB short"),
        ("Qwen3-32B Qwen3-8B --together", 1, "does not fit even alone"),
        ("Qwen3-8B --input-len 100000", 1, "exceeds its context"),
        ("Qwen3-32B", 1, "if quantised"),
        ("Qwen3-8B --together", 2, "two models"),
    ],
)
def test_a_no_is_exit_1_and_says_why(words, code, said, capsys):
    assert main(["fits", *words.split(), "--gpu", "l40s"]) == code
    assert said in "".join(capsys.readouterr())
