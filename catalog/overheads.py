"""What an engine adds to its kernels' time, and how far forecasts made with that are off."""

from collections.abc import Iterable
from functools import reduce
from typing import Annotated, Literal

import msgspec

from .files import read_data

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Factor = Annotated[float, msgspec.Meta(ge=0.1, le=10)]
Ratios = tuple[float, float]
ErrorSource = Literal["borrowed", "moe", "pcie", "saturated", "unusual", "technique"]


class Overheads(msgspec.Struct, frozen=True, kw_only=True):
    """What an engine adds to its kernels' time. overheads.toml explains each field; the defaults add nothing."""

    step_ms: Amount = 0.0
    sequence_us: Amount = 0.0
    peer_us: Amount = 0.0
    launch_us: Amount = 0.0
    request_ms: Amount = 0.0
    kernel_factor: Factor = 1.0
    fp8_factor: Factor = 1.0
    prefill_factor: Factor = 1.0
    moe_prefill_factor: Factor = 1.0
    routing_skew: Amount = 0.7
    delay_ms: Amount = 0.0
    pcie_us: Amount = 0.0
    routing_us: Amount = 0.0
    routing_launch_us: Amount = 0.0
    launch_overlap_share: Factor = 1.0
    pipeline_bubble: Amount = 0.0
    attention_prefill_factor: Factor = 1.0
    experts_factor: Factor = 1.0
    int4_experts_factor: Factor = 1.0
    compile_s: Amount = 0.0
    draft_us: Amount = 0.0
    verify_ms: Amount = 0.0
    speculating_launch_us: Amount = 0.0
    lockstep_us: Amount = 0.0
    ranks_prefill_factor: Factor = 1.0
    handover_ms: Amount = 0.0
    unpack_clocks: Amount = 0.0
    multiply_clocks: Amount = 0.0
    small_kernel_factor: Factor = 1.0


class ErrorRange(msgspec.Struct, frozen=True):
    """The ratios of measured to forecast mean between which most benchmarks fell."""

    ttft: Ratios
    tpot: Ratios
    throughput: Ratios

    def widened(self, by: "ErrorRange") -> "ErrorRange":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(by), strict=True)
        return ErrorRange(*((low * lower, high * higher) for (low, high), (lower, higher) in pairs))


def shipped_overheads(engine: str) -> Overheads:
    data = read_data("overheads.toml")
    return msgspec.convert(data["overheads"] | data["engines"].get(engine, {}), Overheads)


def error_range(causes: Iterable[ErrorSource]) -> ErrorRange:
    errors = read_data("overheads.toml")["error"]
    return reduce(ErrorRange.widened, (msgspec.convert(errors[name], ErrorRange) for name in ("usual", *causes)))


def datasheet_error_range() -> ErrorRange:
    return msgspec.convert(read_data("overheads.toml")["error"]["datasheet"], ErrorRange)
