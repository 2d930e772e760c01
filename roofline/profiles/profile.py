"""The profile: a device and every raw measurement of it. Efficiency is derived on load, never stored."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec

from ..operations import Operation

FORMAT_VERSION = 1

Source = Literal["probed", "published"]
Timing = Literal["burst", "sustained"]
Throttle = Literal["application clocks", "power cap", "hardware slowdown", "thermal", "power brake"]
SkipCause = Literal[
    "unsupported", "out of memory", "cache hit", "wrong result", "failed", "crashed", "hung", "interrupted"
]
FAILURES: tuple[SkipCause, ...] = ("failed", "crashed", "hung")  # of the kernel, rather than of the run around it
Positive = Annotated[float, msgspec.Meta(gt=0)]


class Device(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The device that was measured. Any fact that the driver would not give is None."""

    name: str
    kind: Literal["cuda", "cpu"] = "cuda"
    gpu_id: str | None = None  # in the catalog, if it is there
    uuid: str | None = None
    host: str | None = None
    compute_capability: tuple[int, int] | None = None
    sm_count: int | None = None
    l2_bytes: int | None = None
    memory_bytes: int | None = None  # as CUDA offers it
    pin_bandwidth: Positive | None = None  # bytes a second, from bus width and memory clock
    ecc: bool | None = None
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    max_sm_mhz: int | None = None
    max_memory_mhz: int | None = None
    pcie_generation: int | None = None
    pcie_width: int | None = None
    max_pcie_generation: int | None = None
    max_pcie_width: int | None = None
    other_processes: int | None = None
    versions: dict[str, str] = msgspec.field(default_factory=dict)


class Telemetry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The card's state while an operation ran."""

    sm_mhz: int | None = None
    memory_mhz: int | None = None
    power_w: float | None = None
    temperature_c: int | None = None
    throttle: tuple[Throttle, ...] = ()


class Measurement(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    op: Operation
    impl: str
    seconds: Positive  # the median
    source: Source
    timing: Timing | None = None
    spread: float | None = None  # interquartile range over the median
    joules: float | None = None
    telemetry: Telemetry | None = None
    method: int = 1  # rises when a probe comes to time this kernel otherwise, so that only like is held against like


class Skip(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An operation that has no timing, and the reason."""

    op: Operation
    impl: str
    reason: str
    cause: SkipCause


class Tuning(msgspec.Struct, frozen=True, kw_only=True):
    """Where the launch settings of roofcast's own kernels came from."""

    source: Literal["measured table", "untuned table", "tuned", "briefly tuned", "partly tuned"]
    settings: dict[str, dict[str, int]] = msgspec.field(default_factory=dict)  # those that replaced a table's entry


class Attempt(msgspec.Struct, frozen=True):
    op: Operation
    impl: str


class Run(msgspec.Struct, kw_only=True):
    """How a probe was asked to run and how far it got, which is what resuming needs."""

    quick: bool
    probes: list[str]
    finished: bool = False
    seconds: float = 0.0
    tuning: Tuning | None = None
    attempt: Attempt | None = None  # under way when this was saved


class Profile(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    created: datetime
    device: Device
    run: Run | None = None  # None when every timing was made elsewhere
    measurements: list[Measurement] = msgspec.field(default_factory=list)
    skips: list[Skip] = msgspec.field(default_factory=list)
    warnings: list[str] = msgspec.field(default_factory=list)
    credits: list[str] = msgspec.field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return bool(self.measurements) and (self.run is None or self.run.finished)

    @property
    def tuned_settings(self) -> dict[str, dict[str, int]]:
        return self.run.tuning.settings if self.run and self.run.tuning else {}
