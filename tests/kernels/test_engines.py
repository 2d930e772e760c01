"""What is handed to FlashInfer, read back by a stand-in that follows its documentation. A card runs the real one."""

import sys
from types import SimpleNamespace

import pytest
import torch
from tensors import small_bench

from roofcast.kernels.attention_providers import DECODERS, MLA_DECODERS
from roofcast.kernels.launch import chip_of
from roofcast.kernels.providers import find_provider
from roofcast.probes.suite import decode, matmul, mla
from roofcast.roofline.operations import DecodeAttention, Gemm, MlaDecode

PAGED = [impl for impl, provider in DECODERS.items() if provider.library]


def attend(query, keys, values, pages, length, scale, window_left):
    """One sequence, from pools laid out as HND."""
    seen = slice(max(length - 1 - window_left, 0) if window_left >= 0 else 0, length)
    keys, values = (torch.cat([pool[page].float() for page in pages], dim=1)[:, seen] for pool in (keys, values))
    return ((query.float().unflatten(0, (len(keys), -1)) @ keys.mT * scale).softmax(-1) @ values).flatten(0, 1)


class PagedWrapper:
    def __init__(self, workspace, kv_layout, use_tensor_cores, backend):
        assert kv_layout == "HND"
        self.backend = backend

    def plan(self, indptr, indices, last_page_len, heads, kv_heads, head_dim, page_size, window_left, **dtypes):
        assert (
            (dtypes["q_data_type"] == dtypes["kv_data_type"])
            if self.backend == "fa3"
            else dtypes["q_data_type"].itemsize == 2
        )
        assert dtypes["o_data_type"].itemsize == 2
        self.pages = indices.tensor_split(indptr[1:-1].tolist())
        self.lengths = (indptr.diff() - 1) * page_size + last_page_len
        self.options = head_dim**-0.5, window_left

    def run(self, q, pools):
        sequences = zip(q, self.pages, self.lengths, strict=True)
        return torch.stack([attend(query, *pools, pages, length, *self.options) for query, pages, length in sequences])


def xqa(q, pools, workspace, block_tables, seq_lens, max_seq_len, bmm1_scale=1.0, window_left=-1, kv_layout="NHD"):
    assert (kv_layout, workspace.any()) == ("HND", False)
    sequences = zip(q, block_tables, seq_lens, strict=True)
    return torch.stack([attend(query, *pools, pages, n, bmm1_scale, window_left) for query, pages, n in sequences])


class MlaWrapper:
    def __init__(self, workspace):
        pass

    def plan(self, qo_indptr, kv_indptr, kv_indices, kv_len_arr, heads, ckv, kpe, page_size, sm_scale, **options):
        assert qo_indptr.diff().eq(1).all()
        self.pages, self.lengths, self.scale = kv_indices.tensor_split(kv_indptr[1:-1].tolist()), kv_len_arr, sm_scale

    def run(self, q_nope, q_pe, ckv_cache, kpe_cache):
        pools = torch.cat([ckv_cache, kpe_cache], -1)[:, None], ckv_cache[:, None]
        sequences = zip(torch.cat([q_nope, q_pe], -1), self.pages, self.lengths, strict=True)
        return torch.stack([attend(query, *pools, pages, n, self.scale, -1) for query, pages, n in sequences])


def block_gemm(x, weights, x_scales, weight_scales, scale_major_mode=None):
    """The kernels take pointers, so the scales count as they lie in memory: those of x always group by group."""
    assert (x_scales.is_contiguous(), weight_scales.is_contiguous()) == (True, True)
    weight_scales = weight_scales.T if scale_major_mode == "MN" else weight_scales
    scaled = weights.float() * weight_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return x.float() * x_scales.T.repeat_interleave(128, 1) @ scaled.T


@pytest.fixture
def stand_in(monkeypatch):
    library = SimpleNamespace(
        BatchDecodeWithPagedKVCacheWrapper=PagedWrapper,
        BatchMLAPagedAttentionWrapper=MlaWrapper,
        xqa_batch_decode_with_kv_cache=xqa,
        fp8_blockscale_gemm_sm90=block_gemm,
        gemm_fp8_nt_groupwise=block_gemm,
    )
    for module in ("flashinfer", "flashinfer.decode", "flashinfer.gemm"):
        monkeypatch.setitem(sys.modules, module, library)
    monkeypatch.setattr("roofcast.kernels.engines._WORKSPACE_BYTES", 16)


@pytest.mark.parametrize(("dtype", "window"), [("bf16", None), ("fp8", 20)])
@pytest.mark.parametrize("impl", PAGED)
def test_paged_decode(stand_in, impl, dtype, window):
    assert (
        decode.prepare(DecodeAttention(dtype, 3, 64, 4, 2, 64, window), impl, small_bench(), ragged=True).error() < 1e-4
    )


def test_mla_decode(stand_in):
    assert (
        mla.prepare(MlaDecode("bf16", 3, 130, 4, 512, 64), "flashinfer mla", small_bench(), ragged=True).error() < 1e-4
    )


@pytest.mark.parametrize("impl", ["flashinfer deepgemm", "flashinfer cutlass"])
def test_block_fp8(stand_in, impl):
    assert (
        matmul.prepare(Gemm("fp8-block", 8, 256, 384), find_provider("fp8-block", impl), small_bench()).error() < 1e-4
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("impl", "op"),
    [
        *((impl, DecodeAttention(dtype, 5, 4097, 32, 8, 128)) for impl in PAGED for dtype in ("bf16", "fp8")),
        ("flashinfer mla", MlaDecode("bf16", 5, 4097, 16, 512, 64)),
    ],
    ids=str,
)
def test_the_real_library(impl, op):
    if reason := (DECODERS | MLA_DECODERS)[impl].why_unsupported(chip_of(torch.device("cuda", 0)).arch):
        pytest.skip(reason)
    trial = (mla if isinstance(op, MlaDecode) else decode).prepare(op, impl, small_bench(torch.bfloat16), ragged=True)
    assert trial.error() <= trial.tolerance
