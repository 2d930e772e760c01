"""The benchmark commands that would check a plan."""

import shlex

from ..engines.budget import Deployment, Memory
from ..engines.shell import as_argument, beyond_one, command_line
from ..workload.workload import Workload

_RISING_CONCURRENCY = "2 4 8 16 32 64 128"


def benchmarks(tool: str, deployment: Deployment, workload: Workload, replicas: int) -> dict[str, str]:
    """Each has its own seed, or it would find the prompts of the one before in the server's prefix cache."""

    def bench(prompt: int, reply: int, load: str, seed: int | str) -> str:
        return f"{tool} --random-input-len {prompt} --random-output-len {reply} {load} --seed {seed}"

    def users(count: int) -> str:
        return f"--max-concurrency {count} --num-prompts {10 * count}"

    usual = round(workload.mean_input), round(workload.mean_output)
    short = max(1, min(128, deployment.max_model_len // 8))
    long = max(1, min(8192, deployment.max_model_len - 2 * short))
    if rate := (workload.design_rate or 0) / replicas:
        planned = f"--request-rate {rate:.3g} --num-prompts {max(100, round(120 * rate))}"
    else:
        planned = users(-(-workload.clients // replicas))
    rising = bench(*usual, "--max-concurrency $users --num-prompts $((10 * users))", seed="$users")
    return {
        **({} if planned == users(1) else {"one replica's planned load": bench(*usual, planned, seed=1)}),
        "one user": bench(*usual, users(1), seed=3),
        "rising concurrency": f"for users in {_RISING_CONCURRENCY}; do {rising}; done",
        "long prompts, short replies": bench(long, short, users(8), seed=5),
        "short prompts, long replies": bench(short, min(long, 2048), users(8), seed=7),
    }


def benchmark_tool(deployment: Deployment, memory: Memory) -> str:
    """Its result file records the set-up, so that `roofcast validate` has little or nothing to ask."""
    flags: dict[str, object] = {"--model": as_argument(deployment.model.name), "--dataset-name": "random"}
    if deployment.engine.name == "sglang":
        words = ["python", "-m", "sglang.bench_serving", "--backend", "sglang"]
        return command_line(words, flags | {"--random-range-ratio": 1, "--output-file": "results.jsonl"})
    setup = {
        "gpu": deployment.gpu.id,
        "engine": deployment.engine.name,
        "engine_version": deployment.engine.version,
        "tp": deployment.tp,
        "pp": beyond_one(deployment.pp),
        "expert_parallel": deployment.expert_parallel and "true",
        "weights": deployment.model.converted_from and deployment.model.weights,
        "kv_dtype": memory.kv_dtype,
        "memory_fraction": deployment.memory_fraction,
        "max_num_seqs": deployment.max_num_seqs,
        "max_num_batched_tokens": deployment.max_num_batched_tokens,
    }
    metadata = shlex.join(f"{key}={value}" for key, value in setup.items() if value)
    command = command_line(["vllm", "bench", "serve"], flags | {"--ignore-eos": True, "--save-result": True})
    return f"{command} --metadata {metadata}"
