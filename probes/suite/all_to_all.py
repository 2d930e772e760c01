"""All-to-all, which carries tokens to their experts."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, distributed

from ...roofline.operations import AllToAll
from ..harness.bench import Bench, Scale
from ..harness.case import Trial
from ..harness.joint import JointCase, message, shared_out
from ..harness.ranks import Rank


def joint_cases(rank: Rank, scale: Scale) -> Iterator[JointCase]:
    for op in (AllToAll("bf16", size, gpus) for size, gpus in shared_out(rank, scale)):
        yield JointCase(op, op.gpus, partial(prepare, op))


def prepare(op: AllToAll, bench: Bench, group: distributed.ProcessGroup) -> Trial:
    def share(sender: int, receiver: int) -> Tensor:
        return message(op.bytes // op.gpus, sender * op.gpus + receiver, bench)

    sent = torch.cat([share(group.rank(), other) for other in range(op.gpus)])
    received = torch.empty_like(sent)

    def call() -> Tensor:
        distributed.all_to_all_single(received, sent, group=group)
        return received

    return Trial.against(
        lambda: torch.cat([share(other, group.rank()) for other in range(op.gpus)]), [call], tolerance=0
    )
