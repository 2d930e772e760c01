"""One scenario of traffic: how long requests are, and how they arrive."""

import math
from typing import Annotated

import numpy as np
from msgspec.structs import replace

from ...catalog.errors import InputError
from ..options import Amount, Count, File, Options, Seconds
from .lengths import Lengths
from .limits import MAX_BURST, MAX_CLIENTS, MAX_CONVERSATIONS, MAX_RATE, MAX_REQUESTS, MAX_TOKENS, MAX_TURNS, MIN_RATE
from .observed import Observed
from .trace import Trace

DEFAULT_INPUT_LEN = 1024
DEFAULT_OUTPUT_LEN = 256

LENGTH_FIELDS = ("input_len", "input_p95", "input_p99", "output_len", "output_p95", "output_p99", "length_spread")

_SAMPLED = 20_000
_SLOW_OUTPUT_SECONDS, _SLOW_INPUT_SECONDS, _CHANCE_ARRIVALS = 0.15, 0.001, 4


def _tokens(*flags: str, help: str, least: int = 1) -> Count:
    return Count(*flags, help=help, least=least, most=MAX_TOKENS)


def _rate(*flags: str, help: str) -> Amount:
    return Amount(*flags, help=help, least=MIN_RATE, most=MAX_RATE)


class Workload(Options, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One scenario of traffic. Lengths are in tokens, rates in requests a second, and shares between 0 and 1."""

    name: str = "default"
    input_len: Annotated[
        int | None, _tokens("--input-len", "--random-input-len", help="Mean prompt tokens; 1,024 by default.")
    ] = None
    input_p95: Annotated[int | None, _tokens("--input-p95", help="95th percentile of prompt tokens.")] = None
    input_p99: Annotated[int | None, _tokens("--input-p99", help="99th percentile of prompt tokens.")] = None
    output_len: Annotated[
        int | None, _tokens("--output-len", "--random-output-len", help="Mean reply tokens; 256 by default.")
    ] = None
    output_p95: Annotated[int | None, _tokens("--output-p95", help="95th percentile of reply tokens.")] = None
    output_p99: Annotated[int | None, _tokens("--output-p99", help="99th percentile of reply tokens.")] = None
    length_spread: Annotated[
        float, Amount("--length-spread", help="0.1 draws lengths within 10% of the mean.", most=1)
    ] = 0.0
    concurrency: Annotated[
        int | None,
        Count("--concurrency", "--max-concurrency", help="Clients in a closed loop.", most=MAX_CLIENTS),
    ] = None
    # A benchmark includes its start; otherwise the steady state is scored.
    requests: Annotated[
        int | None,
        Count("--requests", "--num-prompts", help="Forecast a benchmark of N requests.", most=MAX_REQUESTS),
    ] = None
    rate: Annotated[float | None, _rate("--rate", "--request-rate", help="Requests a second to plan for.")] = None
    peak_rate: Annotated[float | None, _rate("--peak-rate", help="The rate that the fleet must carry.")] = None
    # The gamma shape of the gaps between requests.
    burstiness: Annotated[
        float, Amount("--burstiness", help="1 is Poisson; less is burstier.", least=0.01, most=1000)
    ] = 1.0
    burst: Annotated[int, Count("--burst", help="Extra requests in one burst.", least=0, most=MAX_BURST)] = 0
    burst_seconds: Annotated[float, Amount("--burst-seconds", help="Burst length; 20 by default.", most=3600)] = 20.0
    conversations: Annotated[
        int | None,
        Count("--conversations", help="Open chats whose cache must be kept.", most=MAX_CONVERSATIONS),
    ] = None
    shared_prefix: Annotated[
        int,
        _tokens(
            "--shared-prefix",
            help="Leading tokens common to all prompts: part of --input-len, or before a chat's turns.",
            least=0,
        ),
    ] = 0
    cache_hit: Annotated[
        float, Amount("--cache-hit", help="Share of the rest of a prompt that could be reused, as in a chat.", most=1)
    ] = 0.0
    turns: Annotated[
        int, Count("--turns", help="Requests in a chat. Each adds --input-len tokens to all before it.", most=MAX_TURNS)
    ] = 1
    think_time: Annotated[
        float, Seconds("--think-time", help="Mean pause between a reply and the user's next request.", least=0)
    ] = 0.0
    retries: Annotated[float, Amount("--retries", help="Extra requests for each one sent: 0.1 is 10%.", most=10)] = 0.0
    cancellations: Annotated[float, Amount("--cancellations", help="Share of replies that are cut off.", most=1)] = 0.0
    growth: Annotated[float, Amount("--growth", help="Expected growth in traffic: 0.3 is 30%.", most=10)] = 0.0
    # It supplies the lengths and, unless a rate or concurrency is given, the arrivals.
    trace: Annotated[
        Trace | None, File("--trace", help="A request log: CSV, JSON, Parquet or xlsx, or - for standard input.")
    ] = None
    seed: Annotated[int, Count("--seed", help="Seed of the simulated traffic.", least=0, most=2**32)] = 0
    origin: tuple[str, ...] = ()  # sentences on where these figures were read
    observed: Observed | None = None  # of the server whose metrics they were read from

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_arrivals()
        self._check_lengths()

    @property
    def prompts(self) -> Lengths:
        """The lengths of what a request adds. In a chat, the shared prefix comes once, before the stated turns."""
        prefix = self.shared_prefix if self.turns == 1 else 0
        p95, p99 = (length and length - prefix for length in (self.input_p95, self.input_p99))
        return Lengths((self.input_len or DEFAULT_INPUT_LEN) - prefix, self.length_spread, p95, p99)

    @property
    def replies(self) -> Lengths:
        return Lengths(self.output_len or DEFAULT_OUTPUT_LEN, self.length_spread, self.output_p95, self.output_p99)

    @property
    def mean_input(self) -> float:
        """The mean length of a whole prompt, a chat's earlier turns included."""
        if self.trace:
            return self.trace.mean_prompt
        return self.shared_prefix + self.prompts.mean + (self.turns - 1) / 2 * self.mean_turn

    @property
    def mean_turn(self) -> float:
        """The mean number of tokens that one turn adds to its chat."""
        return self.prompts.mean + self.replies.mean

    @property
    def mean_output(self) -> float:
        return self.trace.mean_reply if self.trace else self.replies.mean

    @property
    def mean_length(self) -> int:
        return round(self.mean_input + self.mean_output)

    @property
    def longest(self) -> int:
        """The longest prompt plus reply. Not every turn of a chat is long, so their excesses add in quadrature."""
        if self.trace:
            return self.trace.longest
        excess = self.prompts.longest + self.replies.longest - self.mean_turn
        return round(self.shared_prefix + self.turns * self.mean_turn + math.sqrt(self.turns) * excess)

    def share_longer_than(self, tokens: int) -> float:
        """The share of requests whose prompt and reply together are longer, counting each turn of a chat."""
        if self.longest <= tokens:
            return 0.0
        if self.trace:
            return float((self.trace.prompts + self.trace.replies > tokens).mean())
        random, chats = np.random.default_rng(0), math.ceil(_SAMPLED / self.turns)
        quantiles = (np.arange(chats * self.turns) + 0.5) / (chats * self.turns)
        turns = self.prompts.at(random.permutation(quantiles)) + self.replies.at(random.permutation(quantiles))
        return float((self.shared_prefix + turns.reshape(chats, -1).cumsum(axis=1) > tokens).mean())

    @property
    def reusable_share(self) -> float:
        """The share of prompt tokens that would hit a prefix cache that never evicts."""
        own = self.mean_input - self.shared_prefix
        earlier = self.cache_hit * own if self.turns == 1 else own - self.prompts.mean
        return max((self.shared_prefix + earlier) / self.mean_input, self.trace.reusable_share if self.trace else 0)

    @property
    def follows_ids(self) -> bool:
        """Whether the ids in its log say what requests share. A given `cache_hit` overrules them."""
        return bool(self.trace and self.trace.prefixes and not self.cache_hit)

    @property
    def has_chats(self) -> bool:
        """Whether a request can reuse what only one replica has."""
        return bool(self.turns > 1 or self.cache_hit or (self.trace and self.trace.reusable_share))

    @property
    def is_varied(self) -> bool:
        """Whether the requests or the pauses between them are random."""
        lengths = (self.length_spread, self.input_p95, self.input_p99, self.output_p95, self.output_p99)
        return bool(self.trace or any(lengths) or self.cancellations or self.think_time)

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
        """The number of clients in a closed loop, growth included."""
        return round((self.concurrency or self.conversations or 1) * (1 + self.growth))

    def most_in_flight(self, headroom: float) -> int:
        """A generous bound on the requests that are under way at once, by Little's law for a slow server."""
        if not self.design_rate:
            return self.clients
        seconds = _SLOW_OUTPUT_SECONDS * self.mean_output + _SLOW_INPUT_SECONDS * self.mean_input
        return math.ceil(headroom * self.design_rate * seconds) + self.burst + _CHANCE_ARRIVALS

    def as_closed_loop(self, clients: int, **changes: object) -> "Workload":
        """A workload of the same requests, sent without end by so many clients."""
        no_arrivals = {"rate": None, "peak_rate": None, "burst": 0, "burstiness": 1.0, "retries": 0.0, "growth": 0.0}
        return replace(self, **no_arrivals, requests=None, concurrency=clients, **changes)

    def as_observed(self) -> "Workload":
        """The load that its server was under. One with a queue is a closed loop of all the requests that it held."""
        seen = self.observed
        assert seen
        if seen.is_saturated or not seen.rate:
            return self.as_closed_loop(min(max(1, round((seen.running or 0) + (seen.waiting or 0))), MAX_CLIENTS))
        return replace(self.as_closed_loop(1), concurrency=None, rate=seen.rate)

    def scaled(self, times: float) -> "Workload":
        """An open loop with so many times the traffic, and its peak in proportion."""

        def rate(old: float) -> float:
            return min(max(times * old, MIN_RATE), MAX_RATE)

        return replace(
            self,
            rate=rate(self.rate or self.peak_rate or (self.trace and self.trace.rate) or 0),
            peak_rate=self.peak_rate and rate(self.peak_rate),
            burst=min(round(times * self.burst), MAX_BURST),
            conversations=self.conversations and min(math.ceil(times * self.conversations), MAX_CONVERSATIONS),
        )

    def _check_arrivals(self) -> None:
        if self.concurrency and (self.rate or self.peak_rate):
            raise InputError("Give a rate or a concurrency, not both. With a rate, --conversations counts open chats.")
        if self.rate and self.peak_rate and self.peak_rate < self.rate:
            raise InputError(f"The peak rate, {self.peak_rate:g}, is below the average rate, {self.rate:g}.")
        if self.trace and not (self.usual_rate or self.concurrency):
            raise InputError(f"{self.trace.name} does not say when requests arrived: add --rate or --concurrency.")
        if not self.usual_rate and self.clients > MAX_CLIENTS:
            raise InputError(f"{self.clients:,} clients are too many: the limit is {MAX_CLIENTS:,}. Give --rate.")
        if not self.usual_rate and (self.burst or self.retries or self.burstiness != 1):
            raise InputError("Bursts and retries add to a rate of arrivals: give --rate too.")

    def _check_lengths(self) -> None:
        if self.trace and any(getattr(self, name) for name in LENGTH_FIELDS):
            raise InputError(f"The lengths come from {self.trace.name}: leave out the input and output lengths.")
        if self.turns > 1 and (self.trace or self.cache_hit):
            raise InputError("--turns works out what each prompt can reuse: leave out --trace and --cache-hit.")
        prompt = self.trace.mean_prompt if self.trace else self.input_len or DEFAULT_INPUT_LEN
        if self.turns == 1 and self.shared_prefix >= prompt:
            raise InputError(f"The shared prefix is part of the prompt, so it must be under {prompt:,.0f}.")
        if not self.trace:
            self.prompts.check("input")
            self.replies.check("output")
