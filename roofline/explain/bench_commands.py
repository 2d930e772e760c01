"""The benchmark commands that would check a plan."""

import math
import shlex

import msgspec

from ..engines.memory_budget import Memory
from ..engines.setup import Deployment
from ..engines.shell import command_line
from ..options import options_of
from ..traces.export import BLOCK_SIZE, benchmark_size, load_facts
from ..workload.workload import Workload

_RISING_CONCURRENCY = "2 4 8 16 32 64 128"
_SHORT, _LONG_PROMPT, _LONG_REPLY = 128, 8192, 2048  # tokens
_TRACE_FILE = "planned-load.jsonl"


def benchmarks(
    deployment: Deployment, memory: Memory, workload: Workload, replicas: int, hit_share: float
) -> dict[str, str]:
    """The commands, by what each checks. Each has its own seed, so that it finds nothing in the prefix cache."""
    engine = deployment.engine
    tool = engine.benchmark_tool(deployment, memory)

    def bench(prompt: int, reply: int, load: str, seed: int | str) -> str:
        return f"{tool} --random-input-len {prompt} --random-output-len {reply} {load} --seed {seed}"

    def users(count: int) -> str:
        return f"--max-concurrency {count} --num-prompts {10 * count}"

    usual = round(workload.mean_input), round(workload.mean_output)
    short = max(1, min(_SHORT, deployment.max_model_len // 8))
    long = max(1, min(_LONG_PROMPT, deployment.max_model_len - 2 * short))
    rising = bench(*usual, "--max-concurrency $users --num-prompts $((10 * users))", seed="$users")
    load = _planned_load(deployment, memory, workload, replicas, hit_share)
    is_one_user = load == bench(*usual, users(1), seed=1)
    replayed = {"the same, drawn as it was planned": _replay(deployment, memory, workload, replicas)}
    return {
        **({} if is_one_user else {"the planned load" if deployment.role else "one replica's planned load": load}),
        **(replayed if _needs_a_trace(workload) else {}),
        "one user": bench(*usual, users(1), seed=3),
        "rising concurrency": f"for users in {_RISING_CONCURRENCY}; do {rising}; done",
        "long prompts, short replies": bench(long, short, users(8), seed=5),
        "short prompts, long replies": bench(short, min(long, _LONG_REPLY), users(8), seed=7),
    }


def _planned_load(deployment: Deployment, memory: Memory, workload: Workload, replicas: int, hit_share: float) -> str:
    """The command whose random dataset comes nearest to the load. Only vLLM's tool has a prefix and burstiness."""
    engine = deployment.engine
    prefix = round(hit_share * workload.mean_input) if workload.has_chats else workload.shared_prefix
    prefix = min(prefix, round(workload.mean_input) - 1)
    rate = (workload.design_rate or 0) / replicas
    shape = {
        "--random-prefix-len": prefix or None,
        "--random-range-ratio": _range_ratio(workload, deployment.max_model_len) or None,
        "--burstiness": workload.burstiness if workload.burstiness != 1 else None,
    }
    flags = {
        "--random-input-len": round(workload.mean_input) - prefix,
        "--random-output-len": round(workload.mean_output),
        **shape,
        **({"--request-rate": rate} if rate else {"--max-concurrency": math.ceil(workload.clients / replicas)}),
        "--num-prompts": benchmark_size(workload, replicas),
        "--seed": 1,
    }
    if not any(shape.values()):
        return f"{engine.benchmark_tool(deployment, memory)} {command_line([], flags)}"
    unreported = {"traffic_shared_prefix": prefix, "traffic_length_spread": shape["--random-range-ratio"]}
    return f"{engine.vllm_benchmark(deployment, memory, load=unreported)} {command_line([], flags)}"


def _range_ratio(workload: Workload, max_length: int) -> float:
    """The even spread of lengths that reaches furthest towards their p95 and still fits the context."""
    tails = [(each.p95 or each.p99 or 0) / each.mean - 1 for each in (workload.prompts, workload.replies)]
    room = (max_length - workload.shared_prefix) / workload.mean_turn - 1 if workload.turns == 1 else 0
    ratio = workload.length_spread or min(max(tails), room)
    return max(0, min(math.floor(round(100 * ratio, 6)) / 100, 0.99))


def _needs_a_trace(workload: Workload) -> bool:
    has_tails = any(lengths.p95 or lengths.p99 for lengths in (workload.prompts, workload.replies))
    return bool(has_tails or workload.trace or workload.has_chats or workload.burst or workload.cancellations)


def _replay(deployment: Deployment, memory: Memory, workload: Workload, replicas: int) -> str:
    defaults = msgspec.structs.asdict(Workload())
    words = ["roofcast", "traffic", *(workload.trace.flags if workload.trace else ())]
    for name, option in options_of(Workload).items():
        if name != "trace" and (value := getattr(workload, name)) != defaults[name]:
            words += [option.flags[0], f"{value:.10g}"]
    output = f"replayed-{_TRACE_FILE}" if workload.trace and workload.trace.name == _TRACE_FILE else _TRACE_FILE
    words += ["--max-model-len", str(deployment.max_model_len), "--replicas", str(replicas), "-o", output]
    clients = None if workload.design_rate else math.ceil(workload.clients / replicas)
    flags = {
        "--dataset-path": output,
        "--timed-trace-chunk-hash-size": BLOCK_SIZE,
        "--timed-trace-sec-multiplier": 0.001,
        "--no-self-timed": bool(clients),
        "--max-concurrency": clients,
        "--num-prompts": benchmark_size(workload, replicas) + round(workload.burst / replicas),
    }
    tool = deployment.engine.vllm_benchmark(deployment, memory, "timed_trace", load_facts(workload, replicas))
    return f"{shlex.join(words)} && {tool} {command_line([], flags)}"
