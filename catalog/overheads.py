"""What an engine adds to its kernels' time, and how far forecasts made with that are off."""

from typing import Annotated, Literal

import msgspec

from .files import read_data

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Factor = Annotated[float, msgspec.Meta(ge=0.1, le=10)]
Ratios = tuple[float, float]
Basis = Literal["dense", "moe", "datasheet"]


class Overheads(msgspec.Struct, frozen=True, kw_only=True):
    """overheads.toml and engines.toml explain each. The defaults are an engine that costs nothing."""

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
    scan_factor: Factor = 1.0


class ErrorRange(msgspec.Struct, frozen=True):
    """The ratios of measured to forecast mean between which most benchmarks fell."""

    ttft: Ratios
    tpot: Ratios
    throughput: Ratios

    def widened(self, factor: float) -> "ErrorRange":
        return ErrorRange(*((low / factor, high * factor) for low, high in msgspec.structs.astuple(self)))


def common_overheads() -> dict[str, float]:
    overheads: dict[str, float] = read_data("overheads.toml")["overheads"]
    return overheads


def find_error_range(basis: Basis, borrowed: bool) -> ErrorRange:
    errors = read_data("overheads.toml")["error"]
    measured = msgspec.convert(errors[basis], ErrorRange)
    return measured.widened(errors["borrowed"]) if borrowed else measured
