"""A finished load as a result in the form of vLLM's benchmark, which `roofcast validate` reads."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, get_args

import msgspec

from ..roofline.api import BENCH_KEY, BenchNotes, Statistic, load_facts
from .load import Outcome

_NAMES = {"p50": "median"}


def as_result(
    outcome: Outcome, server: Mapping[str, Any], untuned: tuple[str, ...], is_held_out: bool
) -> dict[str, Any]:
    """`server` holds `model`, `gpu` and fields of Setup."""
    workload, served = outcome.workload, outcome.served
    prompts, replies = ([getattr(each, side) for each in served.requests] for side in ("input_len", "output_len"))
    notes = BenchNotes(
        name=workload.name,
        is_held_out=is_held_out,
        flaws=tuple(outcome.flaws),
        preemptions=round(outcome.preemptions or 0),
        untuned=untuned,
    )
    return {
        "date": f"{datetime.now(UTC):%Y%m%d-%H%M%S}",
        **server,
        **(
            {"acceptance_length": outcome.acceptance_length}
            if outcome.acceptance_length and "speculative" in server
            else {}
        ),
        **({"request_rate": workload.design_rate} if workload.design_rate else {"max_concurrency": workload.clients}),
        **load_facts(workload, replicas=1),
        "duration": outcome.seconds,
        "completed": len(prompts),
        "failed": outcome.failed,
        "total_input_tokens": sum(prompts),
        "total_output_tokens": sum(replies),
        "output_throughput": served.requests_per_s * served.mean_reply,
        **{
            f"{_NAMES.get(statistic, statistic)}_{metric}": served.statistic(metric, statistic)
            for metric in ("ttft_ms", "tpot_ms")
            for statistic in get_args(Statistic)
        },
        **({"input_lens": prompts, "output_lens": replies} if workload.trace else {}),
        BENCH_KEY: msgspec.to_builtins(notes),
    }
