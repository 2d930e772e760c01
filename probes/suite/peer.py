"""Latency and bandwidth from each card of a host to each other, one pair at a time."""

from collections.abc import Iterator
from functools import partial
from itertools import permutations, product

import torch
from torch import Tensor, distributed

from ...catalog.files import MIB
from ...roofline.cards.peers import LATENCY_BYTES
from ...roofline.operations import PeerCopy
from ..harness.bench import Bench, Scale
from ..harness.case import Trial
from ..harness.joint import JointCase, message
from ..harness.ranks import Rank

_LARGE: dict[Scale, int] = {"full": 256 * MIB, "quick": 256 * MIB, "cpu": MIB}


def joint_cases(rank: Rank, scale: Scale) -> Iterator[JointCase]:
    for pair, size in product(permutations(range(rank.on_host), 2), (LATENCY_BYTES, _LARGE[scale])):
        op = PeerCopy("bf16", size, *pair)
        yield JointCase(op, rank.on_host, partial(prepare, op), trips=2 if size == LATENCY_BYTES else 1)


def prepare(op: PeerCopy, bench: Bench, group: distributed.ProcessGroup) -> Trial | None:
    """The receiver sends the first few bytes back, so a call ends only when the message has arrived."""
    if group.rank() not in (op.sender, op.receiver):
        return None
    sent, echoed = message(op.bytes, op.sender, bench), slice(LATENCY_BYTES // 2)
    expected = sent[echoed] if group.rank() == op.sender else sent
    received = torch.empty_like(expected)

    def send() -> Tensor:
        distributed.send(sent, group=group, group_dst=op.receiver)
        distributed.recv(received, group=group, group_src=op.receiver)
        return received

    def receive() -> Tensor:
        distributed.recv(received, group=group, group_src=op.sender)
        distributed.send(received[echoed], group=group, group_dst=op.sender)
        return received

    return Trial.against(lambda: expected, [send if group.rank() == op.sender else receive], tolerance=0)
