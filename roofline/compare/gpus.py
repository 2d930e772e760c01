"""Cards side by side and, given a job, which of them serves it best."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from ...catalog.errors import InfeasibleError, InputError, UnsupportedError, did_you_mean
from ...catalog.files import is_file
from ...catalog.gpus import lookup_gpu, slug
from ...catalog.models import load_model
from ..arguments import FilePath, checked
from ..calibration import Calibration, Provenance
from ..cards.by_name import card_named
from ..cards.card import Card, common_reader
from ..cards.compare import Comparison, compare_figures
from ..engines.fits import uneven_fits
from ..engines.layouts import layouts_to_search
from ..engines.setup import Deployment
from ..frames import Rows, frame
from ..options import typed
from ..planner.assemble import Solution
from ..planner.solve import solve_on
from ..schema.job import OPTIONS, Job
from ..schema.plan import Plan
from ..schema.prices import Prices
from ..schema.unused_options import refuse_unused_options
from .kinds import one_of_each_kind
from .scores import LoadRange, Score, cost_by_load, measure_of, own_range, ratio, score, winning_ranges

if TYPE_CHECKING:
    import pandas as pd

MOST_CARDS = 16
MOST_OF_A_CARD = 1024

_SO_MANY = re.compile(r"(\d{1,9})\s*[x×]\s*(.+)", re.IGNORECASE)


class Offer(Struct, frozen=True):
    card: Card
    count: int | None = None  # exactly so many; otherwise as many as the work needs
    prices: Prices | None = None  # of this card

    @property
    def name(self) -> str:
        return f"{self.count:,} × {self.card.name}" if self.count else self.card.name


class Outcome(Struct, frozen=True, eq=False):
    offer: Offer
    solution: Solution | None
    problems: Sequence[str]  # why there is no plan, or why it does not hold
    fits_on: int | None = None  # the fewest GPUs that hold the model and its longest request

    def __repr__(self) -> str:
        return f"Outcome({self.name!r}, problems={self.problems})"

    @property
    def plan(self) -> Plan | None:
        return self.solution and self.solution.plan

    @property
    def fits(self) -> bool:
        return bool(self.plan or (self.fits_on and self.fits_on <= (self.offer.count or math.inf)))

    @property
    def source(self) -> Provenance:
        return self.solution.chosen.replica.source if self.solution else self.offer.card.source

    @property
    def name(self) -> str:
        if self.plan:
            return self.plan.hardware(self.offer.card.name)
        return self.offer.name


class SideBySide(Struct, frozen=True):
    cards: list[Card]
    figures: Comparison
    job: Job | None = None
    outcomes: Sequence[Outcome] = ()  # in the order of the cards as they were named
    ranked: Sequence[Outcome] = ()  # those that hold, the best first

    def __repr__(self) -> str:
        return f"SideBySide({[each.name for each in self.outcomes] or [card.name for card in self.cards]})"

    @property
    def warnings(self) -> list[str]:
        """Warnings about anything that makes the comparison unfair."""
        return uneven_fits({each.offer.card.name: each.plan.calibration.fit for each in self.outcomes if each.plan})

    def score(self, outcome: Outcome) -> Score:
        assert self.job
        assert outcome.plan
        return score(outcome.plan, measure_of(self.job))

    def ratio(self, one: Outcome, other: Outcome) -> Score:
        """One's score over the other's. Of equal numbers of GPUs with no price or range, it compares reply times."""
        assert self.job
        assert one.plan
        assert other.plan
        ours, theirs = self.score(one), self.score(other)
        if self.compares_replies(one, other):
            replies = one.plan.latency_ms, other.plan.latency_ms
            ours, theirs = (Score(reply.mean, reply.low, reply.high) for reply in replies)
        measure = "time for a request" if self.compares_replies(one, other) else measure_of(self.job)
        return ratio((ours, theirs), (own_range(one.plan, ours, measure), own_range(other.plan, theirs, measure)))

    def compares_replies(self, one: Outcome, other: Outcome) -> bool:
        assert one.plan
        return (
            not (one.plan.cost or one.plan.batch or one.plan.fleet.max_rate)
            and len({*self.score(one), *self.score(other)}) == 1
        )

    @property
    def tied(self) -> list[Outcome]:
        """The outcomes that no other is sure to beat, which it is if the whole range of their ratio lies below 1."""
        return [each for each in self.ranked if all(self.ratio(other, each).high >= 1 for other in self.ranked)]

    @property
    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """Each offer's cost at other rates, for a job with a rate and a sweep."""
        plans = {each.offer.name: each.plan for each in self.outcomes if each.plan}
        return {name: curve for name, plan in plans.items() if self.job and (curve := cost_by_load(self.job, plan))}

    @property
    def winners(self) -> Rows[LoadRange]:
        return winning_ranges(self.curves)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each card's plan or, with no model, for each figure of each card."""
        if not self.job:
            values = ((row, card, value) for row in self.figures.rows for card, value in row.values.items())
            return frame({"card": card, "figure": row.key, "unit": row.unit, **asdict(v)} for row, card, v in values)
        return frame(
            {
                "card": each.offer.card.name,
                "rank": self.ranked.index(each) + 1 if each in self.ranked else None,
                "tied": each in self.tied,
                "ratio": self.ratio(each, self.ranked[0])._asdict() if each in self.ranked[1:] else None,
                **(asdict(each.plan) if each.plan else {}),
                "problems": each.problems,
            }
            for each in self.outcomes
        )


@checked
def compare(
    gpus: FilePath | Sequence[FilePath],
    model: FilePath | None = None,
    *,
    baseline: FilePath | None = None,
    **options: Any,
) -> SideBySide:
    """Cards side by side and, with a model, ranked for it. `options` are those of `Job.of`."""
    gpus = [gpus] if isinstance(gpus, FilePath) else gpus
    if model or options.get("serve_command"):
        return compare_cards(gpus, Job.of(model, **options), baseline=baseline)
    options = typed(options, OPTIONS)
    if options.keys() - {"gpu_hour", "purchase_price", "lifetime_years", "electricity_price"}:
        raise InputError("A workload or an engine's set-up needs a model: add --model.")
    return compare_cards(gpus, prices=Prices(**options), baseline=baseline)


@checked
def compare_cards(
    gpus: Sequence[FilePath], job: Job | None = None, *, prices: Prices | None = None, baseline: FilePath | None = None
) -> SideBySide:
    """The cards' figures as ratios to `baseline`, and each one's plan for the job. `2xl40s` means exactly two."""
    given, sizes, spreads, left_out = one_of_each_kind(list(map(str, gpus)), MOST_CARDS)
    if not 0 < len(given) <= MOST_CARDS:
        raise InputError(
            f"That is {len(given):,} kinds of card, and a comparison holds from 1 to at most {MOST_CARDS}."
        )
    counts, names = zip(*map(count_and_name, given), strict=True)
    by_name = _told_apart({name: card_named(name) for name in names})
    for name, size in sizes.items():
        by_name[name] = replace(
            by_name[name], name=f"{by_name[name].name} (median of {size:,})" if size > 1 else by_name[name].name
        )
    reader = common_reader(list(by_name.values()))
    by_name = {name: replace(card, reader=reader) for name, card in by_name.items()}
    prices = prices or (job.prices if job else Prices())
    offers = list(map(Offer, (by_name[name] for name in names), counts, prices.of_each(len(given))))
    if job is None and any(counts):
        raise InputError("A count such as 2xl40s needs a model: add --model.")
    distinct = {offer.card.name: offer for offer in offers}.values()
    cards = [offer.card for offer in distinct]
    base = _baseline(str(baseline), given, offers) if baseline else None
    figures = compare_figures(cards, list(map(_hourly, distinct)), base)
    figures = replace(figures, warnings=[*left_out, *figures.warnings], spreads=spreads)
    if job is None:
        return SideBySide(cards, figures)
    if job.split.is_asked and any(counts):
        raise InputError("A count such as 2xl40s does not say how many of the cards prefill. Leave it out.")
    job = replace(job, prices=prices, ranges=True, exact_gpus=max(filter(None, counts)) if all(counts) else None)
    if any(counts) and not all(counts) and replace(job, exact_gpus=1).asks_capacity:  # these must have the same load
        job = replace(job, scenarios=[replace(each, concurrency=1) for each in job.scenarios])
    refuse_unused_options(job)
    outcomes = [outcome_of(job, offer) for offer in offers]
    return SideBySide(cards, figures, job, outcomes, ranked(job, outcomes))


def outcome_of(job: Job, offer: Offer) -> Outcome:
    if (card := offer.card.calibration) is None:
        return Outcome(offer, None, ["Its profile is too thin to plan from. Probe it without --only."])
    job, fits_on = replace(job, prices=offer.prices or job.prices, exact_gpus=offer.count), None
    try:
        fits_on = _fewest_gpus(job, card)
        solution = solve_on(job, [card])
    except (InfeasibleError, UnsupportedError) as refusal:
        return Outcome(offer, None, [str(refusal)], fits_on)
    return Outcome(offer, solution, solution.plan.problems, fits_on)


def ranked(job: Job, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The outcomes that hold, the best first: the cheapest where there are prices, or else the one with fewest GPUs."""

    def merit(outcome: Outcome) -> tuple[float, ...]:
        plan, priced = outcome.plan, replace(job.with_sizing(objective=None), prices=outcome.offer.prices or job.prices)
        assert plan
        if plan.fleet.max_rate:
            return (score(plan, measure_of(job)).value,)
        cost = score(plan, measure_of(priced)).value if plan.cost else 0
        return *job.sizing.ordered(cost, plan.fleet.gpus), plan.batch.hours if plan.batch else plan.latency_ms.mean

    return sorted((outcome for outcome in outcomes if not outcome.problems), key=merit)


def _hourly(offer: Offer) -> float | None:
    """A card's cost for an hour, which is the lower of its rent and the cost of owning it at its power limit."""
    tariff = (offer.prices or Prices()).gpu_price
    return min(filter(None, (tariff.rent, tariff.owning(offer.card.watts or 0))), default=None)


def count_and_name(gpu: str) -> tuple[int | None, str]:
    if not (parts := _SO_MANY.fullmatch(gpu)) or is_file(Path(gpu)):
        return None, gpu
    if not 0 < int(parts[1]) <= MOST_OF_A_CARD:
        raise InputError(f"{gpu!r} must ask for 1 to {MOST_OF_A_CARD:,} cards.")
    return int(parts[1]), parts[2]


def _fewest_gpus(job: Job, card: Calibration) -> int | None:
    layouts: list[Deployment] = []
    for weights in job.precisions:
        with suppress(InfeasibleError):
            deployment = job.setup.deploy(load_model(job.model, weights), card.gpu, job.longest)
            layouts += layouts_to_search(deployment, job.node_size(card))
    return min((layout.parallelism.gpus for layout in layouts), default=None)


def _told_apart(cards: dict[str, Card]) -> dict[str, Card]:
    """The cards, with the file's name or path added to the name of any that share a kind."""
    kinds, stems = Counter(card.name for card in cards.values()), Counter(Path(given).stem for given in cards)
    for given, card in cards.items():
        if kinds[card.name] > 1:
            stem = Path(given).stem
            cards[given] = replace(card, name=f"{card.name} [{stem if stems[stem] == 1 else given}]")
    return cards


def _baseline(name: str, gpus: Sequence[str], offers: Sequence[Offer]) -> Card:
    given, known = [count_and_name(gpu)[1] for gpu in gpus], lookup_gpu(name)
    for spellings, wanted in (
        (given, name),
        (gpus, name),
        ([Path(each).stem for each in given], name),
        ([offer.card.gpu.id for offer in offers], known.id if known else slug(name)),
    ):
        if wanted in spellings:
            return offers[spellings.index(wanted)].card
    raise InputError(f"--baseline {name!r} is not among the cards compared.{did_you_mean(name, given)}")
