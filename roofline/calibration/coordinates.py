"""Where an operation lies on its surface: a shape, which a model fixes, and a load, which the batch sets.

Both are logarithms. A shape is scaled so that kernels about one unit apart stop resembling each other.
"""

from math import ceil, log2
from typing import get_args

from ...catalog.gpus import Gpu
from .. import operations as ops
from ..operations import ACTIVATION_BYTES, Operation, SmallKernel
from ..profiles.datasheet import ideal_times

Shape = tuple[float, ...]

TILE_ROWS = 64
# Rows that only pad a tile cost their arithmetic, but no loads or stores.
_COST_OF_PADDING = 0.75
_UNRELATED = 10.0
_KERNEL_SHAPES = {
    kernel: tuple(_UNRELATED if kernel == other else 0.0 for other in get_args(SmallKernel))
    for kernel in (*get_args(SmallKernel), None)
}


def coordinates(op: Operation) -> tuple[Shape, float]:
    match op:
        case ops.Gemm():
            return (log2(op.n) / 3, log2(op.k) / 3), log2(_charged_rows(op.m))
        case ops.DecodeAttention():
            streams = op.batch * op.kv_heads
            windowed = _UNRELATED if op.attended < op.context else 0.0
            rows = op.queries * op.q_heads / op.kv_heads
            layout = (log2(streams) / 4, log2(rows) / 4, log2(op.head_dim) / 2, windowed)
            return layout, log2(streams * op.attended * op.head_dim)
        case ops.MlaDecode():
            width = op.latent_dim + op.rope_dim
            layout = (log2(op.batch) / 4, log2(op.q_heads) / 4, log2(width) / 2, 0.0)
            return layout, log2(op.batch * op.context * width / 2)
        case ops.PrefillAttention():
            return (log2(op.batch * op.q_heads) / 4, log2(op.head_dim) / 2), log2(_keys_per_query(op))
        case ops.GatedDeltaDecode():
            return (log2(op.head_dim) / 2,), log2(op.cold_bytes)
        case ops.GatedDeltaPrefill():  # a head's chunks follow one another, so few heads leave most of a card idle
            streams = op.batch * op.value_heads
            return (log2(streams) / 2, log2(op.head_dim) / 2), log2(streams * max(op.tokens, TILE_ROWS))
        case ops.Moe():
            sparsity = op.experts / op.top_k
            return (log2(op.hidden) / 3, log2(op.expert_ffn) / 3, log2(sparsity) / 3), log2(op.tokens / sparsity)
        case ops.Collective():
            return (log2(op.gpus),), log2(op.bytes)
        case ops.Elementwise():
            return _KERNEL_SHAPES[op.kernel], log2(op.bytes)
        case ops.Launch():
            return (_UNRELATED if op.mode == "eager" else 0.0,), 0.0
    return (0.0,), log2(op.bytes)


def charged_times(op: Operation, gpu: Gpu) -> tuple[float, float]:
    """The memory and compute times at the datasheet's peaks, plus the padding and staging of real kernels."""
    memory, compute = ideal_times(op, gpu)
    match op:
        case ops.Gemm():
            return memory, compute * _charged_rows(op.m) / op.m
        case ops.PrefillAttention():  # tiles on the diagonal are computed whole, then masked
            return memory, compute * (1 + TILE_ROWS / _keys_per_query(op))
        case ops.GatedDeltaPrefill():  # the last chunk is computed whole
            return memory, compute * ceil(op.tokens / TILE_ROWS) * TILE_ROWS / op.tokens
        case ops.Moe():  # each pick's rows are written out between kernels, and each expert's last tile is half empty
            picks = op.tokens * op.top_k
            staged = picks * (3 * op.hidden + 6 * op.expert_ffn) * ACTIVATION_BYTES
            return memory + staged / gpu.bandwidth, compute * (1 + TILE_ROWS / 2 * op.experts_touched / picks)
    return memory, compute


def is_ragged(op: Operation) -> bool:
    """Whether `op` is a matmul of several tiles whose last tile is only partly filled."""
    return isinstance(op, ops.Gemm) and op.m > TILE_ROWS and op.m % TILE_ROWS > 0


def _charged_rows(m: int) -> float:
    """The rows that a matmul pays for. It computes whole tiles, so 257 rows cost far more than 256."""
    return m if m <= TILE_ROWS else m + _COST_OF_PADDING * (ceil(m / TILE_ROWS) * TILE_ROWS - m)


def _keys_per_query(op: ops.PrefillAttention) -> float:
    return op.flops / (4 * op.batch * op.q_heads * op.tokens * op.head_dim)
