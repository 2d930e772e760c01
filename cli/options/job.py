"""The options that describe an engine's set-up, traffic, targets and prices."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
import typer

from ...catalog.dtypes import Dtype
from ...catalog.errors import InputError
from ...roofline.options import (
    MAX_BURST,
    MAX_CLIENTS,
    MAX_CONVERSATIONS,
    MAX_MILLISECONDS,
    MAX_PRICE,
    MAX_RATE,
    MAX_REPLICAS,
    MAX_REQUESTS,
    MAX_TOKENS,
)
from .common import amount, choice, count

_MILLISECONDS = {"": 1, "us": 0.001, "ms": 1, "s": 1000, "sec": 1000, "m": 60_000, "min": 60_000}


def given_fields(struct: type[msgspec.Struct], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given and that are fields of `struct`, whose own defaults stand for the rest."""
    return {name: options[name] for name in struct.__struct_fields__ if options.get(name) is not None}


def parse_prices(text: str) -> tuple[float, ...]:
    try:
        return tuple(float(price.strip(" $€£")) for price in text.split(","))
    except ValueError:
        raise InputError(f"--price {text!r} is not a number, or a list such as 2.50,0.90.") from None


def parse_precisions(text: str) -> tuple[Dtype, ...]:
    known = {dtype: dtype for dtype in get_args(Dtype)}
    try:
        return tuple(dict.fromkeys(known[name.strip().casefold()] for name in text.split(",")))
    except KeyError as error:
        raise InputError(f"--precisions takes a list from {', '.join(known)}, not {error}.") from None


def parse_columns(text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in text.split(",")]
    if not all(name.strip() for _, _, name in pairs):
        raise InputError(f"--trace-columns takes pairs such as input=tokens_sent,output=tokens_got, not {text!r}.")
    return {role.strip().casefold(): name.strip() for role, _, name in pairs}


def _milliseconds(given: str) -> float:
    parts = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", given.casefold())
    value = float(parts[1]) * _MILLISECONDS.get(parts[2], math.nan) if parts else math.nan
    if not 0 < value <= MAX_MILLISECONDS:
        raise typer.BadParameter(f"{given!r} is not a time above 0 and within a day, such as 500, 500ms or 2s.")
    return value


def _target(flag: str, what: str) -> Any:
    return typer.Option(flag, parser=_milliseconds, metavar="TIME", help=f"Target for {what}: 500, 500ms or 2s.")


def _tokens(*flags: str, help: str, least: int = 1) -> Any:
    return count(*flags, help=help, least=least, most=MAX_TOKENS)


def _share(flag: str, help: str, most: float = 1) -> Any:
    return amount(flag, help=help, most=most, zero=True)


def _text(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help)


Count = int | None
Amount = float | None
Word = str | None

Engine = Annotated[
    Word,
    choice(
        "--engine",
        among=("vllm", "sglang", "trtllm"),
        spellings={"tensorrt-llm": "trtllm", "trt-llm": "trtllm"},
        help="The serving engine; vllm unless given.",
    ),
]
EngineVersion = Annotated[Word, _text("--engine-version", "VERSION", "Its version; the newest known unless given.")]
MemoryFraction = Annotated[
    Amount,
    amount(
        "--memory-fraction",
        "--gpu-memory-utilization",
        "--mem-fraction-static",
        help="The engine's memory fraction, in its own meaning.",
        most=1,
    ),
]
MaxModelLen = Annotated[
    Count, _tokens("--max-model-len", "--context-length", help="Longest request; by default, enough for the traffic.")
]
MaxNumSeqs = Annotated[
    Count, count("--max-num-seqs", "--max-running-requests", help="Most requests in a batch.", most=MAX_CLIENTS)
]
MaxNumBatchedTokens = Annotated[
    Count, _tokens("--max-num-batched-tokens", "--chunked-prefill-size", help="Most tokens in a step.")
]

InputLen = Annotated[Count, _tokens("--input-len", "--random-input-len", help="Mean prompt tokens; 1,024 by default.")]
InputP95 = Annotated[Count, _tokens("--input-p95", help="95th percentile of prompt tokens.")]
InputP99 = Annotated[Count, _tokens("--input-p99", help="99th percentile of prompt tokens.")]
OutputLen = Annotated[Count, _tokens("--output-len", "--random-output-len", help="Mean reply tokens; 256 by default.")]
OutputP95 = Annotated[Count, _tokens("--output-p95", help="95th percentile of reply tokens.")]
OutputP99 = Annotated[Count, _tokens("--output-p99", help="99th percentile of reply tokens.")]
LengthSpread = Annotated[Amount, _share("--length-spread", "0.1 draws lengths evenly within 10% of the mean.")]
Concurrency = Annotated[
    Count,
    count("--concurrency", "--max-concurrency", help="Clients that each resend when a reply ends.", most=MAX_CLIENTS),
]
Requests = Annotated[
    Count, count("--requests", "--num-prompts", help="Score a benchmark of so many requests.", most=MAX_REQUESTS)
]
Rate = Annotated[
    Amount, amount("--rate", "--request-rate", help="Requests a second; finds the fleet for them.", most=MAX_RATE)
]
PeakRate = Annotated[Amount, amount("--peak-rate", help="The rate that the fleet must carry.", most=MAX_RATE)]
Burstiness = Annotated[Amount, amount("--burstiness", help="1 is Poisson; less is burstier.", most=1000)]
Burst = Annotated[Count, count("--burst", help="Extra requests in one burst.", least=0, most=MAX_BURST)]
BurstSeconds = Annotated[Amount, _share("--burst-seconds", "Length of that burst; 20 by default.", most=3600)]
Conversations = Annotated[
    Count, count("--conversations", help="Open conversations whose cache must be kept.", most=MAX_CONVERSATIONS)
]
SharedPrefix = Annotated[Count, _tokens("--shared-prefix", help="Leading tokens common to all prompts.", least=0)]
CacheHit = Annotated[Amount, _share("--cache-hit", "Share of the rest of each prompt that is already cached.")]
Retries = Annotated[Amount, _share("--retries", "Extra requests for each one sent: 0.1 is 10%.", most=10)]
Cancellations = Annotated[Amount, _share("--cancellations", "Share of replies that are cut off.")]
Growth = Annotated[Amount, _share("--growth", "Expected growth in traffic: 0.3 is 30%.", most=10)]
Seed = Annotated[Count, count("--seed", help="Seed of the simulated traffic.", least=0, most=2**32)]
WorkloadFile = Annotated[Path | None, _text("--workload", "FILE", "TOML scenarios, all of which must hold.")]
TraceFile = Annotated[Path | None, _text("--trace", "FILE", "A request log, as CSV or JSON Lines.")]
TraceColumns = Annotated[Word, _text("--trace-columns", "PAIRS", "The log's names: input=NAME,output=NAME,time=NAME.")]

TtftSlo = Annotated[Amount, _target("--ttft-slo", "time to first token")]
TpotSlo = Annotated[Amount, _target("--tpot-slo", "time per output token")]
LatencySlo = Annotated[Amount, _target("--latency-slo", "the whole reply")]
QueueSlo = Annotated[Amount, _target("--queue-slo", "time in the queue")]
SloPercentile = Annotated[
    Word,
    choice(
        "--slo-percentile",
        among=("mean", "p50", "p95", "p99"),
        spellings={"50": "p50", "95": "p95", "99": "p99"},
        help="What the targets apply to; p95 by default.",
    ),
]

Utilisation = Annotated[
    Amount, amount("--utilisation", "--utilization", help="Share of capacity to plan on; 0.7 by default.", most=1)
]
Spare = Annotated[Count, count("--spare", help="Replicas to add as spares.", least=0, most=MAX_REPLICAS)]
Replicas = Annotated[
    Count, count("--replicas", "--data-parallel-size", help="Judge a fleet of this size instead.", most=MAX_REPLICAS)
]
GpusPerNode = Annotated[Count, count("--gpus-per-node", help="GPUs in one machine; 8 by default.", most=256)]
Precisions = Annotated[Word, _text("--precisions", "LIST", "Weight precisions to search, such as bf16,fp8,int4.")]
Objective = Annotated[
    Word, choice("--objective", among=("gpus", "cost"), help="What to minimise; cost if there are prices.")
]
Price = Annotated[Word, _text("--price", "PRICE", "Price of a GPU-hour; with several cards, a list in their order.")]
ApiPrice = Annotated[Amount, _share("--api-price", "An API's price for a million output tokens.", most=MAX_PRICE)]
ApiInputPrice = Annotated[Amount, _share("--api-input-price", "Its price for a million input tokens.", most=MAX_PRICE)]
