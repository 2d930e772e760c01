"""Every kernel and provider at the shapes where faults hide: ragged edges, odd head counts, one-token sequences."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import TypeVar

from torch import Tensor

from ..catalog.dtypes import Dtype
from ..kernels import elementwise as small
from ..kernels.attention_providers import DECODERS, MLA_DECODERS, AttentionProvider
from ..kernels.int4 import quantize_int4
from ..kernels.prefill import BACKENDS
from ..kernels.providers import CUBLAS, PROVIDERS, TRITON, Provider, why_no_fp8
from ..kernels.w4a16 import w4a16
from ..roofline import operations as ops
from . import bandwidth, decode, elementwise, launch, matmul, mla, moe, prefill
from .harness.bench import Bench
from .harness.case import Case, Trial

Shape = TypeVar("Shape")
# The first shapes suit Triton's interpreter. A card also gets the second, at which it takes other tiles.
Shapes = tuple[list[Shape], list[Shape]]

_GEMMS = [(1, 384, 256), (68, 128, 384)], [(17, 1152, 4224), (36, 5248, 4224), (260, 1152, 640), (2052, 5248, 4224)]
# Batch, context, query heads, KV heads, head size and window.
_DECODES: Shapes[tuple[int, int, int, int, int, int | None]] = (
    [(3, 150, 5, 1, 128, None), (2, 97, 2, 2, 64, 50)],
    [(5, 9001, 28, 4, 128, None), (70, 1025, 16, 8, 256, None)],
)
_MLAS = [(3, 70, 20)], [(5, 4097, 16), (33, 700, 128)]
_MOES = [(3, 128, 128, 6, 2)], [(17, 2048, 384, 60, 4), (300, 1152, 640, 24, 3), (2049, 1152, 640, 10, 3)]
_PREFILLS = [(2, 37, 6, 2, 64)], [(3, 1031, 28, 4, 128)]
_TOKENS = [3], [1031]
_STREAM_ELEMENTS = [5003], [2**22 + 5]
# The engines' libraries build a kernel for each weight shape and head layout, so they get only those of the probes.
_ENGINE_GEMMS = [(m, 1280, 8192) for m in (1, 36, 260)]
_ENGINE_DECODES = [(5, 4097, 32, 8, 128, None)]

_NO_GPU = "needs a GPU"
_EXPERT_DTYPES: tuple[Dtype, ...] = ("bf16", "fp8", "int4")


def cases(bench: Bench) -> Iterator[Case]:
    yield from _matmuls(bench)
    yield from _attention(bench)
    no_fp8 = _why_no_rounding_to_fp8(bench)
    for dtype, layer in product(_EXPERT_DTYPES, _suited(_MOES, bench)):
        op = ops.Moe(dtype, *layer)
        yield Case(op, TRITON, partial(moe.prepare, op, TRITON), unsupported=no_fp8 if dtype == "fp8" else None)
    for tokens in _suited(_TOKENS, bench):
        yield from elementwise.cases_at(tokens, TRITON, no_fp8)
        head_norm = ops.Elementwise("bf16", tokens * 5 * 512, tokens=tokens)
        yield Case(head_norm, "triton head norm", partial(_prepare_head_norm, tokens))
    for (kind, (buffers, *_)), elements in product(bandwidth.STREAMS.items(), _suited(_STREAM_ELEMENTS, bench)):
        stream = kind("fp32", 4 * buffers * elements)
        yield Case(stream, TRITON, partial(bandwidth.prepare, stream, TRITON))
    yield Case(ops.Launch("fp32"), TRITON, partial(launch.prepare, ops.Launch("fp32"), TRITON))


def _matmuls(bench: Bench) -> Iterator[Case]:
    for provider in PROVIDERS:
        unsupported = _why_not_on_a_cpu(provider) if _is_cpu(bench) else provider.why_unsupported(bench.chip.arch)
        overhang = 0 if provider.package or provider.dtype == "fp8-block" else 16
        for m, n, k in _ENGINE_GEMMS if provider.package else _suited(_GEMMS, bench):
            if provider.takes(m):
                op = ops.Gemm(provider.dtype, m, n + overhang, k + -k % provider.k_step)
                yield Case(op, provider.impl, partial(matmul.prepare, op, provider), unsupported=unsupported)
    for op in (ops.Gemm("int4", *shape) for shape in _suited(_GEMMS, bench)):
        yield Case(op, "triton with zero points", partial(_prepare_zero_points, op))


def _attention(bench: Bench) -> Iterator[Case]:
    def why_not(decoder: AttentionProvider) -> str | None:
        if _is_cpu(bench):
            return _NO_GPU if decoder.package else None
        return decoder.why_unsupported(bench.chip.arch)

    for (impl, decoder), dtype in product(DECODERS.items(), decode.DTYPES):
        for shape in _ENGINE_DECODES if decoder.package else _suited(_DECODES, bench):
            paged = ops.DecodeAttention(dtype, *shape)
            yield Case(paged, impl, partial(decode.prepare, paged, impl, ragged=True), unsupported=why_not(decoder))
    for (impl, decoder), load in product(MLA_DECODERS.items(), _suited(_MLAS, bench)):
        latent = ops.MlaDecode("bf16", *load, 512, 64)
        yield Case(latent, impl, partial(mla.prepare, latent, impl, ragged=True), unsupported=why_not(decoder))
    for impl, prompt in product(BACKENDS, _suited(_PREFILLS, bench)):
        causal, unsupported = ops.PrefillAttention("bf16", *prompt), _is_cpu(bench) and impl != "sdpa flash"
        yield Case(causal, impl, partial(prefill.prepare, causal, impl), unsupported=_NO_GPU if unsupported else None)


def _is_cpu(bench: Bench) -> bool:
    return bench.device.type == "cpu"


def _suited(shapes: Shapes[Shape], bench: Bench) -> list[Shape]:
    small, large = shapes
    return small if _is_cpu(bench) else small + large


def _why_no_rounding_to_fp8(bench: Bench) -> str | None:
    return "Triton's interpreter rounds to FP8 wrongly" if _is_cpu(bench) else why_no_fp8(bench.chip.arch)


def _why_not_on_a_cpu(provider: Provider) -> str | None:
    if provider.impl == TRITON:
        return "Triton's interpreter has no BF16 arithmetic" if provider.dtype == "bf16" else None
    return None if provider.impl == CUBLAS else _NO_GPU


def _prepare_zero_points(op: ops.Gemm, bench: Bench) -> Trial:
    x, weights = bench.randn(op.m, op.k), quantize_int4(bench.random_weights(op.n, op.k), zero_points=True)
    return Trial.against(lambda: x.float() @ weights.dequantize().T, [partial(w4a16, x, weights)])


def _prepare_head_norm(tokens: int, bench: Bench) -> Trial:
    """On five of a projection's seven heads. The other two must be left alone."""
    heads, gain = bench.randn(tokens, 7, 128), bench.randn(128)

    def normed(norm: Callable[[Tensor, Tensor], None]) -> Tensor:
        own = heads.clone()
        norm(own[:, :5], gain)
        return own

    return Trial.against(partial(normed, small.norm_heads_reference), [partial(normed, small.norm_heads)])
