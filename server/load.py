"""Drives one load, as the simulator would, and checks that nothing spoiled its measurement."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from ..roofline.api import Metrics, Request, Traffic, Workload
from .client import ServerError
from .completion import Completions
from .dialects.dialect import Activity, Dialect

_BUSY_CLIENT = 0.85  # of one core
_MOST_FAILED, _MOST_CACHED = 0.05, 0.05  # of the requests, and of the prompts' tokens
_SETTLE_SECONDS = 0.05  # a server counts a request just after its last token


class Outcome(NamedTuple):
    workload: Workload
    served: Metrics  # of the requests that succeeded, with the lengths that the server counted
    seconds: float
    failed: int
    preemptions: float | None
    acceptance_length: float | None
    flaws: list[str]  # each of which makes it no measure of the server

    @property
    def ttft_seconds(self) -> float:
        return self.served.statistic("ttft_ms", "mean") / 1e3

    @property
    def tpot_seconds(self) -> float:
        return self.served.statistic("tpot_ms", "mean") / 1e3

    @property
    def sequence_limit(self) -> int | None:
        """The requests that ran at once, if the others clearly waited for those to end."""
        if self.workload.requests != self.workload.concurrency:  # then they were not all sent at once
            return None
        starts = sorted(request.first_token for request in self.served.requests)
        first_end = min(request.finished for request in self.served.requests)
        running = sum(start < first_end for start in starts)
        waited = 0 < running < len(starts) and starts[running] - starts[running - 1] > (first_end - starts[0]) / 3
        return running if waited else None


async def run_load(
    dialect: Dialect, sender: Completions, workload: Workload, traffic: Traffic, seconds: float
) -> Outcome:
    """Sends the traffic, and drops any request that is still under way after `seconds`."""
    sender.renew_prompts()
    errors: list[ServerError] = []
    places = {request: place for place, request in enumerate(traffic.requests)}

    async def send(request: Request, pause: float) -> None:
        await asyncio.sleep(pause)
        try:
            for before, time_of_chunk in pairwise(await sender.send(request, places[request])):
                traffic.gaps.extend((time_of_chunk, time_of_chunk - before, 1))
        except ServerError as error:
            errors.append(error)

    async def client(request: Request | None, unsent: Iterator[Request]) -> None:
        pause = 0.0
        while request:
            await send(request, pause)
            request = request.next_turn or next(unsent, None)
            pause = request.pause if request else 0.0

    before, first = await dialect.activity(), traffic.requests[: traffic.clients]
    unsent, origin = iter(() if first[0].next_turn else traffic.requests[len(first) :]), first[0].sent
    began, busy = time.perf_counter(), time.thread_time()
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
            for request in first:
                tasks.create_task(client(request, unsent) if traffic.clients else send(request, request.sent - origin))
    elapsed = time.perf_counter() - began
    busy = (time.thread_time() - busy) / elapsed
    if not (done := [request for request in traffic.requests if not math.isnan(request.finished)]):
        raise errors[0] if errors else ServerError(f"The server finished no request in {seconds:.0f} s. Check its log.")
    await asyncio.sleep(_SETTLE_SECONDS)
    after = await dialect.activity()
    flaws = [*_failures(traffic, done, errors), *_interference(workload, traffic, before, after)]
    if busy > _BUSY_CLIENT:
        flaws.append(f"roofcast's own client was {busy:.0%} busy, so it may have been the limit")
    for request in done:
        request.output_len = request.generated
    drafts = after.since(before, "drafts")
    accepted = 1 + (after.since(before, "accepted_tokens") or 0) / drafts if drafts else None
    served, failed = Metrics(Traffic(done, slice(0, len(done)), gaps=traffic.gaps)), len(traffic.requests) - len(done)
    return Outcome(workload, served, elapsed, failed, after.since(before, "preemptions"), accepted, flaws)


def _failures(traffic: Traffic, done: list[Request], errors: list[ServerError]) -> Iterator[str]:
    sent = len(traffic.requests)
    if (failed := sent - len(done)) > _MOST_FAILED * sent:
        how = f"failed ({str(errors[0]).rstrip('.')})" if errors else "did not finish in time"
        yield f"{failed:,} of its {sent:,} requests {how}"
    if cut := sum(request.generated < request.output_len for request in done):
        yield f"the server cut {cut:,} of its replies short"


def _interference(workload: Workload, traffic: Traffic, before: Activity, after: Activity) -> Iterator[str]:
    requests, tokens = len(traffic.requests), sum(request.output_len for request in traffic.requests)
    if (after.since(before, "requests") or 0) > requests or (
        after.since(before, "output_tokens") or 0
    ) > tokens + requests:
        yield "the server served others during it"
    cached, prompts = after.since(before, "cached_tokens") or 0, sum(each.input_len for each in traffic.requests)
    if cached > _MOST_CACHED * prompts and not (workload.reusable_share or after.since(before, "preemptions")):
        yield "the server found its prompts in a cache"
