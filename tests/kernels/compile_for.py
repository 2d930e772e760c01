"""Compiles, with no GPU, every config that the launchers would pick for one architecture.

Run as `python compile_for.py 89`, in a process without TRITON_INTERPRET. Prints a line of JSON for each kernel.
"""

import json
import sys
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget

from roofcast.kernels import (
    bandwidth,
    block_fp8,
    elementwise,
    gated_delta,
    matmul,
    mla_decode,
    moe,
    paged_decode,
    rope,
    w4a16,
)
from roofcast.kernels.formats import FP8, Scaled
from roofcast.kernels.int4 import GROUP, Int4Weights
from roofcast.kernels.launch import Chip, rehearse

# A100, L40S, H100, B200 and RTX PRO 6000.
CHIPS = {
    80: Chip(80, 108, 166_912),
    89: Chip(89, 142, 101_376),
    90: Chip(90, 132, 232_448),
    100: Chip(100, 148, 232_448),
    120: Chip(120, 188, 101_376),
}
TOKENS = (1, 16, 17, 32, 33, 64, 65, 128, 192, 256, 257, 512, 1024, 2048, 8192)
SHAPES = list(product((1024, 1280, 4096, 6144, 28672, 57344), (1024, 4096, 28672)))


class AbsentCard:
    """All that Triton asks of a driver in order to compile."""

    def __init__(self, arch):
        self.get_current_target = lambda: GPUTarget("cuda", arch, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weights_in(dtype, *shape):
    *stack, n, k = shape
    if dtype == "int4":
        scales = empty(*stack, k // GROUP, n)
        return Int4Weights(empty(*stack, k // GROUP, n, 32, dtype=torch.int16), scales, scales)
    if dtype == torch.bfloat16:
        return empty(*shape)
    return Scaled(empty(*shape, dtype=dtype), empty(*stack, n, 1, dtype=torch.float32))


def launch_matmuls(chip, narrow):
    # With so few tiles, K is always split, which takes the most shared memory: partial sums are FP32.
    for config in {w4a16.choose_config(m, *shape, chip) for m, shape in product(TOKENS, SHAPES)}:
        w4a16.w4a16(empty(16, 1024), weights_in("int4", 1024, 1024), config)
    for dtype, m, n in product(narrow, TOKENS, (1024, 57344)):
        block_fp8.block_fp8_matmul(weights_in(dtype, m, 4096), weights_in(dtype, n, 4096))
    for dtype in (torch.bfloat16, "int4", *narrow):
        gate_up, down = weights_in(dtype, 128, 1536, 2048), weights_in(dtype, 128, 2048, 768)
        for tokens in TOKENS:
            moe.moe(empty(tokens, 2048), empty(tokens, 128), gate_up, down, 8)


def launch_persistent(rehearsal, narrow):
    """Gives each kernel with the number of its programs that must share an SM."""
    for config in {matmul.choose_config(m, n, rehearsal.chip) for m, (n, _) in product(TOKENS, SHAPES)}:
        for dtype in (torch.bfloat16, torch.int8, *narrow):
            matmul.matmul(weights_in(dtype, 512, 4096), weights_in(dtype, 4096, 4096), config)
            yield rehearsal.kernels[-1], config.per_sm


def launch_attention(chip):
    tables, lengths = empty(4, 32, dtype=torch.int32), empty(4, dtype=torch.int32)
    for head_dim, dtype in product((64, 128, 256), (torch.bfloat16, FP8)):
        cache = paged_decode.PagedCache(*[empty(256, 8, 16, head_dim, dtype=dtype)] * 2, tables, lengths)
        configs = (paged_decode.choose_config(2**power, head_dim, dtype == FP8, chip) for power in range(32))
        for config in set(configs):
            paged_decode.paged_decode(empty(4, 40, head_dim), cache, config=config)
            if head_dim == 128:
                paged_decode.paged_decode(empty(4, 32 * 8, head_dim), cache, config=config, queries=8)
    latents = mla_decode.LatentCache(empty(256, 64, 576), tables, lengths, 512)
    for heads in (16, 128):
        mla_decode.mla_decode(empty(4, heads, 576), latents, 0.1)


def launch_gated_delta():
    for batch, tokens, heads in ((1, 1, 32), (1, 100, 8), (1, 100, 32), (8, 100, 32)):
        keys, gates = empty(batch, tokens, 8, 128), empty(batch, tokens, heads, dtype=torch.float32)
        inputs = gated_delta.DeltaInputs(keys, keys, empty(batch, tokens, heads, 128), gates, gates)
        state = empty(batch, heads, 128, 128, dtype=torch.float32)
        (gated_delta.delta_decode if tokens == 1 else gated_delta.delta_prefill)(inputs, state, state)


def launch_small_kernels(narrow):
    x, flat, pool = empty(4, 4096), empty(2**20, dtype=torch.float32), empty(8, 8, 16, 128)
    bandwidth.read(flat), bandwidth.write(flat), bandwidth.copy(flat, flat), bandwidth.triad(flat, flat, flat)
    elementwise.add_rmsnorm(x, x, x[0])
    elementwise.norm_heads(empty(4, 32, 128), empty(128))
    rope.rope_cache(empty(4, 48, 128), empty(4, 128, dtype=torch.float32), empty(4, dtype=torch.int32), pool, pool)
    if narrow:
        elementwise.quantize_fp8(x, empty(1, 1, dtype=torch.float32))


def main(chip):
    triton.runtime.driver.set_active(AbsentCard(chip.arch))
    narrow = [FP8] if chip.arch >= 89 else []
    with rehearse(chip) as rehearsal:
        per_sm = dict(launch_persistent(rehearsal, narrow))
        launch_matmuls(chip, narrow)
        launch_attention(chip)
        launch_gated_delta()
        launch_small_kernels(narrow)
    for kernel in dict.fromkeys(rehearsal.kernels):
        ptx = kernel.asm["ptx"]
        facts = {
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "per_sm": per_sm.get(kernel, 1),
            "tensor_cores": "mma" in ptx,
            "starts_early": kernel.metadata.launch_pdl,
            "prefetches": "cp.async" in ptx,
        }
        print(json.dumps(facts))


if __name__ == "__main__":
    main(CHIPS[int(sys.argv[1])])
