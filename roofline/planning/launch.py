"""The command that starts the planned server, and what operators advise."""

import math
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ..engines.budget import Deployment, Memory
from ..engines.shell import Flags, as_argument, beyond_one, command_line
from ..workload.workload import Workload
from .benchmarks import benchmark_tool, benchmarks
from .goals import Sizing

_PLAIN_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_VLLM_TAKES_ALL_MEMORY_SINCE = (0, 34)
_SGLANG_RENAMED_FLAGS_IN = (1, 0)
_FIRST_WITH_BF16 = (8, 0)
_WORKSTATION_BLACKWELL = (12, 0)
_ACROSS_NODES = {
    "vllm": "join them in a Ray cluster, then run this on one",
    "sglang": "run this on each, with its own --node-rank and the first one's address for HEAD",
    "trtllm": "start this on all of them under MPI or Slurm, through trtllm-llmapi-launch",
}


class Launch(msgspec.Struct, frozen=True):
    command: str  # for one replica
    benchmark_tool: str  # the words with which every benchmark begins
    benchmarks: dict[str, str]  # by what each checks
    advice: list[str]


def launch(deployment: Deployment, memory: Memory, workload: Workload, serving: int, sizing: Sizing) -> Launch:
    nodes = math.ceil(deployment.tp * deployment.pp / sizing.gpus_per_node)
    match deployment.engine.name:
        case "vllm":
            command = _vllm(deployment, memory, nodes)
        case "sglang":
            command = _sglang(deployment, memory, nodes)
        case _:
            command = _trtllm(deployment, memory)
    advice = [
        *_about_the_checkpoint(deployment, memory),
        *_about_the_layout(deployment, serving + sizing.spare, nodes),
        *_about_the_engine(deployment, memory),
    ]
    tool = benchmark_tool(deployment, memory)
    return Launch(command, tool, benchmarks(tool, deployment, workload, serving), advice)


def _converts_at_load(deployment: Deployment) -> bool:
    """vLLM and SGLang cast an unquantised checkpoint, or quantise it to FP8. All else takes another checkpoint."""
    model = deployment.model
    possible = model.converted_from in _PLAIN_DTYPES and model.weights in ("fp8", *_PLAIN_DTYPES)
    return possible and deployment.engine.name != "trtllm"


def _precision_flags(deployment: Deployment) -> Flags:
    """A quantised checkpoint is detected, and needs none."""
    model, converts = deployment.model, _converts_at_load(deployment)
    dtype = _PLAIN_DTYPES.get(model.weights) if converts else None
    if model.dtype == "bf16" and (deployment.gpu.compute_capability or _FIRST_WITH_BF16) < _FIRST_WITH_BF16:
        dtype = _PLAIN_DTYPES["fp16"]
    return {"--dtype": dtype, "--quantization": "fp8" if converts and model.weights == "fp8" else None}


def _kv_dtype(deployment: Deployment, memory: Memory, spellings: dict[str, str]) -> str | None:
    """Left out, the engine would cache as the checkpoint declares, or else in the model's own precision."""
    stated = memory.kv_dtype == "fp8" or deployment.model.kv_dtype
    return spellings.get(memory.kv_dtype) if stated else None


def _vllm(deployment: Deployment, memory: Memory, nodes: int) -> str:
    takes_all = deployment.engine.version.release >= _VLLM_TAKES_ALL_MEMORY_SINCE
    flags = {
        "--tensor-parallel-size": deployment.tp,
        "--pipeline-parallel-size": beyond_one(deployment.pp),
        "--enable-expert-parallel": deployment.expert_parallel,
        **_precision_flags(deployment),
        "--kv-cache-dtype": _kv_dtype(deployment, memory, {"fp8": "fp8", **_PLAIN_DTYPES}),
        "--gpu-memory-utilization": deployment.memory_fraction if takes_all else memory.memory_fraction,
        "--max-model-len": deployment.max_model_len,
        "--max-num-seqs": memory.max_num_seqs,
        "--max-num-batched-tokens": memory.max_num_batched_tokens,
        "--distributed-executor-backend": "ray" if nodes > 1 else None,
    }
    return command_line(["vllm", "serve", as_argument(deployment.model.name)], flags)


def _sglang(deployment: Deployment, memory: Memory, nodes: int) -> str:
    flags = {
        "--model-path": as_argument(deployment.model.name),
        "--tp-size": deployment.tp,
        "--pp-size": beyond_one(deployment.pp),
        "--ep-size": deployment.tp if deployment.expert_parallel else None,
        **_precision_flags(deployment),
        "--kv-cache-dtype": _kv_dtype(deployment, memory, {"fp8": "fp8_e4m3", "bf16": "bf16"}),
        "--mem-fraction-static": memory.memory_fraction,
        "--context-length": deployment.max_model_len,
        "--max-running-requests": deployment.max_num_seqs,
        "--chunked-prefill-size": memory.max_num_batched_tokens,
        "--attention-backend": "flashinfer" if deployment.gpu.compute_capability == _WORKSTATION_BLACKWELL else None,
        **({"--nnodes": nodes, "--node-rank": 0, "--dist-init-addr": "HEAD:20000"} if nodes > 1 else {}),
    }
    return command_line(["python", "-m", "sglang.launch_server"], flags)


def _trtllm(deployment: Deployment, memory: Memory) -> str:
    flags = {
        "--tp_size": deployment.tp,
        "--pp_size": beyond_one(deployment.pp),
        "--ep_size": deployment.tp if deployment.expert_parallel else None,
        "--max_seq_len": deployment.max_model_len,
        "--max_batch_size": memory.max_num_seqs,
        "--max_num_tokens": memory.max_num_batched_tokens,
        "--kv_cache_free_gpu_memory_fraction": memory.memory_fraction,
    }
    return command_line(["trtllm-serve", as_argument(deployment.model.name)], flags)


def _about_the_checkpoint(deployment: Deployment, memory: Memory) -> Iterator[str]:
    model, engine = deployment.model, deployment.engine
    made_up = model.estimated and "/" not in model.name and not Path(model.name).is_dir()
    if made_up or model.name.endswith(".json"):
        yield "Put a real checkpoint's folder or Hub id in place of the model's name."
    if model.converted_from and not _converts_at_load(deployment):
        yield (
            f"Name a checkpoint with {model.weights} weights in the command: {engine.title} does not make them from"
            f" {model.converted_from} at load."
        )
    if memory.kv_dtype == "int8" or (memory.kv_dtype == "fp8" and engine.name == "trtllm"):
        yield f"The command does not set the {memory.kv_dtype} KV cache: see how {engine.title} enables one."


def _about_the_layout(deployment: Deployment, replicas: int, nodes: int) -> Iterator[str]:
    if nodes > 1:
        yield f"A replica spans {nodes} machines: {_ACROSS_NODES[deployment.engine.name]}."
    if replicas > 1:
        yield f"Start {replicas:,} of these, each on its own GPUs and port, behind a load balancer."
    if deployment.tp > 1 and not deployment.gpu.has_nvlink:
        yield "With no NVLink, every layer's all-reduce crosses PCIe: weigh --pp, or replicas of one GPU."


def _about_the_engine(deployment: Deployment, memory: Memory) -> Iterator[str]:
    name, release = deployment.engine.name, deployment.engine.version.release
    if name == "vllm" and release >= _VLLM_TAKES_ALL_MEMORY_SINCE and memory.memory_fraction < 1:
        yield "This vLLM sizes its pool safely by itself: a memory fraction below 1 only wastes KV space."
    if name == "sglang":
        yield "SGLang's memory fraction covers weights and KV pool only. Do not copy vLLM's into it."
        if deployment.gpu.compute_capability == _WORKSTATION_BLACKWELL:
            yield "Keep FlashInfer: on this architecture, Triton attention is reported to garble MoE models."
        if deployment.tp > 1 and deployment.model.has_latent_attention:
            renamed = release >= _SGLANG_RENAMED_FLAGS_IN
            flag = f"--attn-dp-size {deployment.tp}" if renamed else f"--enable-dp-attention --dp-size {deployment.tp}"
            yield f"Every GPU holds the whole latent cache. `{flag}` spreads it, which is not modelled here."
    yield (
        "If it runs out of memory, look for other processes on the card; then lower the memory fraction, the context"
        " and the precision, in that order."
    )
