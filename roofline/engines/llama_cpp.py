"""llama.cpp."""

from collections import Counter
from collections.abc import Iterator
from math import ceil
from pathlib import Path

from msgspec.structs import replace

from ...catalog.dtypes import BYTES_PER_ELEMENT, Dtype
from ...catalog.files import GIB
from ...catalog.models import Model
from ...catalog.models.gguf_types import as_converted
from ...catalog.overheads import Overheads
from ..calibration import Calibration
from ..memory.footprint import CUDA_CONTEXT_BYTES, MemoryFootprint, live_width
from ..memory.paging import CacheGroup
from ..operations import Collective, DecodeAttention, Gemm, MlaDecode, Moe, PrefillAttention
from ..parallel.sharding import Stage
from ..step.forward import Work
from .engine import Engine
from .kernel_slowdown import KernelFactors
from .kv_layout import KvLayout, pages_of
from .memory_budget import Memory
from .setup import Deployment, Setup
from .shell import Flags, as_argument, command_line

_MICROBATCH_TOKENS = 512
_Q8_0_BYTES = 34 / 32  # for each cached element
_SLOT_STEP = 256  # to which it rounds up the context of a slot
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
        """The footprint, with FP32 activations and logits for every token of a pass. The embedding is on the host."""
        model = deployment.model
        computed = sum(count * layer.weight_bytes for layer, count in stage.kinds)
        weights = (computed + (stage.head.bytes if stage.head else 0)) * model.weight_bytes / model.computed_bytes
        if stage.head and not deployment.setup.language_model_only:
            weights += model.projector_params * BYTES_PER_ELEMENT["fp16"]
        width = max(model.hidden + (model.vocab if stage.head else 0), *(live_width(layer) for layer, _ in stage.kinds))
        activations = min(tokens, _MICROBATCH_TOKENS) * width * self.spec.logit_bytes
        context = CUDA_CONTEXT_BYTES if deployment.gpu.compute_capability else 0
        return MemoryFootprint(round(weights), round(activations), context)

    def kv_layout(self, deployment: Deployment, stage: Stage, room: int, tokens: int, sequences: int) -> KvLayout:
        """Slots that each have a whole context set aside. A sliding window also has room for one pass."""
        pages, packing = pages_of(deployment, stage), _Q8_0_BYTES if deployment.kv_dtype == "int8" else 1
        groups = (
            CacheGroup(ceil(packing * each.block_bytes), each.most_blocks and each.most_blocks + _MICROBATCH_TOKENS)
            for each in pages.groups
        )
        pages = replace(pages, groups=tuple(groups))
        slot = max(1, pages.sequence_bytes(_SLOT_STEP * ceil(deployment.max_model_len / _SLOT_STEP)))
        slots = sequences if deployment.setup.max_num_seqs else max(1, min(sequences, room // slot))
        return KvLayout(pages, min(room, slots * slot), slots * slot, most_running=slots, has_slots=True)

    def why_not_loadable(self, model: Model) -> str | None:
        if model.gguf_type:
            return None
        return f"it has no {model.weights} weights. Give a GGUF type, such as --weights q4_k_m or q8_0"

    def as_loaded(self, model: Model, setup: Setup) -> Model:
        return as_converted(model)

    def usual_kv_dtype(self, model: Model) -> Dtype | None:
        return "fp16"

    def needs_another_checkpoint(self, deployment: Deployment) -> bool:
        """Never: the command names a GGUF file, and the benchmarks name the checkpoint only for its tokenizer."""
        return False

    def pool_bytes(self, fraction: float, card: int, footprint: MemoryFootprint) -> float:
        """The room for the cache. llama.cpp has no memory fraction, and takes only what its context needs of this."""
        return fraction * card - footprint.total - (_MARGIN_BYTES if footprint.context else 0)

    def default_limits(self, deployment: Deployment) -> tuple[int, int]:
        """The usual limits, but no more slots than there are clients, since every slot has its cache set aside."""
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
            "--no-cache-prompt": deployment.setup.no_prefix_caching,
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
        yield "llama.cpp uses every GPU that it sees, so choose them with CUDA_VISIBLE_DEVICES."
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


def _bytes_per_weight(model: Model) -> dict[Dtype, float]:
    """The mean size of a weight, for each dtype of the model's matrices."""
    sizes: Counter[Dtype] = Counter()
    weights: Counter[Dtype] = Counter()
    for linear in (each for layer, _ in model.kinds for each in (*layer.linears, *layer.expert_linears)):
        sizes[linear.dtype] += linear.format.bytes_of(linear.n, linear.k)
        weights[linear.dtype] += linear.params
    head = {model.head.dtype: model.head.bytes / model.head.params}
    return head | {dtype: sizes[dtype] / weights[dtype] for dtype in sizes}


class _Kernels(KernelFactors):
    """Its kernels, which no probe times. A matmul reads weights at the measured rate, and SMs unpack them."""

    def __init__(self, deployment: Deployment, calibration: Calibration, overheads: Overheads) -> None:
        super().__init__(deployment, calibration, overheads)
        model, gpu, self._calibration = deployment.model, deployment.gpu, calibration
        self._bytes = _bytes_per_weight(model)
        self._head_bytes = model.head.bytes / model.head.params
        self._bandwidth = _LARGE_READ.traffic / calibration.seconds(_LARGE_READ)
        capability = gpu.compute_capability or (0, 0)
        each = _A100_FLOPS_A_CLOCK if capability == (8, 0) else _FLOPS_A_CLOCK.get(capability[0], _USUAL_FLOPS_A_CLOCK)
        self._clocks = gpu.peaks["bf16"] / each  # a second, over all SMs
        if self._clocks < _SLOWEST_CLOCK * (gpu.sm_count or 0):
            self._clocks *= 2
        self._is_gpu = bool(gpu.compute_capability)

    def _of_the_engine(self, work: Work) -> float:
        op, overheads, calibration = work.op, self._overheads, self._calibration
        if isinstance(op, Collective) or calibration.spec:
            return 1.0
        if isinstance(op, DecodeAttention | MlaDecode | PrefillAttention):
            return overheads.attention_prefill_factor
        if not (isinstance(op, Gemm | Moe) and self._is_gpu and self._bytes.get(op.dtype, 2) < 2):
            return 1.0
        weights = op.n * op.k if isinstance(op, Gemm) else op.experts_touched * op.params_per_expert
        tokens = op.m if isinstance(op, Gemm) else op.tokens
        reads = weights * ceil(tokens / _MICROBATCH_TOKENS)
        size = self._head_bytes if work.name == "head" else self._bytes[op.dtype]
        clocks = (reads * overheads.unpack_clocks + op.flops / 2 * overheads.multiply_clocks) / 1000
        return (reads * size / self._bandwidth + clocks / self._clocks) / calibration.seconds(op)


ENGINE = LlamaCpp
