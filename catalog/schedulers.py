"""How each engine schedules, what it adds to its kernels' time, and how far forecasts made with these are off."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal

import msgspec
from packaging.version import Version

from .engines import Engine

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Factor = Annotated[float, msgspec.Meta(ge=0.1, le=10)]
Ratios = tuple[float, float]
Basis = Literal["dense", "moe", "datasheet"]


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    chunks: bool  # a prompt may be split over steps
    mixes: bool  # prompts share steps with decodes, rather than stalling them
    preempts: bool  # admits on the prompt alone and evicts when full, rather than reserving the whole reply
    overlaps: bool  # the host prepares a step while the device runs the one before


class Overheads(msgspec.Struct, frozen=True, kw_only=True):
    """schedulers.toml explains each. The defaults are an engine that costs nothing."""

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


class ErrorRange(msgspec.Struct, frozen=True):
    """The ratios of measured to forecast mean between which most benchmarks fell."""

    ttft: Ratios
    tpot: Ratios
    throughput: Ratios

    def widened(self, factor: float) -> "ErrorRange":
        return ErrorRange(*((low / factor, high * factor) for low, high in msgspec.structs.astuple(self)))


@cache
def _facts() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("schedulers.toml").read_text(encoding="utf-8"))


def find_policy(engine: Engine) -> Policy:
    facts = dict(_facts()[engine.name]["policy"])
    overlaps = engine.version.release >= Version(facts.pop("overlaps_since")).release
    return Policy(overlaps=overlaps, **facts)


def find_overheads(engine: Engine) -> Overheads:
    return msgspec.convert(_facts()["overheads"] | _facts()[engine.name].get("overheads", {}), Overheads)


def find_error_range(basis: Basis, borrowed: bool) -> ErrorRange:
    measured = msgspec.convert(_facts()["error"][basis], ErrorRange)
    return measured.widened(_facts()["error"]["borrowed"]) if borrowed else measured
