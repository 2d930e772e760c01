"""Values that no real device or timing could have, which a damaged or mistyped file might."""

import msgspec

from ..operations import Collective, GatedDelta, Moe, PrefillAttention
from .profile import Device, Measurement

_LARGEST_DIMENSION = 2**44
_MOST_EXPERTS, _MOST_SKEW, _MOST_LANES = 2**16, 4, 64
_SECONDS = (1e-9, 1e4)
_MAY_BE_ZERO = ("rope_dim", "sender", "receiver")


def device_problem(device: Device) -> str | None:
    for field in ("memory_bytes", "l2_bytes", "sm_count", "power_limit_w", "pcie_width", "max_pcie_generation"):
        most = _MOST_LANES if "pcie" in field else _LARGEST_DIMENSION
        if not 0 <= (value := getattr(device, field) or 0) <= most:
            return f"the device's {field} cannot be {value:,}."
    return None


def measurement_problem(measurement: Measurement) -> str | None:
    """Why no device could have made this measurement, if that is so."""
    op = measurement.op
    for field, value in msgspec.structs.asdict(op).items():
        least = 0 if field in _MAY_BE_ZERO or (field == "context" and isinstance(op, PrefillAttention)) else 1
        if type(value) is int and not least <= value <= _LARGEST_DIMENSION:
            return f"{field} is {value:,}, but must be from {least} to 2^44."
    if isinstance(op, Moe) and not (op.top_k <= op.experts <= _MOST_EXPERTS and 0 <= op.skew <= _MOST_SKEW):
        return "top_k must not exceed experts, nor experts 65,536, and skew must be from 0 to 4."
    if isinstance(op, GatedDelta) and op.key_heads > op.value_heads:
        return "key_heads must not exceed value_heads."
    if isinstance(op, Collective) and op.gpus < 2:
        return f"an {op.name.replace('_', '-')} needs 2 or more gpus."
    if not _SECONDS[0] <= measurement.seconds <= _SECONDS[1]:
        return f"the time is {measurement.seconds * 1e6:g} us, but must be from a nanosecond to a few hours."
    if min(measurement.joules or 0, measurement.spread or 0) < 0:
        return "joules and spread cannot be negative."
    return None
