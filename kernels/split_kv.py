"""What decode kernels share: a sequence's cache is split among programs, and their softmaxes are merged."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Chip, await_inputs, launch_early

LOG2_E = math.log2(math.e)  # softmax runs in base 2, which the hardware has an instruction for


def count_splits(programs: int, blocks: int, per_sm: int, chip: Chip) -> int:
    """Enough that each SM has about `per_sm` programs, while every split still has a block of tokens."""
    return max(1, min(per_sm * chip.sms // programs, blocks))


@dataclass(frozen=True)
class Partials:
    """Where each split leaves its attention output and the log of its weight. One split writes the answer itself."""

    outputs: Tensor  # [batch, heads, splits, dim]
    log_weights: Tensor | None  # [batch, heads, splits]

    @classmethod
    def of(cls, out: Tensor, splits: int) -> "Partials":
        if splits == 1:
            return cls(out, None)
        batch, heads, dim = out.shape
        return cls(
            out.new_empty(batch, heads, splits, dim, dtype=torch.float32),
            out.new_empty(batch, heads, splits, dtype=torch.float32),
        )

    def merge_into(self, out: Tensor, chip: Chip) -> Tensor:
        if self.log_weights is not None:
            batch, heads, splits, dim = self.outputs.shape
            padded = max(triton.next_power_of_2(splits), 4)
            block = min(dim, max(4096 // padded, 32))
            launch_early(
                _merge, (batch * heads, dim // block), chip, self.outputs, self.log_weights, out, splits,
                DIM=dim, SPLITS=padded, BLOCK=block, num_warps=1 if padded * block <= 1024 else 4,
            )  # fmt: skip
        return out


@triton.jit
def split_range(first: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's share of tokens [first, length), as a range of whole blocks. Splits lie along grid axis 1."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    skipped = first // BLOCK
    blocks = tl.cdiv(length, BLOCK) - skipped
    return (skipped + blocks * split // splits) * BLOCK, (skipped + blocks * (split + 1) // splits) * BLOCK


@triton.jit
def softmax_step(scores: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, ...]:
    """Fold a block of scores into a running softmax: its weights, the decay of earlier sums, and the new state."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def store_partial(
    outputs: tl.tensor, log_weights: tl.tensor, heads: tl.tensor, is_head: tl.tensor, dims: tl.tensor,
    weighted: tl.tensor, peak: tl.tensor, total: tl.tensor, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """`heads` counts across the batch. A split with no tokens stores zeros, with a log weight of minus infinity."""
    slots = heads * tl.num_programs(1) + tl.program_id(1)
    total = tl.where(total > 0, total, 1.0)
    tl.store(outputs + slots[:, None] * DIM + dims[None, :], weighted / total[:, None], is_head[:, None])
    if log_weights is not None:
        tl.store(log_weights + slots, peak + tl.log2(total), is_head)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    outputs: tl.tensor, log_weights: tl.tensor, out: tl.tensor, splits: int,
    DIM: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slots, is_split = head * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    await_inputs(ARCH)
    logs = tl.load(log_weights + slots, is_split, float("-inf"))
    partials = tl.load(outputs + slots[:, None] * DIM + dims[None, :], is_split[:, None], 0.0)
    # The floor keeps an empty sequence at zero rather than NaN.
    weights = tl.exp2(logs - tl.maximum(tl.max(logs), -1e30))
    tl.store(out + head * DIM + dims, tl.sum(partials * weights[:, None], 0) / tl.maximum(tl.sum(weights), 1.0))
