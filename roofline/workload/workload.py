"""One scenario of traffic: how long requests are, and how they arrive."""

import msgspec

from ...catalog.errors import InputError
from ..options import (
    MAX_BURST,
    MAX_CLIENTS,
    MAX_CONVERSATIONS,
    MAX_RATE,
    MAX_REQUESTS,
    MAX_TOKENS,
    Bounds,
    check_bounds,
)
from .lengths import Lengths
from .trace import Trace

DEFAULT_INPUT_LEN = 1024
DEFAULT_OUTPUT_LEN = 256

_LENGTH_FIELDS = ("input_len", "input_p95", "input_p99", "output_len", "output_p95", "output_p99")
_BOUNDS: Bounds = {
    **dict.fromkeys(_LENGTH_FIELDS, (1, MAX_TOKENS)),
    **dict.fromkeys(("rate", "peak_rate"), (0.000001, MAX_RATE)),
    **dict.fromkeys(("length_spread", "cache_hit", "cancellations"), (0, 1)),
    **dict.fromkeys(("retries", "growth"), (0, 10)),
    "concurrency": (1, MAX_CLIENTS),
    "requests": (1, MAX_REQUESTS),
    "conversations": (1, MAX_CONVERSATIONS),
    "burst": (0, MAX_BURST),
    "burst_seconds": (0, 3600),
    "burstiness": (0.01, 1000),
    "shared_prefix": (0, MAX_TOKENS),
    "seed": (0, 2**32),
}


class Workload(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Lengths are in tokens, rates in requests a second, and shares between 0 and 1."""

    name: str = "default"
    input_len: int | None = None  # the mean, shared prefix included
    input_p95: int | None = None
    input_p99: int | None = None
    output_len: int | None = None
    output_p95: int | None = None
    output_p99: int | None = None
    length_spread: float = 0.0
    concurrency: int | None = None  # a closed loop: each client sends again when its reply ends
    requests: int | None = None  # a benchmark of just so many, its start included; otherwise the steady state
    rate: float | None = None  # an open loop
    peak_rate: float | None = None
    burstiness: float = 1.0  # the gamma shape of the gaps between requests: 1 is Poisson, less is burstier
    burst: int = 0  # extra requests within `burst_seconds`
    burst_seconds: float = 20.0
    conversations: int | None = None  # open at once, each keeping its cache
    shared_prefix: int = 0
    cache_hit: float = 0.0  # the share of the rest of each prompt that is already cached
    retries: float = 0.0  # extra requests for each one sent
    cancellations: float = 0.0  # the share of replies that are cut off, at any point
    growth: float = 0.0
    trace: Trace | None = None  # supplies the lengths and, unless a rate or concurrency is given, the arrivals
    seed: int = 0

    def __post_init__(self) -> None:
        check_bounds(self, _BOUNDS)
        self._check_arrivals()
        self._check_lengths()

    @property
    def prompts(self) -> Lengths:
        """Of the part that follows the shared prefix."""
        p95, p99 = (length and length - self.shared_prefix for length in (self.input_p95, self.input_p99))
        return Lengths((self.input_len or DEFAULT_INPUT_LEN) - self.shared_prefix, self.length_spread, p95, p99)

    @property
    def replies(self) -> Lengths:
        return Lengths(self.output_len or DEFAULT_OUTPUT_LEN, self.length_spread, self.output_p95, self.output_p99)

    @property
    def mean_input(self) -> float:
        return self.trace.mean_prompt if self.trace else self.prompts.mean + self.shared_prefix

    @property
    def mean_output(self) -> float:
        return self.trace.mean_reply if self.trace else self.replies.mean

    @property
    def mean_length(self) -> int:
        return round(self.mean_input + self.mean_output)

    @property
    def longest(self) -> int:
        """Prompt plus reply."""
        return self.trace.longest if self.trace else self.shared_prefix + self.prompts.longest + self.replies.longest

    @property
    def usual_rate(self) -> float | None:
        """The rate that is paid for, growth and retries included. None in a closed loop."""
        rate = self.rate or self.peak_rate or (self.trace.rate if self.trace and not self.concurrency else None)
        return rate and rate * (1 + self.growth) * (1 + self.retries)

    @property
    def design_rate(self) -> float | None:
        """The rate that the fleet must carry: the peak. A trace has its own."""
        if not self.usual_rate:
            return None
        if self.peak_rate:
            return self.usual_rate * self.peak_rate / (self.rate or self.peak_rate)
        return self.usual_rate * (self.trace.peak_to_mean if self.trace else 1)

    @property
    def clients(self) -> int:
        """In a closed loop."""
        return round((self.concurrency or self.conversations or 1) * (1 + self.growth))

    def _check_arrivals(self) -> None:
        if self.concurrency and (self.rate or self.peak_rate):
            raise InputError("Give a rate or a concurrency, not both. Beside a rate, open chats are --conversations.")
        if self.rate and self.peak_rate and self.peak_rate < self.rate:
            raise InputError(f"The peak rate, {self.peak_rate:g}, is below the usual rate, {self.rate:g}.")
        if self.trace and not (self.usual_rate or self.concurrency):
            raise InputError(f"{self.trace.name} does not say when requests arrived: add --rate or --concurrency.")
        if not self.usual_rate and self.clients > MAX_CLIENTS:
            raise InputError(
                f"That is {self.clients:,} clients at once, and the limit is {MAX_CLIENTS:,}. Give --rate."
            )
        if not self.usual_rate and (self.burst or self.retries or self.burstiness != 1):
            raise InputError("Bursts and retries add to a rate of arrivals: give --rate too.")

    def _check_lengths(self) -> None:
        if self.trace and (self.length_spread or any(getattr(self, name) for name in _LENGTH_FIELDS)):
            raise InputError(f"The lengths come from {self.trace.name}: leave out the input and output lengths.")
        if self.shared_prefix >= self.mean_input:
            raise InputError(f"The shared prefix is part of the prompt, so it must be under {self.mean_input:,.0f}.")
        if not self.trace:
            self.prompts.check("input")
            self.replies.check("output")
