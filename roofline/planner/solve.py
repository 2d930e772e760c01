"""Answers a Job with a Plan: it runs the search that the job calls for, and has the result described."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from ...catalog.errors import InfeasibleError, InputError
from ...catalog.models import load_model
from ..arguments import FilePath, checked
from ..calibration import Calibration
from ..cards.lookup import GpuName, calibrate, last_probed
from ..engines.setup import Setup
from ..explain.notes import traffic_notes, with_lengths
from ..explain.techniques import describe_tuning
from ..schema.job import BatchJob, Job, Sizing, Split
from ..schema.plan import ColocatedBaseline, FleetOption, Plan
from ..schema.prices import Prices
from ..schema.serve_command import about_ignored
from ..schema.unused_options import refuse_unused_options
from ..search.candidates import candidates
from ..search.engine_tuning import Tuner, with_fp8_caches
from ..search.fleet_search import Candidate, better_without_affinity, rank, why_none_will_do
from ..search.sensitivity import gpu_range
from ..workload.routes import Route
from ..workload.slo import Targets
from ..workload.workload import Workload
from . import multi_model, offline
from .assemble import Ranking, Solution, assemble, with_clients_as_rates
from .capacity import at_max_rate

Cards = GpuName | Sequence[GpuName]

MAX_REQUESTS_IN_A_SEARCH = 10_000


@checked
def plan(
    model: FilePath,
    gpu: Cards | None,
    workload: Workload | Sequence[Workload] | None = None,
    *,
    setup: Setup | None = None,
    targets: Targets | None = None,
    sizing: Sizing | None = None,
    prices: Prices | None = None,
    spec: bool = False,
    sweep: bool = False,
    split: Split | None = None,
    optimize: bool = False,
    ranges: bool = False,
    batch: BatchJob | None = None,
    routes: Sequence[Route] = (),
) -> Plan:
    """The memory, latency, throughput, fleet, cost and launch command for `model` on the best of the cards in `gpu`.

    With a rate or a target, it searches TP, PP and replicas for a fleet that holds in every scenario. Otherwise it
    forecasts one replica on the fewest GPUs that fit. `spec` uses datasheet peaks; `sweep` adds latency against
    throughput. Raises InputError for bad input, and InfeasibleError if nothing fits or no fleet meets the targets.
    """
    scenarios = [workload] if isinstance(workload, Workload) else workload or [Workload()]
    given = {"setup": setup, "targets": targets, "sizing": sizing, "prices": prices, "split": split, "batch": batch}
    job = Job(str(model), scenarios, spec=spec, sweep=sweep, optimize=optimize, ranges=ranges, routes=routes)
    return solve(replace(job, **{name: part for name, part in given.items() if part}), gpu).plan


@checked
def solve(job: Job, gpu: Cards | None = None) -> Solution:
    """The answer on the best of the cards in `gpu`, or else on the kind of card that was probed last."""
    refuse_unused_options(job)
    if gpu is None:
        return solve_on(job, [calibrate(last_probed())], ["No --gpu was given, so this is for the kind probed last."])
    named = gpu if isinstance(gpu, Sequence) and not isinstance(gpu, str) else [gpu]
    if not named:
        raise InputError("Name at least one GPU.")
    return solve_on(job, [calibrate(each) for each in named])


def solve_on(job: Job, cards: Sequence[Calibration], notes: Sequence[str] = ()) -> Solution:
    """The same for a job that was derived from the user's, in which some options may have nothing left to do."""
    if job.batch.batch_requests:
        return _solve_offline(job, cards, notes)
    if job.asks_capacity and not job.routes:
        return at_max_rate(job, cards, lambda at_rate: _solution(*_search(at_rate, cards, notes)))
    return _solve_routes(job, cards, notes) if job.routes else _solution(*_search(job, cards, notes))


def _solve_offline(job: Job, cards: Sequence[Calibration], notes: Sequence[str]) -> Solution:
    """The fleet is sized for a rate that would end in time, and then described at its own full speed."""
    offline.check(job)
    last_reply_s = 0.0
    while True:
        ranking, colocated = _search(offline.as_a_rate(job, last_reply_s), cards, notes)
        best = offline.best_of(job, ranking.fleets)
        pace = offline.pace(best)
        if job.has_fixed_size or pace.last_reply_s <= last_reply_s or offline.is_on_time(job, pace):
            break
        last_reply_s = pace.last_reply_s
    gpus = gpu_range(ranking.job, [best]) if job.has_ranges and ranking.job.searches else None
    full_speed, fleet = offline.at_full_speed(ranking.job, best)
    described = _solution(ranking._replace(job=full_speed, fleets=[fleet]), colocated)
    return Solution(offline.with_duration(job, described.plan, best, gpus), best)


def _solve_routes(job: Job, cards: Sequence[Calibration], notes: Sequence[str]) -> Solution:
    """The plan is of one model for everything, if that can be done, with the routes beside it on the same card."""
    multi_model.check(job)
    single = None
    try:
        solution = _solution(*_search(job, cards, notes))
        single = solution.plan
    except InfeasibleError as refusal:
        if not (rest := multi_model.unrouted(job)):
            raise
        said = f"This plan is for the requests that no route takes, since one model cannot serve them all: {refusal}"
        solution = solve_on(rest, cards, [*notes, said])
    card = solution.chosen.card
    on_card = replace(job, prices=job.prices.of_each(len(cards))[cards.index(card)])
    mixed = multi_model.mix(on_card, single, lambda part: solve_on(part, [card]).plan)
    return Solution(replace(solution.plan, mixed=mixed), solution.chosen)


def _search(given: Job, cards: Sequence[Calibration], given_notes: Sequence[str]) -> tuple[Ranking, Plan | None]:
    """The ranked fleets and, if they are disaggregated, the best colocated plan to set them against."""
    _check(given)
    colocated, models = _colocated(given, cards), [load_model(given.model, weights) for weights in given.precisions]
    context, seeds = given.setup.stated_length or models[0].max_context, [each.seed for each in given.scenarios]
    notes = [
        *given_notes,
        *about_ignored(given.ignored_flags),
        *(note for each in given.scenarios for note in traffic_notes(each, context)),
    ]
    # Verdicts rest on the search's own samples, so that no seed moves them. A benchmark is its one sample.
    unseeded = (each if each.requests else replace(each, seed=0) for each in given.scenarios)
    job = replace(given, scenarios=[with_lengths(each, context) for each in unseeded])
    # Prefill workers are sized by a rate, so clients are taken to send as fast as they do to a colocated fleet.
    by_rate, optimized = with_clients_as_rates(job, colocated.scenarios) if colocated else job, None
    if job.optimize:
        tuner = Tuner(job, found := with_fp8_caches(by_rate, models, cards))
        is_complete, ranked = tuner.tune(), tuner.ranked
        optimized = describe_tuning(ranked[0], found, is_complete)
    else:
        found, refusals = candidates(by_rate, models, cards)
        ranked, notes = rank(job, found), notes + refusals
    if better_without_affinity(job, ranked[0]):
        return _search(given.with_sizing(router="least-busy"), cards, given_notes)
    return Ranking(job, ranked, found, [*notes, *_left_out(job, found, ranked)], seeds, optimized), colocated


def _check(job: Job) -> None:
    if job.setup.weights and job.sizing.precisions:
        raise InputError("Give --weights for one precision, or --precisions to search several, not both.")
    if job.sizing.objective == "cost" and not job.prices.has_gpus:
        raise InputError("To find the lowest cost, give the price of a GPU: --price or --purchase-price.")
    if job.searches and any((workload.requests or 0) > MAX_REQUESTS_IN_A_SEARCH for workload in job.scenarios):
        raise InputError(
            f"A fleet search simulates the run many times, so --requests is at most {MAX_REQUESTS_IN_A_SEARCH:,}."
            " Leave it out, or give --replicas."
        )


def _left_out(job: Job, found: Sequence[Candidate], ranked: Sequence[Candidate]) -> Iterator[str]:
    for (card, precision), each in {each.card_and_precision: each for each in found if not each.alike(ranked)}.items():
        yield f"{card.gpu.name} at {precision} is left out. {why_none_will_do(job, each.alike(found))}"


def _colocated(job: Job, cards: Sequence[Calibration]) -> Plan | None:
    if job.split.is_asked and (job.split.disaggregate or not job.split.prefill_replicas):
        with suppress(InfeasibleError):
            plain = replace(job, split=Split(), sweep=False, batch=BatchJob(), routes=())
            return solve_on(plain.with_sizing(replicas=None), cards).plan
    return None


def _solution(ranking: Ranking, colocated: Plan | None) -> Solution:
    job, answer = ranking.job, assemble(ranking)

    def cost(each: Plan) -> float:
        return (each.fleet.cost_per_hour or each.fleet.gpus) / (1 if job.has_goal else each.output_tok_s.mean)

    if job.split.disaggregate or colocated:
        fields = {name: getattr(colocated.fleet, name) for name in FleetOption.__struct_fields__} if colocated else {}
        option = FleetOption(**fields) if fields else None
        wins = not answer.problems and (not colocated or cost(answer) < cost(colocated))
        answer = replace(answer, versus=ColocatedBaseline(ordinary=option, split_wins=wins))
    return Solution(answer, ranking.fleets[0])
