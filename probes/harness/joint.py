"""Cases that the workers of several ranks measure together: NCCL on cards, gloo on CPUs."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from ...catalog.files import MIB
from ...roofline.operations import Joint
from ...roofline.profiles.profile import Measurement, Skip
from .bench import Bench, Scale
from .case import Trial
from .measure import Rig, significant
from .ranks import Rank, shared_store

SIZES: dict[Scale, tuple[int, ...]] = {
    "full": tuple(4**power for power in range(6, 15)),  # 4 KiB to 256 MiB
    "quick": tuple(16**power for power in range(3, 8)),
    "cpu": (4096, 65536, MIB),
}

# Every rank must make the same calls, so these are counts rather than durations.
_ROUNDS = 5
_ROUND_BYTES = 256 * MIB
_MOST_LAPS = 32


@dataclass(frozen=True)
class JointCase:
    op: Joint
    ranks: int  # each run of so many neighbouring ranks is a group
    prepare: Callable[[Bench, ProcessGroup], Trial | None]  # None for a rank that only waits
    trips: int = 1  # how often a call does `op`


def backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def group_sizes(rank: Rank) -> list[int]:
    return sorted({size for size in (2, 4, 8, 16, 32, 64, rank.world) if rank.world % size == 0})


def shared_out(rank: Rank, scale: Scale) -> list[tuple[int, int]]:
    """Each message size, cut to an equal and aligned share for each of a group, with that group's size."""
    return [(size - size % (16 * gpus), gpus) for gpus in group_sizes(rank) for size in SIZES[scale]]


def message(size: int, rank: int, bench: Bench) -> Tensor:
    """`size` bytes that any rank can make for any other. Whole numbers from -4 to 4, so that sums are exact."""
    period = (torch.arange(1021, device=bench.device) * (2 * rank + 3) + rank) % 1021 % 9 - 4
    return period.bfloat16().repeat(size // 2 // len(period) + 1)[: size // 2]


def join(rig: Rig, rank: Rank, patience: float) -> None:
    rig.release()
    device = rig.bench.device
    distributed.init_process_group(
        backend(device),
        store=shared_store(patience),
        rank=rank.index,
        world_size=rank.world,
        timeout=timedelta(seconds=2 * patience),  # the parent's deadline comes first
        device_id=device if device.type == "cuda" else None,
    )


def leave(rig: Rig) -> None:
    """No worker may be stopped while another still needs it."""
    distributed.barrier()


def measure_jointly(rig: Rig, case: JointCase) -> Measurement | Skip:
    device, group = rig.bench.device, _group(case.ranks)
    trial = case.prepare(rig.bench, group)
    wrong = Skip(op=case.op, impl=backend(device), cause="wrong result", reason="a rank received what was not sent")

    def most(*values: float, among: ProcessGroup | None = None) -> list[float]:
        """The greatest over the ranks, so that they agree."""
        tensor = torch.tensor(values, dtype=torch.float64, device=device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX, among)
        return tensor.tolist()

    if most(trial is not None and trial.error() > trial.tolerance)[0]:
        return wrong
    seconds, spread, telemetry, is_wrong = 0.0, 0.0, None, False
    if trial:
        loop = rig.timer.loop(trial.calls, laps=min(max(_ROUND_BYTES // case.op.bytes, 1), _MOST_LAPS))
        trial.reset(loop.output())
        with rig.sensors.watch() as watch:
            timed = loop.run(_ROUNDS)
        seconds, spread, telemetry = timed.seconds / case.trips, timed.spread, watch.telemetry
        is_wrong = trial.error_of(loop.output()) > trial.tolerance
    seconds, spread = most(seconds, spread, among=group)
    if most(is_wrong)[0]:
        return wrong
    return Measurement(
        op=case.op,
        impl=backend(device),
        seconds=significant(seconds),
        source="probed",
        timing="burst",
        spread=round(spread, 4),
        telemetry=telemetry,
    )


@cache
def _group(ranks: int) -> ProcessGroup:
    group: ProcessGroup = distributed.new_subgroups(ranks)[0]  # type: ignore[no-untyped-call]
    return group
