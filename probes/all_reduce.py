"""All-reduce by message size, among the processes that torchrun started: NCCL on cards, gloo on CPUs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch
from torch import distributed

from ..catalog.files import MIB
from ..roofline.operations import AllReduce
from ..roofline.profile import Measurement, Skip
from .harness.bench import Scale
from .harness.case import relative_error
from .harness.measure import Rig, describe_error

SIZES: dict[Scale, tuple[int, ...]] = {
    "full": tuple(4**power for power in range(6, 15)),  # 4 KiB to 256 MiB
    "quick": tuple(16**power for power in range(3, 8)),
    "cpu": (4096, 65536, MIB),
}
PATIENCE = timedelta(seconds=120)  # with a rank that has gone silent

# Every rank must make the same calls, so these are counts rather than durations.
_ROUNDS = 5
_ROUND_BYTES = 256 * MIB
_MOST_LAPS = 32
_TOLERANCE = 0.05  # each partial sum is rounded to 16 bits


@dataclass(frozen=True)
class Rank:
    """This process's place in a torchrun job."""

    index: int
    local: int  # on its own host
    world: int

    @classmethod
    def from_environment(cls) -> "Rank | None":
        values = [os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
        return cls(*map(int, values)) if all(map(str.isdecimal, values)) else None


def measure_all_reduce(rig: Rig, scale: Scale, rank: Rank) -> Iterator[Measurement | Skip]:
    """In groups of 2, 4, 8 ... neighbouring ranks, and among all. If a rank is lost, the sizes left are skips."""
    device = rig.bench.device
    impl = "nccl" if device.type == "cuda" else "gloo"
    groups = sorted({size for size in (2, 4, 8, 16, 32, 64, rank.world) if rank.world % size == 0})
    pending = [AllReduce("bf16", size, gpus) for gpus in groups for size in SIZES[scale]]
    try:
        distributed.init_process_group(impl, timeout=PATIENCE, device_id=device if device.type == "cuda" else None)
        for gpus in groups:
            group, _ = distributed.new_subgroups(gpus, timeout=PATIENCE)  # type: ignore[no-untyped-call]
            while pending and pending[0].gpus == gpus:
                yield _measure(rig, pending[0], impl, group)
                del pending[0]
        rig.release()  # NCCL cannot shut down while a graph holds its kernels
        distributed.destroy_process_group()
    except (RuntimeError, ValueError) as error:
        reason = f"lost touch with the other ranks ({describe_error(error)})"
        yield from (Skip(op=op, impl=impl, cause="failed", reason=reason) for op in pending)


def _measure(rig: Rig, op: AllReduce, impl: str, group: distributed.ProcessGroup) -> Measurement | Skip:
    device = rig.bench.device
    pattern = torch.arange(op.bytes // 2, device=device).remainder_(7).add_(1).bfloat16()
    tensor = pattern * (distributed.get_rank(group) + 1)
    call = partial(distributed.all_reduce, tensor, group=group)
    call()
    worst = torch.tensor(relative_error(tensor, pattern.float() * op.gpus * (op.gpus + 1) / 2), device=device)
    distributed.all_reduce(worst, distributed.ReduceOp.MAX)  # so that all ranks agree on whether to go on
    if worst > _TOLERANCE:
        return Skip(op=op, impl=impl, cause="wrong result", reason=f"off by {float(worst):.1%}")
    loop = rig.timer.loop([call], laps=min(max(_ROUND_BYTES // op.bytes, 1), _MOST_LAPS))
    with rig.sensors.watch() as watch:
        timed = loop.run(_ROUNDS)
    return Measurement(
        op=op,
        impl=impl,
        seconds=timed.seconds,
        source="probed",
        timing="burst",
        spread=timed.spread,
        telemetry=watch.telemetry,
    )
