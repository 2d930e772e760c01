"""The memory footprint: everything on a GPU but the KV cache."""

from math import ceil, prod, sqrt

import msgspec

from ...catalog.dtypes import BYTES_PER_ELEMENT
from ...catalog.engines import EngineSpec
from ...catalog.files import GIB, read_data
from ...catalog.gpus import Gpu
from ...catalog.models import Attention, DenseMlp, LatentAttention, Layer, Model
from ..parallel.parallelism import Parallelism
from ..parallel.sharding import Stage

CUDA_CONTEXT_BYTES = GIB // 2
# A straight line through vLLM's logs, for stages of 8 to 80 layers.
_GRAPH_POOL_GIB = 0.37
_GRAPH_GIB_PER_LAYER = 0.0175
_LARGEST_GRAPH = 512  # as in those logs
_LIVE_HIDDEN_STATES = 4  # the input, the residual, the normed input and the output
_STAGE_HIDDEN_STATES = 2  # the hidden state and the residual that pass between pipeline stages
# Encoders are much alike: about 27 blocks, each with 12 x width^2 weights, and 12 x width values live for a patch.
_ENCODER_BLOCKS, _ENCODER_WIDTHS = 27, 12


class MemoryFootprint(msgspec.Struct, frozen=True):
    weights: int
    activations: int
    context: int = 0
    buffers: int = 0
    graphs: int = 0

    @property
    def runtime(self) -> int:
        return self.context + self.buffers + self.graphs

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.runtime


def memory_footprint(
    gpu: Gpu,
    model: Model,
    stage: Stage,
    parallelism: Parallelism,
    engine: EngineSpec,
    *,
    tokens: int,
    sequences: int,
    reads_media: bool,
) -> MemoryFootprint:
    """The footprint on one GPU of a pipeline stage. `tokens` and `sequences` are the most in one step."""
    weights = stage.weight_bytes + _rotary_bytes(model) + _copied_expert_bytes(model, stage, engine, parallelism.tp)
    weights += _padded_expert_bytes(stage, engine)
    activations = _activation_bytes(model, stage, engine, tokens=tokens, sequences=sequences, pp=parallelism.pp)
    if reads_media:  # the encoder runs before the text model, so the two peaks do not add up
        activations = max(activations, _encoder_bytes(model, engine, tokens, parallelism.tp))
    others_tokens = (parallelism.dp_attention - 1) * tokens  # on their way to the experts and back
    activations += round(2 * others_tokens * model.hidden * BYTES_PER_ELEMENT[model.dtype])
    if gpu.compute_capability is None:
        return MemoryFootprint(weights, activations)
    buffers = engine.buffers_gib
    if parallelism.width > 1:
        buffers += engine.collectives_gib if gpu.joins_by_nvlink(parallelism.width) else engine.pcie_collectives_gib
    all_graphs = _GRAPH_POOL_GIB + _GRAPH_GIB_PER_LAYER * len(stage.layers)
    graphs = all_graphs * _graph_count(2 * sequences) / _graph_count(_LARGEST_GRAPH)
    return MemoryFootprint(weights, activations, CUDA_CONTEXT_BYTES, round(buffers * GIB), round(graphs * GIB))


def live_width(layer: Layer) -> int:
    """The values of one token that are alive at the widest point of a layer."""
    return _LIVE_HIDDEN_STATES * layer.hidden + max(_mlp_width(layer), _expert_width(layer))


def _graph_count(largest: int) -> float:
    """How many batch sizes vLLM captures: 1, 2 and 4, then by eights to 256 and by sixteens beyond."""
    largest = min(largest, _LARGEST_GRAPH)
    return 3 + min(largest, 256) / 8 + max(0, largest - 256) / 16


def _rotary_bytes(model: Model) -> int:
    """The table of sines and cosines, which covers the whole trained length. Engines count it among the weights."""
    mixers = [mixer for layer, _ in model.kinds for mixer in layer.mixers]
    widths = [mixer.head_dim for mixer in mixers if isinstance(mixer, Attention)]
    widths += [mixer.rope_dim for mixer in mixers if isinstance(mixer, LatentAttention)]
    return int((model.max_context or 0) * max(widths, default=0) * BYTES_PER_ELEMENT[model.dtype])


def _copied_expert_bytes(model: Model, stage: Stage, engine: EngineSpec, tp: int) -> int:
    """The bytes of the shared expert's copies, one for each GPU, in an engine that runs it among the routed ones."""
    if model.family not in engine.copies_shared_expert_of:
        return 0
    return (tp - 1) * sum(count * linear.bytes for layer, count in stage.kinds for linear in layer.expert_linears)


def _padded_expert_bytes(stage: Stage, engine: EngineSpec) -> int:
    """The bytes added by padding MXFP4 experts to a kernel's tiles."""
    added = 0.0
    for layer, count in stage.kinds:
        if layer.experts and (down := layer.expert_linears[-1]).dtype == "mxfp4":
            sizes = zip((down.k, down.n), engine.expert_multiples, strict=True)
            growth = prod(ceil(size / multiple) * multiple / size for size, multiple in sizes) - 1
            added += growth * count * layer.experts.held * sum(linear.bytes for linear in layer.expert_linears)
    return round(added)


def _activation_bytes(model: Model, stage: Stage, engine: EngineSpec, *, tokens: int, sequences: int, pp: int) -> int:
    """The peak of the largest step: in an MLP, or in sampling. The experts' workspace is held through both."""
    per_element = tokens * BYTES_PER_ELEMENT[model.dtype]
    layers = [layer for layer, _ in stage.kinds]
    forward = per_element * (_LIVE_HIDDEN_STATES * model.hidden + max(map(_mlp_width, layers)))
    logits = min(sequences, tokens) * model.vocab * engine.logit_bytes
    sampling = per_element * model.hidden + logits if stage.head else 0
    between_stages = _STAGE_HIDDEN_STATES * model.hidden if pp > 1 else 0
    held = per_element * (max(map(_expert_width, layers)) + between_stages)
    return round(max(forward, sampling) + held)


def _encoder_bytes(model: Model, engine: EngineSpec, step_tokens: int, tp: int) -> int:
    """The peak of encoding a step's worth of images or the largest one, with their embeddings."""
    by_family = read_data("models/data/media.toml")
    media = next((facts for name, facts in by_family.items() if model.family.startswith(name)), by_family["usual"])
    tokens: int = max(step_tokens, media["most_tokens"], engine.video_tokens.get(model.family.removesuffix("_moe"), 0))
    width = sqrt(max(tower.split_params for tower in model.towers) / _ENCODER_BLOCKS / _ENCODER_WIDTHS)
    widths = _LIVE_HIDDEN_STATES + (_ENCODER_WIDTHS - _LIVE_HIDDEN_STATES) / tp  # TP splits attention and the MLP
    values: float = media["patches"] * widths * width + model.hidden
    return round(tokens * values * BYTES_PER_ELEMENT[model.dtype])


def _mlp_width(layer: Layer) -> int:
    """The values live for a token in a dense MLP: gate, up, and their product."""
    return max((mlp.ffn * (3 if mlp.gated else 2) for mlp in layer.mlps if isinstance(mlp, DenseMlp)), default=0)


def _expert_width(layer: Layer) -> int:
    """The values held for a token in the experts' two buffers: a row for each pick, reused for the output."""
    if not layer.experts:
        return 0
    up, down = layer.expert_linears
    return layer.experts.top_k * (max(up.n, down.n) + max(down.k, down.n))
