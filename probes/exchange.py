"""All-gather, with which tensor parallelism collects logits, and all-to-all, which carries tokens to their experts."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor, distributed

from ..roofline.operations import AllGather, AllToAll
from .all_reduce import SIZES
from .harness.bench import Bench, Scale
from .harness.case import Trial
from .harness.joint import JointCase, group_sizes, message
from .harness.ranks import Rank

Exchange = AllGather | AllToAll


def cases(kind: type[Exchange], rank: Rank, scale: Scale) -> Iterator[JointCase]:
    for gpus, size in product(group_sizes(rank), SIZES[scale]):
        op = kind("bf16", size - size % (16 * gpus), gpus)  # an equal, aligned share for each
        yield JointCase(op, gpus, partial(prepare, op))


def prepare(op: Exchange, bench: Bench, group: distributed.ProcessGroup) -> Trial:
    ranks = range(op.gpus)

    def share(sender: int, receiver: int) -> Tensor:
        return message(op.bytes // op.gpus, sender if isinstance(op, AllGather) else sender * op.gpus + receiver, bench)

    exchange: Callable[..., object]
    if isinstance(op, AllGather):
        # It has a new name from torch 2.13.
        exchange = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
        sent = share(group.rank(), 0)
    else:
        exchange, sent = distributed.all_to_all_single, torch.cat([share(group.rank(), other) for other in ranks])
    received = sent.new_empty(op.bytes // 2)

    def call() -> Tensor:
        exchange(received, sent, group=group)
        return received

    return Trial.against(lambda: torch.cat([share(other, group.rank()) for other in ranks]), [call], tolerance=0)
