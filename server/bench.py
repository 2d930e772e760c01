"""Measures a running server under loads of our own, and saves each run as it ends."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ..catalog.errors import InputError
from ..catalog.files import append
from ..roofline.api import (
    MeasuredRun,
    Metric,
    ReplicaGroup,
    Request,
    Traffic,
    TrafficGenerator,
    Workload,
    memory_budget,
    runs_in,
)
from .client import ServerError
from .completion import Completions
from .describe import Server
from .dialects.dialect import Activity
from .load import Outcome, run_load
from .records import as_result
from .suite import Limits, Purpose, Suite

IDLE_SECONDS = 1.0  # between the two looks that show whether a server has other users
FIRST_REPLY_SECONDS = 60.0  # in which a new server may compile its kernels
_PATIENCE, _GRACE_SECONDS = 4, 15.0  # a load may take so many times its planned time, and so much more
_REPLAY_SHARE = 1 / 3  # of the time for the standard loads, which a replay takes on top
_ENOUGH_TO_JUDGE = {"mean": 10, "p50": 10, "p95": 40, "p99": 200}  # requests


class Replay(msgspec.Struct, frozen=True):
    """One of the user's own workloads, as the server served it."""

    name: str
    statistics: dict[Metric, float]  # of each latency that has a target
    problems: list[str]  # none if it met them


class Measurements(NamedTuple):
    runs: list[MeasuredRun]
    workload: Workload | None  # the user's own, or the one that the metrics show
    replays: Sequence[Replay] = ()
    warnings: Sequence[str] = ()


class Bench:
    """Loads a server, and appends each finished run to the file at `path`. `on_load` hears of each load's start."""

    def __init__(self, server: Server, path: Path, on_load: Callable[[str], None] = lambda name: None) -> None:
        self._server, self._path, self._on_load = server, path, on_load
        self._sender = Completions(
            server.dialect.client, str(server.dialect.listing["id"]), server.deployment.model.vocab
        )
        self._runs: list[MeasuredRun] = []
        self._warnings: list[str] = []

    async def measure(self, seconds: float, workloads: Sequence[Workload], even_if_busy: bool) -> Measurements:
        server = self._server
        self._check(workloads)
        await self._require_idle(even_if_busy)
        self._on_load("a first request")
        trial = Workload(input_len=8, output_len=2, concurrency=1, requests=1)
        await run_load(
            server.dialect, self._sender, trial, Traffic([Request(8, 2)], slice(0, 1), 1), FIRST_REPLY_SECONDS
        )
        server.learn(server.dialect.facts_in_reply(self._sender.fingerprint))
        deployment = server.deployment
        pool = server.pool_bounds[0] if server.pool_bounds else memory_budget(deployment).kv_pool_tokens
        sequences = (
            deployment.setup.max_num_seqs and deployment.setup.max_num_seqs * deployment.parallelism.dp_attention
        )
        suite = Suite(self._run, Limits(deployment.max_model_len, pool, sequences), seconds)
        await suite.run()
        replays = [self._judged(await suite.replay(each, _REPLAY_SHARE * seconds)) for each in workloads]
        if not any(not run.flaws for run in self._runs):
            raise ServerError(f"No run measured the server: in the last, {'; '.join(self._runs[-1].flaws)}.")
        return Measurements(self._runs, next(iter(workloads), None), replays, self._warnings)

    def _check(self, workloads: Sequence[Workload]) -> None:
        context, targets = self._server.facts.values.get("max_model_len"), self._server.job.targets
        if targets.queue_ms:
            raise InputError("A client cannot see how long a request queued. Give --ttft-slo in place of --queue-slo.")
        if targets.limits and not workloads:
            raise InputError("A target needs a load to be met under. Add --rate, --concurrency or --trace.")
        if context and (longest := max((each.longest for each in workloads), default=0)) > context:
            share = max(each.share_longer_than(context) for each in workloads)
            raise InputError(
                f"Your requests reach {longest:,} tokens, and the server takes {context:,}. Shorten or leave out the"
                f" {100 * share:.3g}% that are longer."
            )

    async def _require_idle(self, even_if_busy: bool) -> None:
        before = await self._server.dialect.activity()
        await asyncio.sleep(IDLE_SECONDS)
        after = await self._server.dialect.activity()
        at_once = max((each.running or 0) + (each.waiting or 0) for each in (before, after))
        if (at_once or after.since(before, "requests") or after.since(before, "output_tokens")) and not even_if_busy:
            raise InputError(
                "The server is serving others, whom a load would slow down. Diagnose it with --no-load, or give"
                " --even-if-busy."
            )
        if after == Activity() and not even_if_busy:
            raise InputError(
                "This server does not say whether it is serving others. If it is not, give --even-if-busy, or turn its"
                " metrics on."
            )

    async def _run(self, workload: Workload, purpose: Purpose, seconds: float) -> Outcome:
        server = self._server
        self._on_load(workload.name)
        traffic = _traffic(workload, server.facts.values.get("max_model_len") or workload.longest)
        patience = _PATIENCE * seconds + (FIRST_REPLY_SECONDS if purpose == "warm-up" else _GRACE_SECONDS)
        outcome = await run_load(server.dialect, self._sender, workload, traffic, patience)
        if purpose == "warm-up":
            return outcome
        if purpose == "fit" and not outcome.flaws and (limit := outcome.sequence_limit):
            server.facts.add({"max_num_seqs": -(-limit // server.deployment.parallelism.dp_attention)}, "the load")
        if outcome.acceptance_length and "speculative" not in server.described:
            self._warnings.append("The server speculates, and does not say how. Give --speculative or --serve-command.")
        result = as_result(outcome, server.described, server.untuned, is_held_out=purpose != "fit")
        append(self._path, msgspec.json.encode(result) + b"\n")
        self._runs += runs_in(result)
        return outcome

    def _judged(self, outcome: Outcome) -> Replay:
        targets = self._server.job.targets
        statistics = {metric: outcome.served.statistic(metric, targets.statistic) for metric in targets.limits}
        if targets.limits and (served := len(outcome.served.requests)) < _ENOUGH_TO_JUDGE[targets.statistic]:
            self._warnings.append(
                f"{outcome.workload.name.capitalize()} had {served:,} requests, which is too few to judge"
                f" {targets.statistic}. Give more as --requests, or a longer --duration."
            )
        problems = [*map(str, targets.misses(outcome.served)), *(outcome.flaws if outcome.failed else ())]
        return Replay(outcome.workload.name, statistics, problems)


def _traffic(workload: Workload, context: int) -> Traffic:
    """The requests that the simulator would make for this benchmark."""
    assert workload.requests
    is_logged = workload.trace and workload.design_rate  # so it keeps its own arrival times
    generator = TrafficGenerator(replace(workload, requests=None) if is_logged else workload, context, ReplicaGroup())
    if not (rate := workload.design_rate):
        return generator.closed_loop(workload.clients)
    requests = generator.sample(workload.requests, rate, workload.most_in_flight(1))
    return Traffic(requests, slice(0, len(requests)))
