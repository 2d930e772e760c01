"""llama.cpp."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...catalog.dtypes import Dtype
from ...catalog.files import GIB
from ...catalog.models import Model
from ...catalog.models.gguf_types import as_converted
from ...catalog.overheads import Overheads
from ..calibration import Calibration
from ..memory.footprint import MemoryFootprint
from ..operations import Collective, DecodeAttention, Gemm, MlaDecode, Moe, PrefillAttention
from ..parallel.sharding import Stage
from ..step.forward import Work
from .engine import Engine
from .kernel_slowdown import KernelFactors
from .kv_layout import KvLayout
from .llama_cpp_memory import MICROBATCH_TOKENS, gguf_footprint, slot_layout
from .memory_budget import Memory
from .setup import Deployment, Setup
from .shell import Flags, as_argument, command_line

_MARGIN_BYTES = GIB  # which its --fit leaves too
_CACHE_TYPES = {"int8": "q8_0", "bf16": "bf16", "fp32": "f32"}
_SPEC_TYPES = {"ngram": "ngram-simple", "draft": "draft-simple", "eagle3": "draft-eagle3", "mtp": "draft-mtp"}
_NGRAM_SIZES = "--spec-ngram-simple-size-m", "--spec-ngram-simple-size-n"
_LARGE_READ = Gemm("bf16", 1, 16_384, 16_384)
# Dense 16-bit FLOPs that one SM does in a clock, by major compute capability. Some cards run theirs at half rate.
_FLOPS_A_CLOCK = {9: 4096, 10: 8192}
_A100_FLOPS_A_CLOCK, _USUAL_FLOPS_A_CLOCK, _SLOWEST_CLOCK = 2048, 1024, 1.4e9


class LlamaCpp(Engine):
    across_nodes = "llama.cpp does that only through its rpc-server, which this plan does not cover"
    port = 8080
    converts_at_load = False
    lower_precisions = "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q3_k_m", "q2_k"

    def footprint(self, deployment: Deployment, stage: Stage, tokens: int, sequences: int) -> MemoryFootprint:
        return gguf_footprint(deployment, stage, tokens)

    def kv_layout(self, deployment: Deployment, stage: Stage, room: int, tokens: int, sequences: int) -> KvLayout:
        return slot_layout(deployment, stage, room, sequences)

    def why_not_loadable(self, model: Model) -> str | None:
        if model.gguf_type:
            return None
        return f"it has no {model.weights} weights. Give a GGUF type, such as --weights q4_k_m or q8_0"

    def as_loaded(self, model: Model, setup: Setup) -> Model:
        return as_converted(model)

    def usual_kv_dtype(self, model: Model) -> Dtype | None:
        return "fp16"

    def needs_another_checkpoint(self, deployment: Deployment) -> bool:
        """Its command names a GGUF file, and its benchmarks the checkpoint whose tokenizer they need."""
        return False

    def pool_bytes(self, fraction: float, card: int, footprint: MemoryFootprint) -> float:
        """It has no fraction of its own, and takes only what its context needs of this."""
        return fraction * card - footprint.total - bool(footprint.context) * _MARGIN_BYTES

    def default_limits(self, deployment: Deployment) -> tuple[int, int]:
        """Every slot has its cache set aside, so there are no more than the clients can use."""
        tokens, slots = super().default_limits(deployment)
        return tokens, min(deployment.clients or slots, slots)

    def kernel_factors(self, deployment: Deployment, calibration: Calibration, overheads: Overheads) -> KernelFactors:
        return _Kernels(deployment, calibration, overheads)

    def command(self, deployment: Deployment, memory: Memory, nodes: int) -> str:
        cache = _CACHE_TYPES.get(memory.kv_dtype)
        flags = {
            "-m": _file_of(deployment.model),
            "--mmproj": _projector(deployment),
            "-ngl": "all",
            "-sm": "layer" if deployment.parallelism.pp > 1 else None,
            "-c": memory.max_num_seqs * deployment.max_model_len,
            "-np": memory.max_num_seqs,
            "-b": memory.max_num_batched_tokens,
            "-fa": "on",
            "-ctk": cache,
            "-ctv": cache,
            **self._speculative_flags(deployment),
        }
        return command_line(["llama-server"], flags)

    def advice(self, deployment: Deployment, memory: Memory) -> Iterator[str]:
        if deployment.model.converted_from or not deployment.model.gguf_type:
            yield f"Put a {deployment.model.precision} GGUF file of this model in place of the one after -m."
        else:
            yield "The benchmarks need the model's Hub id as --tokenizer."
        if deployment.setup.speculative == "eagle3":
            yield "Put a GGUF file of the EAGLE-3 head in place of the one after -md."
        if _projector(deployment):
            yield "Put the model's 16-bit projector after --mmproj. For text alone, plan with --language-model-only."
        yield "It spreads over every GPU that it sees: choose them with CUDA_VISIBLE_DEVICES."
        yield f"-c is shared out among the slots: {memory.max_num_seqs:,} of {deployment.max_model_len:,} tokens."

    def _speculative_flags(self, deployment: Deployment) -> Flags:
        if not (speculation := deployment.speculation):
            return {}
        kind: Flags = {"--spec-type": _SPEC_TYPES[speculation.method]}
        if speculation.method == "ngram":  # a draft that is shorter than the lookup is dropped
            return {**kind, **dict.fromkeys(_NGRAM_SIZES, speculation.tokens)}
        head = deployment.setup.draft_model or "EAGLE3_HEAD"
        files = {
            "draft": speculation.drafter and _file_of(speculation.drafter),
            "eagle3": as_argument(head if head.endswith(".gguf") else f"{Path(head).name}.gguf"),
        }
        return {**kind, "-md": files.get(speculation.method), "--spec-draft-n-max": speculation.tokens}


def _projector(deployment: Deployment) -> str | None:
    """A name for the file that holds the vision or audio encoder, if there is one to serve."""
    return "mmproj-F16.gguf" if deployment.model.projector_params and not deployment.setup.language_model_only else None


def _file_of(model: Model) -> str:
    if model.gguf_type and not model.converted_from:
        return as_argument(model.name)
    return as_argument(f"{Path(model.name).name.removesuffix('.gguf')}-{model.precision.upper()}.gguf")


def _bytes_a_weight(model: Model) -> dict[Dtype, float]:
    """The mean for each dtype of its matrices."""
    sizes: Counter[Dtype] = Counter()
    weights: Counter[Dtype] = Counter()
    for linear in (each for layer, _ in model.kinds for each in (*layer.linears, *layer.expert_linears)):
        sizes[linear.dtype] += linear.format.bytes_of(linear.n, linear.k)
        weights[linear.dtype] += linear.params
    head = {model.head.dtype: model.head.bytes / model.head.params}
    return head | {dtype: sizes[dtype] / weights[dtype] for dtype in sizes}


class _Kernels(KernelFactors):
    """No probe times them. A packed matmul reads its weights at the card's measured rate, and its SMs unpack them."""

    def __init__(self, deployment: Deployment, calibration: Calibration, overheads: Overheads) -> None:
        super().__init__(deployment, calibration, overheads)
        model, gpu, self._calibration = deployment.model, deployment.gpu, calibration
        self._bytes = _bytes_a_weight(model)
        self._head_bytes = model.head.bytes / model.head.params
        self._bandwidth = _LARGE_READ.traffic / calibration.seconds(_LARGE_READ)
        capability = gpu.compute_capability or (0, 0)
        each = _A100_FLOPS_A_CLOCK if capability == (8, 0) else _FLOPS_A_CLOCK.get(capability[0], _USUAL_FLOPS_A_CLOCK)
        self._clocks = gpu.peaks["bf16"] / each  # a second, over all SMs
        if self._clocks < _SLOWEST_CLOCK * (gpu.sm_count or 0):
            self._clocks *= 2
        self._is_gpu = bool(gpu.compute_capability)

    def decoding(self, work: Work) -> float:
        op, overheads, calibration = work.op, self._overheads, self._calibration
        if isinstance(op, Collective) or calibration.spec:
            return 1.0
        if isinstance(op, DecodeAttention | MlaDecode | PrefillAttention):
            return overheads.attention_prefill_factor
        if not isinstance(op, Gemm | Moe):
            return overheads.small_kernel_factor
        if not (self._is_gpu and self._bytes.get(op.dtype, 2) < 2):
            return 1.0
        weights, tokens = (
            (op.n * op.k, op.m) if isinstance(op, Gemm) else (op.experts_touched * op.params_per_expert, op.tokens)
        )
        reads = weights * -(-tokens // MICROBATCH_TOKENS)
        size = self._head_bytes if work.name == "head" else self._bytes[op.dtype]
        clocks = (reads * overheads.unpack_clocks + op.flops / 2 * overheads.multiply_clocks) / 1000
        return (reads * size / self._bandwidth + clocks / self._clocks) / calibration.seconds(op)

    prefilling = decoding


ENGINE = LlamaCpp
