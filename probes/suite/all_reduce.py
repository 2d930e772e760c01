"""All-reduce by message size, in groups of 2, 4, 8 ... neighbouring ranks, and among all."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor, distributed

from ...roofline.operations import AllReduce
from ..harness.bench import Bench, Scale
from ..harness.case import Pair, Trial
from ..harness.joint import SIZES, JointCase, group_sizes, message
from ..harness.ranks import Rank


def joint_cases(rank: Rank, scale: Scale) -> Iterator[JointCase]:
    for gpus, size in product(group_sizes(rank), SIZES[scale]):
        op = AllReduce("bf16", size, gpus)
        yield JointCase(op, gpus, partial(prepare, op))


def prepare(op: AllReduce, bench: Bench, group: distributed.ProcessGroup) -> Trial:
    own = message(op.bytes, group.rank(), bench)
    tensor, expected = own.clone(), torch.zeros_like(own)
    for rank in range(op.gpus):
        expected += message(op.bytes, rank, bench)

    def call() -> Tensor:
        distributed.all_reduce(tensor, group=group)
        return tensor

    def compare() -> Pair:
        tensor.copy_(own)
        return call(), expected

    # It sums in place, so the timed calls multiply the first sum until it overflows. Its signs remain.
    return Trial(
        [call], compare, judge=lambda output: (output.sign(), expected.sign()), reset=lambda output: output.copy_(own)
    )
