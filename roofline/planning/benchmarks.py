"""The benchmark commands that would check a plan."""

from ..engines.setup import Deployment
from ..workload.workload import Workload

_RISING_CONCURRENCY = "2 4 8 16 32 64 128"
_SHORT, _LONG_PROMPT, _LONG_REPLY = 128, 8192, 2048  # tokens
_SECONDS_AT_A_RATE, _FEWEST_PROMPTS = 120, 100


def benchmarks(tool: str, deployment: Deployment, workload: Workload, replicas: int) -> dict[str, str]:
    """Each has its own seed, or it would find the prompts of the one before in the server's prefix cache."""

    def bench(prompt: int, reply: int, load: str, seed: int | str) -> str:
        return f"{tool} --random-input-len {prompt} --random-output-len {reply} {load} --seed {seed}"

    def users(count: int) -> str:
        return f"--max-concurrency {count} --num-prompts {10 * count}"

    usual = round(workload.mean_input), round(workload.mean_output)
    short = max(1, min(_SHORT, deployment.max_model_len // 8))
    long = max(1, min(_LONG_PROMPT, deployment.max_model_len - 2 * short))
    if rate := (workload.design_rate or 0) / replicas:
        planned = f"--request-rate {rate:.3g} --num-prompts {max(_FEWEST_PROMPTS, round(_SECONDS_AT_A_RATE * rate))}"
    else:
        planned = users(-(-workload.clients // replicas))
    rising = bench(*usual, "--max-concurrency $users --num-prompts $((10 * users))", seed="$users")
    return {
        **({} if planned == users(1) else {"one replica's planned load": bench(*usual, planned, seed=1)}),
        "one user": bench(*usual, users(1), seed=3),
        "rising concurrency": f"for users in {_RISING_CONCURRENCY}; do {rising}; done",
        "long prompts, short replies": bench(long, short, users(8), seed=5),
        "short prompts, long replies": bench(short, min(long, _LONG_REPLY), users(8), seed=7),
    }
