"""`roofcast simulate`: a request log through the scheduler alone."""

from typing import Annotated, Any

from ...roofline.api import (
    METRIC_NAMES,
    OPTIONS,
    LogFormat,
    Scheduler,
    SimulatedLog,
    options_of,
    simulate as simulate_trace,
)
from ..options.cases import Answer, question
from ..options.command import Positional, among
from ..terminal import duration, figure, percent, print_table, say

_AS_IN_A_PLAN = "max_num_seqs", "max_num_batched_tokens", "engine", "replicas", "router", "concurrency"


@question(options_of(Scheduler) | among(OPTIONS, *_AS_IN_A_PLAN) | options_of(LogFormat))
def simulate(
    trace: Annotated[str, Positional(metavar="TRACE", help="A request log, as CSV or JSON Lines.")],
    trace_columns: dict[str, str] | None = None,
    time_unit: str | None = None,
    **options: Any,
) -> Answer:
    """Replay a request log through an engine's scheduler.

    It needs no model or card: step times come from the formula in --step-ms.
    """
    scheduler, log = Scheduler(**options), LogFormat(trace_columns=trace_columns, time_unit=time_unit)
    result = simulate_trace(log.read(trace, "ignored" if scheduler.concurrency else "as written"), scheduler)
    headline = {
        "TTFT ms": figure(result.ttft_ms.mean),
        "TPOT ms": figure(result.tpot_ms.mean),
        "Cache hits": percent(result.cache_hit_share),
    }
    return Answer(result, lambda: _show(result, scheduler), headline, result.warnings)


def _show(result: SimulatedLog, scheduler: Scheduler) -> None:
    for note in result.notes:
        say(note)
    say(
        f"Simulated from your step times: {scheduler.engine}'s scheduler, up to {scheduler.max_num_seqs:,} requests and"
        f" {scheduler.max_num_batched_tokens:,} tokens per step, and KV blocks of {scheduler.block_size} tokens.\n"
    )
    statistics = "mean", "p50", "p95", "p99"
    rows = [
        [f"{name[0].upper()}{name[1:]}, ms", *(figure(getattr(getattr(result, metric), each)) for each in statistics)]
        for metric, name in METRIC_NAMES.items()
    ]
    print_table("", ["", *statistics], rows)
    say(
        f"{duration(result.duration_s)} in all, {figure(result.output_tok_s)} output tokens/s."
        f" {percent(result.cache_hit_share)} of prompt tokens were cached; {result.preemptions:,} preemptions; KV pool"
        f" {percent(result.peak_pool_use)} used at peak."
    )
