"""All-gather, with which tensor parallelism collects logits."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, distributed

from ...roofline.operations import AllGather
from ..harness.bench import Bench, Scale
from ..harness.case import Trial
from ..harness.joint import JointCase, message, shared_out
from ..harness.ranks import Rank


def joint_cases(rank: Rank, scale: Scale) -> Iterator[JointCase]:
    for op in (AllGather("bf16", size, gpus) for size, gpus in shared_out(rank, scale)):
        yield JointCase(op, op.gpus, partial(prepare, op))


def prepare(op: AllGather, bench: Bench, group: distributed.ProcessGroup) -> Trial:
    shares = [message(op.bytes // op.gpus, rank, bench) for rank in range(op.gpus)]
    received = shares[0].new_empty(op.bytes // 2)
    gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)  # renamed in torch 2.13

    def call() -> Tensor:
        gather(received, shares[group.rank()], group=group)
        return received

    return Trial.against(lambda: torch.cat(shares), [call], tolerance=0)
