import pytest

from roofcast.roofline import api

MODEL = "Qwen/Qwen3-8B"


@pytest.mark.parametrize(
    ("command", "setup", "ignored"),
    [
        (
            f"A=1 /bin/vllm serve {MODEL} -tp 2 \\\n --max_model_len=32K --port 1 --enforce-eager | tee log",
            {"tp": 2, "max_model_len": 32_768, "enforce_eager": True},
            ("--port",),
        ),
        (
            f"python -m sglang.launch_server --model-path {MODEL} --disable-radix-cache --quantization fp8",
            {"engine": "sglang", "no_prefix_caching": True, "weights": "fp8"},
            (),
        ),
        (
            f"""vllm serve {MODEL} --speculative-config '{{"method": "ngram", "num_speculative_tokens": 4}}'""",
            {"speculative": "ngram", "draft_tokens": 4},
            (),
        ),
    ],
)
def test_a_command_gives_the_set_up(command, setup, ignored):
    job = api.Job.of(serve_command=command)
    assert (job.model, job.setup.given, job.ignored_flags) == (MODEL, setup, ignored)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_plans_own_command_gives_the_same_plan(engine):
    first = api.solve(api.Job.of(MODEL, engine=engine, tp=2, kv_dtype="fp8", enforce_eager=True), "l40s").plan
    again = api.solve(api.Job.of(serve_command=first.launch.command), "l40s").plan
    assert (again.launch.command, again.tpot_ms) == (first.launch.command, first.tpot_ms)


def test_an_option_outranks_the_command_which_is_never_run(tmp_path):
    job = api.Job.of(serve_command=f"vllm serve {MODEL} -tp 2 --x $(touch {tmp_path}/ran); touch {tmp_path}/ran", tp=4)
    assert (job.setup.tp, list(tmp_path.glob("ran*"))) == (4, [])


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("ollama serve", "must hold"),
        ("vllm serve 'x", "never closed"),
        ("vllm serve x -tp two", "-tp in"),
        ("vllm serve", "No model"),
    ],
)
def test_a_bad_command_names_its_fault(command, cause):
    with pytest.raises(api.InputError, match=cause):
        api.Job.of(serve_command=command)


def test_flags_that_change_speed_are_modelled():
    def plan(flags):
        load = {"concurrency": 4, "input_len": 4000, "shared_prefix": 3900}
        return api.solve(api.Job.of(serve_command=f"vllm serve {MODEL} {flags}", **load), "h100-sxm").plan

    usual, eager, uncached = map(plan, ("", "--enforce-eager", "--no-enable-prefix-caching"))
    assert eager.tpot_ms.mean > 1.5 * usual.tpot_ms.mean
    assert (uncached.cache_hit_share, uncached.ttft_ms.mean > 3 * usual.ttft_ms.mean) == (0, True)
