"""The roofline itself: the least time that an operation can take on a card's peaks."""

from collections.abc import Sequence

from msgspec.structs import replace

from ...catalog.dtypes import MATH_UNIT, MathUnit
from ...catalog.files import GIB
from ...catalog.gpus import Gpu, load_gpus, match_slice, slug
from .. import operations as ops
from ..operations import Operation
from .profile import Device, Measurement, Profile

_STREAMS = (ops.Read, ops.Write, ops.Copy, ops.Triad)


def ideal_times(op: Operation, gpu: Gpu) -> tuple[float, float]:
    """Seconds to move the operation's bytes, and seconds to do its arithmetic."""
    if isinstance(op, ops.Collective):
        return op.link_bytes / gpu.bandwidth_among(op.gpus), 0.0
    if isinstance(op, ops.PeerCopy):
        return op.bytes / gpu.link_bandwidth, 0.0
    if isinstance(op, ops.HostToDevice | ops.DeviceToHost):
        return op.bytes / gpu.pcie_bandwidth, 0.0
    # Attention's dtype is only how the cache is stored.
    return op.traffic / gpu.bandwidth, op.flops / gpu.peak(op.dtype if isinstance(op, ops.Gemm | ops.Moe) else "bf16")


def ideal_seconds(op: Operation, gpu: Gpu) -> float:
    return max(ideal_times(op, gpu))


def datasheet_of(device: Device) -> Gpu | None:
    return load_gpus().get(device.gpu_id or "") or match_slice(device.name, device.sm_count, device.memory_bytes)


def pin_bandwidth(device: Device) -> float | None:
    datasheet = datasheet_of(device)
    return device.pin_bandwidth or (datasheet.bandwidth if datasheet else None)


def hardware_of(profile: Profile) -> Gpu:
    """The datasheet with the memory that was really there. A device without one has its best rates as peaks.

    A rate that such a profile does not show is missing from `peaks`, or is a `bandwidth` of 0.
    """
    device = profile.device
    if datasheet := datasheet_of(device):
        datasheet = datasheet.installed(link=None, ecc=device.ecc)
        return replace(datasheet, memory_bytes=device.memory_bytes or datasheet.memory_bytes)
    pins = device.pin_bandwidth or float("inf")
    rows = [row for row in profile.measurements if not ops.is_cache_hit(row.op, row.seconds, pins)]
    measured = Gpu(
        id="cpu" if device.kind == "cpu" else slug(device.name),
        name=device.name,
        names=(device.name,),
        compute_capability=device.compute_capability,
        sm_count=device.sm_count,
        l2_bytes=device.l2_bytes,
        marketing_gb=round((device.memory_bytes or 0) / GIB),
        memory_bytes=device.memory_bytes or 0,
        bandwidth=_best_bandwidth(rows),
        peaks=_best_rates(rows),
        tdp_w=device.power_limit_w,
    )
    return replace(
        measured,
        pcie_generation=device.max_pcie_generation or measured.pcie_generation,
        pcie_width=device.pcie_width or measured.pcie_width,
    )


def _best_bandwidth(rows: Sequence[Measurement]) -> float:
    """The best bandwidth measured on the largest buffers. A cache may have served the smaller ones."""
    moving = [row for row in rows if isinstance(row.op, _STREAMS)]
    moving = moving or [row for row in rows if row.op.flops]
    large = max((row.op.traffic for row in moving), default=0) / 4
    return max((row.op.traffic / row.seconds for row in moving if row.op.traffic >= large), default=0.0)


def _best_rates(rows: Sequence[Measurement]) -> dict[MathUnit, float]:
    rates: dict[MathUnit, float] = {}
    for row in rows:
        if isinstance(row.op, ops.Gemm):
            unit = MATH_UNIT[row.op.dtype]
            rates[unit] = max(rates.get(unit, 0.0), row.op.flops / row.seconds)
    if "fp32" in rates:  # a CPU with no 16-bit arithmetic widens its operands
        rates.setdefault("bf16", rates["fp32"])
    return rates
