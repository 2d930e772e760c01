from dataclasses import replace

import pytest
import torch
from hardware import DEVICE
from tensors import HALF_DTYPES, assert_close, randn
from torch.nn.functional import scaled_dot_product_attention

from roofcast.kernels import mla_decode as mla, paged_decode as paged
from roofcast.kernels.formats import FP8


def shuffled_pages(lengths, page):
    per_sequence = -(-max(lengths) // page)
    tables = torch.randperm(len(lengths) * per_sequence, dtype=torch.int32, device=DEVICE).view(len(lengths), -1)
    return tables, torch.tensor(lengths, dtype=torch.int32, device=DEVICE)


def paged_cache(lengths, kv_heads, head_dim, page, dtype):
    """Slots that no sequence has written hold NaN, as a fresh pool may."""
    tables, length_tensor = shuffled_pages(lengths, page)
    positions = torch.arange(tables.shape[1] * page, device=DEVICE)
    unwritten = (positions >= length_tensor[:, None]).view(-1, 1, page, 1)[tables.flatten().argsort()]
    pools = randn(2, tables.numel(), kv_heads, page, head_dim).masked_fill(unwritten, torch.nan).to(dtype)
    return paged.PagedCache(*pools, tables, length_tensor)


def test_the_reference_agrees_with_torch_attention():
    cache, q = paged_cache([40], 2, 64, 16, torch.float32), randn(1, 6, 64, dtype=torch.float32)
    keys, values = (
        torch.cat([pool[page] for page in cache.block_tables[0]], dim=1)[None, :, 15:40]
        for pool in (cache.keys, cache.values)
    )
    expected = scaled_dot_product_attention(q[:, :, None], keys, values, enable_gqa=True)[:, :, 0]
    assert_close(paged.paged_decode_reference(q, cache, window=25), expected, 1e-3)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("group", "kv_heads", "head_dim", "page"), [(1, 2, 64, 16), (5, 1, 128, 64), (7, 2, 128, 16), (20, 1, 256, 16)]
)
def test_ragged_lengths_over_a_shuffled_pool(group, kv_heads, head_dim, page, fp8, dtype):
    cache = paged_cache([1, 150, 64], kv_heads, head_dim, page, FP8 if fp8 else dtype)
    q = randn(3, group * kv_heads, head_dim, dtype=dtype)
    assert_close(paged.paged_decode(q, cache), paged.paged_decode_reference(q, cache))


@pytest.mark.parametrize("window", [None, 1, 70])
@pytest.mark.parametrize("splits", [1, 3, 9])
def test_splits_and_windows(splits, window, monkeypatch):
    monkeypatch.setattr(paged, "count_splits", lambda *load: splits)
    cache, q = paged_cache([200, 5], 1, 64, 16, torch.float16), randn(2, 4, 64) * 3
    assert_close(paged.paged_decode(q, cache, window), paged.paged_decode_reference(q, cache, window))


@pytest.mark.parametrize("splits", [1, 2])
def test_an_empty_sequence_gives_zeros(splits, monkeypatch):
    monkeypatch.setattr(paged, "count_splits", lambda *load: splits)
    cache, q = paged_cache([0, 20], 1, 64, 16, torch.float16), randn(2, 4, 64)
    out = paged.paged_decode(q, cache)
    assert out[0].eq(0).all()


def test_every_finite_fp8_value_is_widened_exactly():
    cache = paged_cache([1], 1, 256, 16, FP8)
    every_value = torch.arange(256, device=DEVICE).to(torch.uint8).view(FP8).float().nan_to_num()
    cache.values[0, 0, 0] = every_value.to(FP8)
    assert torch.equal(paged.paged_decode(randn(1, 1, 256), cache)[0, 0].float(), every_value)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("lengths", [[32768], [4096, 1, 777, 20000], [1000] * 256])
def test_full_size(lengths, dtype):
    cache, q = paged_cache(lengths, 8, 128, 16, dtype), randn(len(lengths), 32, 128, dtype=torch.bfloat16)
    assert_close(paged.paged_decode(q, cache), paged.paged_decode_reference(q, cache))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(
    ("heads", "lengths"), [(4, [300]), (20, [1, 70, 33]), pytest.param(128, [4096, 900] * 8, marks=pytest.mark.gpu)]
)
def test_mla_decode(heads, lengths, dtype):
    tables, length_tensor = shuffled_pages(lengths, 64)
    cache = mla.LatentCache(randn(tables.numel(), 64, 576, dtype=dtype), tables, length_tensor, latent_dim=512)
    q = randn(len(lengths), heads, 576, dtype=dtype)
    assert_close(mla.mla_decode(q, cache, 0.07), mla.mla_decode_reference(q, cache, 0.07))


@pytest.mark.parametrize("attend", [paged.paged_decode, paged.paged_decode_reference])
def test_drafted_tokens_get_what_each_would_have_got_in_a_step_of_its_own(attend):
    """Of 129 tokens, the last lies alone in its block, where the earlier drafts see nothing."""
    cache, q = paged_cache([129, 3, 70], 2, 64, 16, torch.float16), randn(3, 6, 3, 64, dtype=torch.float16)
    shorter = (replace(cache, lengths=cache.lengths - later) for later in (2, 1, 0))
    expected = torch.stack([paged.paged_decode_reference(q[:, :, n], each) for n, each in enumerate(shorter)], dim=2)
    assert_close(attend(q.flatten(1, 2), cache, queries=3), expected.flatten(1, 2))
