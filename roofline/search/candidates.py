"""Lists the layouts that a job could run on, for each of its cards and precisions."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ...catalog.errors import InfeasibleError, InputError, UnsupportedError
from ...catalog.models import Model
from ..calibration import Calibration
from ..cards.lookup import calibrate
from ..engines.fits import as_benchmarked
from ..engines.layouts import layouts_to_search, smallest_layout
from ..engines.memory_budget import YARN_ADVICE, free_context, longest_context
from ..engines.setup import Deployment
from ..forecast.disaggregated import DisaggregatedReplica
from ..forecast.replica import ReplicaModel
from ..schema.job import Job
from ..schema.prices import Prices
from .fleet_search import Candidate
from .prefill_workers import grown_for_cache_retention, prefill_deployment, prefill_pool


def candidates(job: Job, models: Sequence[Model], cards: Sequence[Calibration]) -> tuple[list[Candidate], list[str]]:
    """The candidates, and the reason for each pair of card and precision that has none."""
    found: list[Candidate] = []
    refusals: list[Exception] = []
    for card, prices in zip(cards, job.prices.of_each(len(cards)), strict=True):
        for model in models:
            try:
                found += _on_card(job, model, card, prices)
            except (InfeasibleError, UnsupportedError) as refusal:
                refusals.append(refusal)
    if not found:
        raise InfeasibleError(f"None of these fits. For example: {refusals[-1]}") if refusals[1:] else refusals[0]
    return found, list(map(str, refusals))


def _on_card(job: Job, model: Model, card: Calibration, prices: Prices) -> list[Candidate]:
    deployment, timings, spare = _deployment(job, model, card), card.datasheet() if job.spec else card, job.sizing.spare
    if job.searches or job.exact_gpus:
        layouts = layouts_to_search(deployment, job.node_size(card), job.exact_gpus, spare)
    else:
        layouts = [smallest_layout(deployment, job.node_size(card))]
    layouts = layouts if job.spec else [as_benchmarked(each) for each in layouts]
    layouts = [_with_context(job, each.engine.sized_for(each, job.mean_length)) for each in layouts]
    if job.split.is_asked:
        replicas = _behind_prefill_workers(job, deployment, layouts, card, prices)
    else:
        replicas = [ReplicaModel(each, timings, router=job.router) for each in layouts]

    def fleet(replica: ReplicaModel) -> Candidate:
        usual, spares = job.scenarios[0], job.spare_replicas(card, replica.gpus)
        count = job.exact_gpus // replica.gpus - spares if job.exact_gpus else job.sizing.replicas or 1
        return Candidate(
            replica, card, replica.priced(prices.gpu_price, usual), usual, 0 if job.searches else count, spares
        )

    if not (fleets := [each for each in map(fleet, replicas) if job.searches or each.replicas > 0]):
        raise InputError(f"--spare-nodes takes all {job.exact_gpus} GPUs. Give more, or a smaller --gpus-per-node.")
    return fleets


def _behind_prefill_workers(
    job: Job, decode: Deployment, layouts: Sequence[Deployment], card: Calibration, prices: Prices
) -> list[ReplicaModel]:
    prefill_card = calibrate(job.split.prefill_gpu) if job.split.prefill_gpu else card
    prefill = prefill_deployment(job, decode, prefill_card)
    smallest = _with_context(job, smallest_layout(prefill, job.node_size(prefill_card)))
    context = min(each.max_model_len for each in (*layouts, smallest))  # both kinds of worker must take a request
    prefill, *layouts = (replace(each, max_model_len=context) for each in (prefill, *layouts))
    price = prices.prefill_gpu_price(is_same_card=prefill_card.gpu.id == card.gpu.id)
    timings = card.datasheet() if job.spec else card
    pool = prefill_pool(job, prefill, prefill_card, price)
    pool = grown_for_cache_retention(job, pool, partial(DisaggregatedReplica, layouts[0], timings))
    return [DisaggregatedReplica(each, timings, pool) for each in layouts]


def _with_context(job: Job, layout: Deployment) -> Deployment:
    """The layout with the longest context that suits the job. It was chosen for one that just holds the traffic."""
    match layout.setup.max_model_len:
        case "auto":
            return replace(layout, max_model_len=max(layout.max_model_len, longest_context(layout)))
        case None:
            return replace(layout, max_model_len=free_context(layout, job.mean_length))
    return layout


def _deployment(job: Job, model: Model, card: Calibration) -> Deployment:
    setup, scenarios = job.setup, job.scenarios
    deployment = setup.deploy(model, card.gpu, job.longest)
    _check_lengths(job, deployment.max_model_len)
    if job.split.is_asked and min(workload.mean_output for workload in scenarios) < 2:
        raise InputError("Replies of one token leave decode workers nothing to do. Do not disaggregate.")
    if setup.speculative and max(workload.mean_output for workload in scenarios) < 2:
        raise InputError("Replies of one token leave nothing to draft. Leave out --speculative.")
    return replace(
        deployment,
        role="decode" if job.split.is_asked else None,
        clients=job.most_in_flight,
        serves_chats=any(each.has_chats for each in scenarios),
    )


def _check_lengths(job: Job, context: int) -> None:
    """Refuses traffic that the engine would reject in part, since a fleet for the rest would not do the job."""
    is_stated = bool(job.setup.stated_length)
    limit = f"--max-model-len is {context:,}" if is_stated else f"the model's trained length is {context:,}"
    if job.mean_length > context:
        cure = "Raise it." if is_stated else YARN_ADVICE
        raise InputError(f"Prompt plus reply is {job.mean_length:,} tokens, but {limit}. {cure}")
    if (rejected := max(each.share_longer_than(context) for each in job.scenarios)) > job.sizing.max_rejected:
        cure = "Raise --max-model-len, or leave it out." if is_stated else YARN_ADVICE
        raise InfeasibleError(
            f"The engine would reject {100 * rejected:.2g}% of the requests: they reach {job.longest:,} tokens, and"
            f" {limit}. {cure} To accept the loss, give --max-rejected {min(1.1 * rejected, 0.5):.2g}."
        )
