"""Puts a plan together: the layouts to try, the fleet that wins, and all there is to say about it."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import asdict, replace

from ...catalog.errors import InfeasibleError, InputError
from ...catalog.models import load_model
from ..calibration import Calibration, calibrate
from ..calibration.resolve import newest_profile_name
from ..engines import find_engine
from ..engines.fitted import engine_constants
from ..step.stepper import Batch, Chunk, OperationTime, StepTimer
from ..workload.workload import DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN, Workload
from . import optimizer
from .answer import Basis, Fleet, FleetOption, Forecast, Layout, Load, Optimized, Plan, Scenario, SweepPoint, Versus
from .candidates import Candidates
from .caveats import caveats
from .cost import Cost, price_fleet
from .fleet import Candidate, FleetSearch, Sized
from .job import Job, Split
from .launch import instructions
from .replica_model import HOST_TRANSFER, ReplicaModel
from .techniques import prefill_workers, speculating

Cards = str | Calibration | Sequence[str | Calibration]

MAX_REQUESTS_IN_A_SEARCH = 10_000

_RUNNERS_UP = 4
_LONGEST_SWEEP = 2048


class Solution(NamedTuple):
    """A plan, and the card and layout that it chose."""

    plan: Plan
    chosen: Candidate

    def steps(self) -> dict[str, list[OperationTime]]:
        """The plan's usual decode step and the prefill of its mean prompt, operation by operation."""
        plan, replica = self.plan, self.chosen.replica
        timer = StepTimer(replica.deployment.model, replica.calibration, replica.parallelism, plan.memory.kv_dtype)
        decode = Batch(plan.decode_batch, round(plan.mean_context) or plan.load.input_len)
        return {
            "decode": timer.breakdown(decode),
            "prefill": timer.breakdown(Batch(chunks=(Chunk(plan.load.input_len),))),
        }


def solve(job: Job, gpu: Cards | None = None) -> Solution:
    """On the best of the cards in `gpu`, or else on that of the newest stored profile."""
    named = [newest_profile_name()] if gpu is None else [gpu] if isinstance(gpu, str | Calibration) else gpu
    if not named:
        raise InputError("Name at least one GPU.")
    cards = [calibrate(card) if isinstance(card, str) else card for card in named]
    notes = ["No --gpu was given, so this uses your newest profile."] if gpu is None else []
    return _Planner(job, notes).solve(cards)


class _Planner:
    def __init__(self, job: Job, notes: list[str]) -> None:
        setup, sizing, prices = job.setup, job.sizing, job.prices
        if setup.weights and sizing.precisions:
            raise InputError("Give --weights for one precision, or --precisions to search several, not both.")
        if sizing.objective == "cost" and prices.gpu_hour is None:
            raise InputError("To find the lowest cost, give the price of a GPU-hour: --price.")
        self.job, self.setup, self.sizing, self.notes = job, setup, sizing, notes
        self.models = [load_model(job.model, weights) for weights in job.precisions]
        # Verdicts rest on draws of the search's own, so that no seed moves them. A benchmark is its one draw.
        self.scenarios = [
            replace(self._with_lengths(each), seed=each.seed if each.requests else 0) for each in job.scenarios
        ]
        self.ordinary: Plan | None = None
        if job.searches and any((workload.requests or 0) > MAX_REQUESTS_IN_A_SEARCH for workload in job.scenarios):
            raise InputError(
                f"A fleet search simulates the run many times, so --requests is at most {MAX_REQUESTS_IN_A_SEARCH:,}."
                " Leave it out, or give --replicas."
            )
        self.search = FleetSearch(replace(job, scenarios=self.scenarios))
        self.constants = engine_constants(find_engine(setup.engine, setup.engine_version))

    def solve(self, cards: Sequence[Calibration]) -> Solution:
        (best, *others), optimized = self._rank(cards)
        replica, workload = best.candidate.replica, best.binding
        deployment, calibration, memory = replica.deployment, replica.calibration, replica.memory
        scenarios = [
            self._scenario(best.candidate, each, best.serving, given.seed)
            for each, given in zip(self.scenarios, self.job.scenarios, strict=True)
        ]
        binding = scenarios[self.scenarios.index(workload)]
        fleet = self._fleet(best, others)
        if (speculation := deployment.speculation) and not speculation.given_length:
            self.notes.append(
                f"Assuming that a step emits {speculation.acceptance_length:g} tokens, as is usual."
                " It depends on the text, so the range is wide: give --acceptance-length."
            )
        if self.setup.kv_offload:
            rate, origin = replica.trials.server.pool.host_rate / 1e9, calibration.origin_of(HOST_TRANSFER)
            origin = "datasheet" if origin == "spec" else origin
            self.notes.append(
                f"{self.setup.kv_offload:,.4g} GiB of host cache a replica, read at {rate:.0f} GB/s a GPU ({origin})."
            )
        overheads = "none" if calibration.source == "spec" else self.constants.origin
        warnings = caveats(replica, self.scenarios, workload, self.job.targets, fleet, binding.forecast)
        plan = Plan(
            **asdict(binding.forecast),
            model=deployment.model.name,
            estimated=bool(deployment.model.estimated),
            engine=deployment.engine.name,
            engine_version=str(deployment.engine.version),
            layout=fleet.layout,
            calibration=Basis(source=replica.source, description=replica.description, engine_overheads=overheads),
            load=binding.load,
            targets=self.job.targets,
            max_model_len=deployment.max_model_len,
            memory=memory,
            requests_that_fit=replica.requests_that_fit(workload),
            requests_that_fit_at_max_len=memory.requests_that_fit(deployment.max_model_len, workload.shared_prefix),
            ceiling=replica.at_datasheet_peaks().forecast(workload, best.serving).as_ceiling_of(binding.forecast),
            scenarios=scenarios,
            fleet=fleet,
            cost=self._cost(replica, fleet, scenarios[0]),
            sweep=_sweep(replica, workload) if self.job.sweep else [],
            launch=instructions(
                replica,
                _as_benchmarked(workload, binding.forecast),
                best.serving,
                self.sizing,
                binding.forecast.cache_hit_share,
            ),
            problems=[f"{s.load.name}: {p}" if scenarios[1:] else p for s in scenarios for p in s.problems],
            notes=list(dict.fromkeys(self.notes)),
            warnings=list(
                dict.fromkeys([*self.constants.warnings, *warnings, *(optimized.affects_quality if optimized else ())])
            ),
            speculation=speculating(replica, workload, binding.forecast),
            prefill=prefill_workers(best.candidate, workload, binding.forecast, self.sizing.spare),
            optimized=optimized,
        )
        return Solution(replace(plan, versus=self._versus(plan)), best.candidate)

    def _with_lengths(self, workload: Workload) -> Workload:
        """Fills in any length that was not given, within the context that the model and the set-up allow."""
        self.notes += workload.origin
        if workload.turns > 1:
            self.notes.append(f"Chats of {workload.turns} turns, each adding its prompt and its reply to the context.")
        is_timed = workload.think_time or workload.conversations or workload.follows_ids
        if workload.has_chats and workload.design_rate and not is_timed:
            self.notes.append("Assuming that a chat goes on at once, before a cache can forget it (--think-time).")
        if workload.trace:
            self.notes.append(workload.trace.summary)
            return workload
        room = (self.setup.stated_length or self.models[0].max_context or math.inf) / workload.turns
        scale = min(1, room / (DEFAULT_INPUT_LEN + DEFAULT_OUTPUT_LEN))
        assumed = {}
        if not workload.input_len:
            assumed["input_len"] = max(1, int(scale * DEFAULT_INPUT_LEN))
        if not workload.output_len:
            assumed["output_len"] = max(1, int(scale * DEFAULT_OUTPUT_LEN))
        if assumed:
            lengths = " and ".join(
                f"{tokens:,} tokens {name.removesuffix('put_len')}" for name, tokens in assumed.items()
            )
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in assumed)
            self.notes.append(f"Assuming {lengths} ({flags}).")
        return replace(workload, **assumed)

    def _rank(self, cards: Sequence[Calibration]) -> tuple[list[Sized], Optimized | None]:
        job, began = replace(self.job, scenarios=self._paced(cards)), time.monotonic()
        usual = Candidates(job, self.models, self.constants.overheads)
        if not job.optimize:
            ranked = self.search.rank(usual.on(cards))
            self.notes += map(str, usual.refusals)
            return ranked, None
        candidates = optimizer.candidates(usual, cards)
        ranked, is_complete = optimizer.optimize(self.search, candidates, began)
        return ranked, optimizer.report(ranked[0].candidate, candidates, ranked[0].binding, is_complete)

    def _paced(self, cards: Sequence[Calibration]) -> Sequence[Workload]:
        """Prefill workers are sized by a rate. Clients are taken to send as fast as they do to the ordinary fleet."""
        if not self.job.split.is_asked or (self.job.split.prefill_replicas and not self.job.split.disaggregate):
            return self.scenarios
        sizing = replace(self.sizing, replicas=None)
        with suppress(InfeasibleError):
            self.ordinary = solve(replace(self.job, split=Split(), sizing=sizing, sweep=False), cards).plan
            return [_at_its_rate(w, s.forecast) for w, s in zip(self.scenarios, self.ordinary.scenarios, strict=True)]
        return self.scenarios

    def _versus(self, plan: Plan) -> Versus | None:
        if not (self.job.split.disaggregate or self.ordinary):
            return None
        if not (ordinary := self.ordinary):
            return Versus(ordinary=None, split_wins=not plan.problems)

        def bill(each: Plan) -> float:
            return (each.fleet.cost_per_hour or each.fleet.gpus) / (1 if self.job.has_goal else each.output_tok_s.mean)

        option = FleetOption(**{name: getattr(ordinary.fleet, name) for name in FleetOption.__struct_fields__})
        return Versus(ordinary=option, split_wins=not plan.problems and bill(plan) < bill(ordinary))

    def _scenario(self, candidate: Candidate, workload: Workload, replicas: int, seed: int) -> Scenario:
        replica = candidate.replica
        prompt = workload.mean_input
        if workload.turns > 1 and workload.requests:  # which may end before its chats do
            prompt = fmean(request.prompt for request in replica.trials.serve(workload, replicas).requests)
        load = Load(
            name=workload.name,
            input_len=round(prompt),
            output_len=round(workload.mean_output),
            concurrency=None if workload.design_rate else workload.clients,
            rate=workload.design_rate,
            requests=workload.requests,
        )
        problems = self.search.problems(replica, workload, replicas)
        seeded = replace(workload, seed=seed)
        missed = [
            [miss.metric for miss in self.job.targets.misses(replica.trials.serve(each, replicas))]
            for each in (workload, seeded)
        ]
        shown = seeded if missed[0] == missed[1] else workload
        forecast = replica.forecast(shown, replicas)
        if self.job.spec and not candidate.prefill:
            real = ReplicaModel(replica.deployment, candidate.card, self.constants.overheads, self.sizing.router)
            forecast = forecast.as_ceiling_of(real.forecast(shown, replicas))
        return Scenario(
            load=load,
            forecast=forecast,
            utilisation=replica.utilisation(workload, replicas),
            problems=problems,
        )

    def _fleet(self, best: Sized, others: list[Sized]) -> Fleet:
        replica, option = best.candidate.replica, self._option(best)
        leaders = {best.candidate.family: best}
        for sized in others:
            leaders.setdefault(sized.candidate.family, sized)
        shown = [sized for rank, sized in enumerate(others) if rank < _RUNNERS_UP or sized in leaders.values()]
        pools = [(replica, best.serving), *([(p.replica, p.workers)] if (p := best.candidate.prefill) else [])]
        rate = best.binding.design_rate
        return Fleet(
            **asdict(option),
            spare=self.sizing.spare,
            router=self.sizing.router,
            minimum_gpus=None if self.sizing.replicas else self.search.minimum_gpus(best, others),
            sized_by=self.search.sized_by(best),
            is_close=self.search.is_close(best),
            nodes=sum(self._nodes(each, count + self.sizing.spare) for each, count in pools),
            sized_for_rate=rate / self.sizing.utilisation if rate and not self.sizing.replicas else None,
            outages=self.search.outages(replica, option.replicas) if rate or option.replicas > 1 else [],
            runners_up=[self._option(sized) for sized in shown],
        )

    def _nodes(self, replica: ReplicaModel, count: int) -> int:
        per_node = self.sizing.gpus_per_node / replica.gpus
        return math.ceil(count / (int(per_node) or per_node))

    def _option(self, sized: Sized) -> FleetOption:
        replica, price, workload = sized.candidate.replica, sized.candidate.price, sized.binding
        deployment, replicas = replica.deployment, sized.serving + self.sizing.spare
        served, error = replica.trials.serve(workload, sized.serving), replica.error(workload, sized.serving)
        return FleetOption(
            layout=Layout.of(deployment),
            source=replica.source,
            replicas=replicas,
            gpus=sized.candidate.gpus(sized.serving, self.sizing.spare),
            cost_per_hour=price and sized.candidate.bill(sized.serving, self.sizing.spare),
            replica_capacity=replica.trials.capacity(workload, sized.serving) if workload.design_rate else None,
            utilisation=replica.utilisation(workload, sized.serving),
            ttft_ms=served.latency("ttft_ms", error.ttft),
            tpot_ms=served.latency("tpot_ms", error.tpot),
        )

    def _cost(self, replica: ReplicaModel, fleet: Fleet, first: Scenario) -> Cost | None:
        """The first scenario is taken to be the usual one. Retries and cancelled tokens are paid for either way."""
        if fleet.cost_per_hour is None:
            return None
        usual, forecast = self.scenarios[0], first.forecast
        return price_fleet(
            fleet.cost_per_hour,
            self.job.prices,
            rate=min(usual.usual_rate or math.inf, forecast.requests_per_s),
            capacity=fleet.replicas * replica.trials.capacity(usual, fleet.replicas - fleet.spare),
            input_len=usual.mean_input,
            output_len=forecast.output_tok_s.mean / forecast.requests_per_s,
        )


def _as_benchmarked(workload: Workload, forecast: Forecast) -> Workload:
    """A benchmark's clients cannot pause, so users who think become the rate that they make."""
    return _at_its_rate(workload, forecast) if workload.think_time else workload


def _at_its_rate(workload: Workload, forecast: Forecast) -> Workload:
    if workload.design_rate:
        return workload
    return replace(workload, concurrency=None, growth=0.0, rate=float(f"{forecast.requests_per_s:.4g}"))


def _sweep(replica: ReplicaModel, workload: Workload) -> list[SweepPoint]:
    """Doubles the clients until one point past the most that can run at once."""
    no_arrivals = {"rate": None, "peak_rate": None, "burst": 0, "burstiness": 1.0, "retries": 0.0, "growth": 0.0}
    points = []
    for power in range(min(2 * replica.most_running(workload), _LONGEST_SWEEP).bit_length()):
        forecast = replica.forecast(replace(workload, **no_arrivals, requests=None, concurrency=2**power), 1)
        figures = {name: getattr(forecast, name) for name in ("ttft_ms", "tpot_ms", "output_tok_s", "limit")}
        points.append(SweepPoint(concurrency=2**power, **figures))
    return points
