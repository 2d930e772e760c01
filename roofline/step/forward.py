"""A forward pass as operations. The shapes are one GPU's, from a layer that is already sharded."""

from collections.abc import Callable, Iterator
from math import ceil, log, sqrt
from typing import NamedTuple

import msgspec

from ...catalog.dtypes import Dtype
from ...catalog.models import (
    Attention,
    CompressedAttention,
    DenseMlp,
    Experts,
    LatentAttention,
    Layer,
    Linear,
    Recurrent,
)
from ..operations import (
    ACTIVATION_BYTES,
    AllGather,
    AllReduce,
    AllToAll,
    Copy,
    DecodeAttention,
    Elementwise,
    GatedDeltaDecode,
    GatedDeltaPrefill,
    Gemm,
    MlaDecode,
    Moe,
    Operation,
    PrefillAttention,
    add_rmsnorm,
    quantize_fp8,
    rope_cache,
    silu_mul,
)
from ..parallel.parallelism import Parallelism

_FP32_BYTES = 4
_SCAN_CHUNK = 64  # tokens between the states that a recurrent layer's prefill writes out
_SCAN_PASSES = 3  # over its input: the convolution, then within chunks, then across them


class Chunk(msgspec.Struct, frozen=True):
    """`count` equal pieces of prompts, each of `tokens` that follow `context` tokens already cached."""

    tokens: int
    context: int = 0
    count: int = 1


class Work(NamedTuple):
    name: str
    op: Operation


def token_work(layer: Layer, tokens: int, tp: int, needs_cast: Callable[[Gemm], bool]) -> Iterator[Work]:
    """A layer's operations that depend only on a rank's number of tokens: linear layers, norms and all-reduces."""
    for linear in layer.linears:
        gemm = Gemm(linear.dtype, tokens, linear.n, linear.k)
        if needs_cast(gemm):
            yield Work("quantise", quantize_fp8(tokens, linear.k))
        yield Work(linear.name, gemm)
    for block in layer.blocks:
        match block:
            case Attention():
                yield from _rope_and_cache(tokens, block.heads, block.kv_heads, block.head_dim)
                if block.qk_norm:
                    yield _norm(tokens, block.heads * block.head_dim)
                    yield _norm(tokens, block.kv_heads * block.head_dim)
                if block.gated:
                    yield Work("activation", silu_mul(tokens, block.heads * block.value_dim))
            case LatentAttention():
                yield from _rope_and_cache(tokens, block.heads, 1, max(1, block.rope_dim))
                yield from (_norm(tokens, rank) for rank in (block.q_rank, block.kv_rank) if rank)
                if block.gated:
                    yield Work("activation", silu_mul(tokens, block.heads * block.v_head_dim))
            case CompressedAttention():
                yield from _rope_and_cache(tokens, block.heads, 1, block.head_dim)
                yield from (_norm(tokens, width) for width in (block.q_rank, block.head_dim))
                if block.pool:
                    yield Work("pooling", Copy("fp32", 2 * tokens * 2 * block.pooled_width * _FP32_BYTES))
            case Recurrent():
                yield _norm(tokens, block.out_width)
            case DenseMlp():
                yield Work("activation", silu_mul(tokens, block.ffn))
    for _ in filter(None, (layer.mixers, layer.mlps)):
        yield Work("norm", add_rmsnorm(tokens, layer.hidden))
        if tp > 1:
            yield Work("all-reduce", AllReduce("bf16", tokens * layer.hidden * ACTIVATION_BYTES, tp))


def expert_work(layer: Layer, tokens: int, parallelism: Parallelism, skew: float) -> Iterator[Work]:
    """The routed experts' operations, for the `tokens` of all ranks."""
    if not (experts := layer.experts):
        return
    first, gpus = layer.expert_linears[0], parallelism.width
    yield Work("experts", _busiest_experts(experts, first, tokens, skew))
    if parallelism.dp_attention > 1:
        size = tokens * first.k * ACTIVATION_BYTES
        reached = 1 - (1 - 1 / gpus) ** experts.top_k  # the share of GPUs that one token goes to
        # Whole experts are sent only their own tokens; slices of experts need every token.
        exchange = AllToAll("bf16", ceil(size * reached), gpus) if experts.ranks > 1 else AllGather("bf16", size, gpus)
        yield from (Work("dispatch", exchange), Work("combine", exchange))


def decode_work(layer: Layer, batch: int, context: int, kv_dtype: Dtype, queries: int = 1) -> Iterator[Work]:
    """A layer's decode attention, for the last `queries` tokens of `batch` sequences with `context` tokens cached.

    A sequence's queries share one read of its cache, unless an indexer picks what each token reads.
    """
    for mixer in layer.mixers:
        match mixer:
            case Attention():
                shape = mixer.heads, mixer.kv_heads, _mean_head_dim(mixer)
                window = _effective_window(mixer, context)
                name = "decode attention" + (", windowed" if mixer.window else "")
                yield Work(name, DecodeAttention(kv_dtype, batch, context, *shape, window, queries))
            case LatentAttention():
                picked = min(context, mixer.index_top_k or context)
                rows, heads = (batch * queries, mixer.heads) if mixer.index_heads else (batch, queries * mixer.heads)
                yield Work("MLA decode", MlaDecode(kv_dtype, rows, picked, heads, mixer.kv_rank, mixer.rope_dim))
                if mixer.index_heads:
                    keys = ceil(context / mixer.index_pool)
                    yield Work("indexer", DecodeAttention(kv_dtype, batch, keys, *_indexer_shape(mixer), None, queries))
            case CompressedAttention():
                runs = context // mixer.pool if mixer.pool else 0
                picked = min(context, mixer.recent) + min(runs, mixer.index_top_k or runs)
                yield Work("MLA decode", MlaDecode(kv_dtype, batch * queries, picked, mixer.heads, mixer.head_dim, 0))
                if mixer.index_heads and runs:
                    yield Work("indexer", DecodeAttention(kv_dtype, batch, runs, *_indexer_shape(mixer), None, queries))
            case Recurrent() if mixer.delta_dim:
                yield _convolution(mixer, batch, queries)
                yield Work("recurrent state", GatedDeltaDecode("bf16", batch, queries, *_delta_shape(mixer)))
            case Recurrent():
                yield Work("convolution", Elementwise("bf16", 2 * batch * queries * mixer.in_width * ACTIVATION_BYTES))
                yield Work("recurrent state", Copy("fp32", max(1, (1 + queries) * batch * mixer.state_bytes)))


def chunk_work(layer: Layer, chunk: Chunk, kv_dtype: Dtype) -> Iterator[Work]:
    def attention(
        heads: int, kv_heads: int, head_dim: int, window: int | None = None, pool: int = 1
    ) -> PrefillAttention:
        """The chunk's attention. With one key for every `pool` tokens, it costs as `pool` shorter sequences do."""
        strands = min(pool, chunk.tokens)
        tokens, context = ceil(chunk.tokens / strands), chunk.context // pool
        return PrefillAttention(kv_dtype, chunk.count * strands, tokens, heads, kv_heads, head_dim, context, window)

    for mixer in layer.mixers:
        match mixer:
            case Attention():
                window = _effective_window(mixer, chunk.context + chunk.tokens)
                name = "prefill attention" + (", windowed" if mixer.window else "")
                yield Work(name, attention(mixer.heads, mixer.kv_heads, _mean_head_dim(mixer), window))
            case LatentAttention():
                yield from _expand_cached_latents(layer, chunk)
                head_dim = (mixer.nope_dim + mixer.rope_dim + mixer.v_head_dim) // 2
                yield Work("prefill attention", attention(mixer.heads, mixer.heads, head_dim, mixer.index_top_k))
                if mixer.index_heads:
                    yield Work("indexer", attention(*_indexer_shape(mixer), pool=mixer.index_pool))
            case CompressedAttention():
                shape = mixer.heads, 1, mixer.head_dim
                yield Work("prefill attention, windowed", attention(*shape, mixer.recent))
                if mixer.pool:
                    yield Work("prefill attention", attention(*shape, mixer.index_top_k, mixer.pool))
                    if mixer.index_heads:
                        yield Work("indexer", attention(*_indexer_shape(mixer), pool=mixer.pool))
            case Recurrent() if mixer.delta_dim:
                yield _convolution(mixer, chunk.count, chunk.tokens)
                yield Work("recurrent scan", GatedDeltaPrefill("bf16", chunk.count, chunk.tokens, *_delta_shape(mixer)))
            case Recurrent():
                inputs = _SCAN_PASSES * chunk.tokens * mixer.in_width * ACTIVATION_BYTES
                states = ceil(chunk.tokens / _SCAN_CHUNK) * mixer.state_bytes
                yield Work("recurrent scan", Copy("fp32", 2 * chunk.count * (inputs + states)))


def head_work(head: Linear, sequences: int, tp: int) -> Iterator[Work]:
    """The LM head's operations. Logits are needed only for the token that each sequence samples from."""
    yield Work("norm", add_rmsnorm(sequences, head.k))
    yield Work("head", Gemm(head.dtype, sequences, head.n, head.k))
    if tp > 1:  # a gather moves half of what an all-reduce of the same tensor does
        yield Work("gather logits", AllReduce("bf16", sequences * head.n * tp * ACTIVATION_BYTES // 2, tp))


def handover_work(tokens: int, hidden: int) -> Iterator[Work]:
    """The send of hidden state and residual to the next pipeline stage, timed as an all-reduce between two cards."""
    yield Work("stage handover", AllReduce("bf16", 2 * tokens * hidden * ACTIVATION_BYTES, 2))


def _rope_and_cache(tokens: int, heads: int, kv_heads: int, head_dim: int) -> Iterator[Work]:
    """The rotary embedding and the KV cache write, which engines run as two kernels."""
    yield Work("rope", rope_cache(tokens, heads - kv_heads, kv_heads, head_dim))
    yield Work("cache write", rope_cache(tokens, 0, kv_heads, head_dim))


def _norm(tokens: int, width: int) -> Work:
    """A norm with no residual to add, which moves half the bytes of a fused one."""
    return Work("norm", add_rmsnorm(tokens, ceil(width / 2)))


def _convolution(mixer: Recurrent, sequences: int, tokens: int) -> Work:
    """A short causal convolution, which reads and writes the new tokens and the few before them that it keeps."""
    rows = sequences * (tokens + mixer.conv_taps - 1)
    return Work("convolution", Elementwise("bf16", 2 * rows * mixer.conv_width * ACTIVATION_BYTES))


def _delta_shape(mixer: Recurrent) -> tuple[int, int, int]:
    """The key heads, value heads and head size. Values wider than keys count as more heads with the same state."""
    return mixer.heads, ceil(mixer.out_width / mixer.delta_dim), mixer.delta_dim


def _mean_head_dim(attention: Attention) -> int:
    return (attention.head_dim + attention.value_dim) // 2


def _indexer_shape(mixer: LatentAttention | CompressedAttention) -> tuple[int, int, int]:
    """The indexer's heads, KV heads and head size. It has keys but no values, so half the work of attention."""
    return mixer.index_heads, 1, ceil(mixer.index_dim / 2)


def _effective_window(attention: Attention, length: int) -> int | None:
    """How far back a token looks, if not all the way. A chunked window restarts, so on average it is half full."""
    if attention.window is None or length <= attention.window:
        return None
    return ceil(attention.window / 2) if attention.chunked else attention.window


def _expand_cached_latents(layer: Layer, chunk: Chunk) -> Iterator[Work]:
    """The matmul that rebuilds keys and values from cached latents, which MLA's prefill needs whole."""
    for linear in layer.linears:
        if linear.name == "latent.kv_up" and chunk.context:
            yield Work(linear.name, Gemm(linear.dtype, chunk.count * chunk.context, linear.n, linear.k))


def _busiest_experts(experts: Experts, first: Linear, tokens: int, skew: float) -> Moe:
    """The MoE operation of the GPU that a step waits for: the one dealt most, by the expected binomial maximum."""
    picks, ranks = tokens * experts.top_k, experts.ranks
    dealt = min(picks, picks / ranks + sqrt(picks / ranks * (1 - 1 / ranks) * log(ranks)))
    top_k = min(experts.held, ceil(dealt / tokens))
    return Moe(first.dtype, round(dealt / top_k), first.k, experts.ffn, experts.held, top_k, experts.gated, skew)
