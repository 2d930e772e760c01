"""Measures a server from two reads of its metrics, and sends its model nothing."""

import asyncio
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..catalog.errors import InputError
from ..roofline.api import (
    Means,
    MeasuredRun,
    Workload,
    parse_scrape,
    scraped_fields,
)
from .bench import Measurements
from .client import ServerError
from .describe import Server

_ROOMY_POOL = 0.8  # in use, below which a queue is for places in the batch


async def observe(server: Server, seconds: float) -> Measurements:
    """What the server did between two reads of its metrics, `seconds` apart. Its model gets no request."""
    dialect = server.dialect
    if dialect.engine not in ("vllm", "sglang"):
        raise InputError("--no-load needs the metrics of vLLM or SGLang. This server gives too few, so leave it out.")
    scrapes, times = [], []
    for pause in (0, seconds):
        await asyncio.sleep(pause)
        if not (text := await dialect.client.text(dialect.metrics_path)):
            raise ServerError("The server has no /metrics. SGLang needs --enable-metrics, and vLLM its log stats on.")
        scrapes.append(parse_scrape(text, Path(dialect.metrics_path)))
        times.append(time.monotonic())
    if scrapes[0].requests == scrapes[1].requests:
        idle = f"No request ended in {seconds:g} s, so only the set-up was checked. Try a longer --duration."
        return Measurements(
            [_observed_run(server, Workload(input_len=1, output_len=1), None, 0)], None, warnings=[idle]
        )
    workload = Workload(name="its own traffic", **scraped_fields(scrapes, times[1] - times[0]))
    seen = workload.observed
    assert seen
    if (
        seen.is_saturated
        and seen.running
        and seen.pool_use is not None
        and seen.pool_use < _ROOMY_POOL
        and not seen.preemptions
    ):
        server.facts.add({"max_num_seqs": round(seen.running / server.deployment.parallelism.dp_attention)}, "the load")
    if workload.longest > server.facts.values.get("max_model_len", workload.longest):  # a histogram's tail is coarse
        workload = replace(workload, input_p95=None, input_p99=None, output_p95=None, output_p99=None)
    return Measurements([_observed_run(server, workload.as_observed(), seen.tpot_ms, seen.preemptions or 0)], workload)


def _observed_run(server: Server, workload: Workload, tpot_ms: float | None, preemptions: int) -> MeasuredRun:
    """Only TPOT is a measure of the steps, since TTFT mostly shows the queue."""
    facts: dict[str, Any] = {"untuned": server.untuned, "preemptions": preemptions}
    return MeasuredRun(workload, Means(None, tpot_ms, None), server.described, **facts)
