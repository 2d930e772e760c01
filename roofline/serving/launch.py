"""The command that starts the planned server, the benchmarks that would check it, and what operators advise."""

import shlex
from collections.abc import Mapping

import msgspec

from ...catalog.models import LatentAttention
from ..memory import Deployment, Memory
from .workload import Workload

Flags = Mapping[str, object]  # True is a bare flag; None and False leave the flag out

_PLAIN_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_VLLM_TAKES_ALL_MEMORY_SINCE = (0, 34)
_SGLANG_RENAMED_FLAGS_IN = (1, 0)
_WORKSTATION_BLACKWELL = (12, 0)
_RISING_CONCURRENCY = "2 4 8 16 32 64 128"


class Launch(msgspec.Struct, frozen=True):
    command: str  # for one replica
    benchmark_tool: str  # the words with which every benchmark begins
    benchmarks: dict[str, str]  # by what each checks
    advice: list[str]


def launch(deployment: Deployment, memory: Memory, workload: Workload, serving: int, spare: int) -> Launch:
    command = {"vllm": _vllm, "sglang": _sglang, "trtllm": _trtllm}[deployment.engine.name](deployment, memory)
    tool = _benchmark_tool(deployment, memory)
    benchmarks = _benchmarks(tool, deployment, workload, serving)
    return Launch(command, tool, benchmarks, _advice(deployment, memory, serving + spare))


def _command(words: list[str], flags: Flags) -> str:
    for flag, value in flags.items():
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, f"{value:.4g}" if isinstance(value, float) else str(value)]
    return shlex.join(words)


def _model(deployment: Deployment) -> str:
    name = deployment.model.name
    return f"./{name}" if name.startswith("-") else name


def _beyond_one(count: int) -> int | None:
    return count if count > 1 else None


def _precision_flags(deployment: Deployment) -> Flags:
    """A quantised checkpoint is detected, and needs none."""
    model = deployment.model
    if not model.quantized_on_load:
        return {}
    return {"--dtype": _PLAIN_DTYPES.get(model.weights), "--quantization": "fp8" if model.weights == "fp8" else None}


def _vllm(deployment: Deployment, memory: Memory) -> str:
    takes_all = deployment.engine.version.release >= _VLLM_TAKES_ALL_MEMORY_SINCE
    flags = {
        "--tensor-parallel-size": deployment.tp,
        "--pipeline-parallel-size": _beyond_one(deployment.pp),
        "--enable-expert-parallel": deployment.expert_parallel,
        **_precision_flags(deployment),
        "--kv-cache-dtype": "fp8" if memory.kv_dtype == "fp8" else None,
        "--gpu-memory-utilization": deployment.memory_fraction if takes_all else memory.memory_fraction,
        "--max-model-len": deployment.max_model_len,
        "--max-num-seqs": memory.max_num_seqs,
        "--max-num-batched-tokens": memory.max_num_batched_tokens,
    }
    return _command(["vllm", "serve", _model(deployment)], flags)


def _sglang(deployment: Deployment, memory: Memory) -> str:
    flags = {
        "--model-path": _model(deployment),
        "--tp-size": deployment.tp,
        "--pp-size": _beyond_one(deployment.pp),
        "--ep-size": deployment.tp if deployment.expert_parallel else None,
        **_precision_flags(deployment),
        "--kv-cache-dtype": "fp8_e4m3" if memory.kv_dtype == "fp8" else None,
        "--mem-fraction-static": memory.memory_fraction,
        "--context-length": deployment.max_model_len,
        "--max-running-requests": deployment.max_num_seqs,
        "--chunked-prefill-size": memory.max_num_batched_tokens,
        "--attention-backend": "flashinfer" if deployment.gpu.compute_capability == _WORKSTATION_BLACKWELL else None,
    }
    return _command(["python", "-m", "sglang.launch_server"], flags)


def _trtllm(deployment: Deployment, memory: Memory) -> str:
    flags = {
        "--tp_size": deployment.tp,
        "--pp_size": _beyond_one(deployment.pp),
        "--ep_size": deployment.tp if deployment.expert_parallel else None,
        "--max_seq_len": deployment.max_model_len,
        "--max_batch_size": memory.max_num_seqs,
        "--max_num_tokens": memory.max_num_batched_tokens,
        "--kv_cache_free_gpu_memory_fraction": memory.memory_fraction,
    }
    return _command(["trtllm-serve", _model(deployment)], flags)


def _benchmarks(tool: str, deployment: Deployment, workload: Workload, replicas: int) -> dict[str, str]:
    def bench(prompt: int, reply: int, load: str) -> str:
        return f"{tool} --random-input-len {prompt} --random-output-len {reply} {load}"

    def users(count: int) -> str:
        return f"--max-concurrency {count} --num-prompts {10 * count}"

    usual = round(workload.mean_input), round(workload.mean_output)
    short = max(1, min(128, deployment.max_model_len // 8))
    long = max(1, min(8192, deployment.max_model_len - 2 * short))
    if rate := (workload.design_rate or 0) / replicas:
        planned = f"--request-rate {rate:.3g} --num-prompts {max(100, round(120 * rate))}"
    else:
        planned = users(-(-workload.clients // replicas))
    rising = bench(*usual, "--max-concurrency $users --num-prompts $((10 * users))")
    return {
        **({} if planned == users(1) else {"one replica's planned load": bench(*usual, planned)}),
        "one user": bench(*usual, users(1)),
        "rising concurrency": f"for users in {_RISING_CONCURRENCY}; do {rising}; done",
        "long prompts, short replies": bench(long, short, users(8)),
        "short prompts, long replies": bench(short, min(long, 2048), users(8)),
    }


def _benchmark_tool(deployment: Deployment, memory: Memory) -> str:
    """Its result file records the set-up, so that `roofcast validate` has little or nothing to ask."""
    flags: dict[str, object] = {"--model": _model(deployment), "--dataset-name": "random"}
    if deployment.engine.name == "sglang":
        words = ["python", "-m", "sglang.bench_serving", "--backend", "sglang"]
        return _command(words, flags | {"--random-range-ratio": 1, "--output-file": "results.jsonl"})
    setup = {
        "gpu": deployment.gpu.id,
        "engine": deployment.engine.name,
        "engine_version": deployment.engine.version,
        "tp": deployment.tp,
        "pp": _beyond_one(deployment.pp),
        "expert_parallel": deployment.expert_parallel and "true",
        "weights": deployment.model.quantized_on_load and deployment.model.weights,
        "kv_dtype": memory.kv_dtype,
        "memory_fraction": deployment.memory_fraction,
        "max_num_seqs": deployment.max_num_seqs,
        "max_num_batched_tokens": deployment.max_num_batched_tokens,
    }
    metadata = shlex.join(f"{key}={value}" for key, value in setup.items() if value)
    command = _command(["vllm", "bench", "serve"], flags | {"--ignore-eos": True, "--save-result": True})
    return f"{command} --metadata {metadata}"


def _advice(deployment: Deployment, memory: Memory, replicas: int) -> list[str]:
    model, gpu, engine = deployment.model, deployment.gpu, deployment.engine
    release, advice = engine.version.release, []
    if model.estimated and "/" not in model.name:
        advice.append(f"Put a real checkpoint in place of {model.name}.")
    made_at_load = engine.name != "trtllm" and model.weights in ("fp8", *_PLAIN_DTYPES)
    if model.quantized_on_load and not made_at_load:
        advice.append(f"Name a {model.weights} checkpoint in the command: {engine.title} does not make one at load.")
    if memory.kv_dtype == "int8" or (memory.kv_dtype == "fp8" and engine.name == "trtllm"):
        advice.append(f"The command does not set the {memory.kv_dtype} KV cache: see how {engine.title} enables one.")
    if replicas > 1:
        advice.append(f"Start {replicas:,} of these, each on its own GPUs and port, behind a load balancer.")
    if engine.name == "vllm" and release >= _VLLM_TAKES_ALL_MEMORY_SINCE and memory.memory_fraction < 1:
        advice.append("This vLLM sizes its pool safely by itself: a memory fraction below 1 only wastes KV space.")
    if engine.name == "sglang":
        advice.append("SGLang's memory fraction covers weights and KV pool only. Do not copy vLLM's into it.")
        if gpu.compute_capability == _WORKSTATION_BLACKWELL:
            advice.append("Keep FlashInfer: on this architecture, Triton attention is reported to garble MoE models.")
        mixers = [mixer for layer, _ in model.kinds for mixer in layer.mixers]
        if deployment.tp > 1 and any(isinstance(mixer, LatentAttention) for mixer in mixers):
            renamed = release >= _SGLANG_RENAMED_FLAGS_IN
            flag = f"--attn-dp-size {deployment.tp}" if renamed else f"--enable-dp-attention --dp-size {deployment.tp}"
            advice.append(f"Every GPU holds the whole latent cache. `{flag}` spreads it, which is not modelled here.")
    if deployment.tp > 1 and not gpu.has_nvlink:
        advice.append("With no NVLink, every layer's all-reduce crosses PCIe: weigh --pp, or replicas of one GPU.")
    advice.append(
        "If it runs out of memory, look for other processes on the card; then lower the memory fraction, the context"
        " and the precision, in that order."
    )
    return advice
