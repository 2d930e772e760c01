"""The layouts of each card and precision that a job could run on."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ...catalog.errors import InfeasibleError, InputError, UnsupportedError
from ...catalog.models import Model
from ..calibration import Calibration
from ..cards.lookup import calibrate
from ..engines.layouts import layouts_to_search, smallest_layout_for_nodes
from ..engines.memory_budget import YARN_ADVICE, free_context, longest_context
from ..engines.setup import Deployment
from ..forecast.disaggregated import SplitModel
from ..forecast.replica import ReplicaModel
from ..schema.job import Job
from ..schema.prices import Prices
from .fleet_search import Candidate
from .prefill_workers import enough_for_chats, prefill_deployment, prefill_pool


class Candidates:
    def __init__(self, job: Job, models: Sequence[Model]) -> None:
        self.job, self.models = job, models
        self.refusals: list[Exception] = []
        self._request_tokens = max(workload.mean_length for workload in job.scenarios)

    def on(self, cards: Sequence[Calibration]) -> list[Candidate]:
        found, refusals = [], self.refusals
        for card, prices in zip(cards, self.job.prices.of_each(len(cards)), strict=True):
            for model in self.models:
                try:
                    found += self._of(model, card, prices)
                except (InfeasibleError, UnsupportedError) as refusal:
                    refusals.append(refusal)
        if not found:
            raise InfeasibleError(f"None of these fits. For one: {refusals[-1]}") if refusals[1:] else refusals[0]
        return found

    def _of(self, model: Model, card: Calibration, prices: Prices) -> list[Candidate]:
        job, timings = self.job, card.datasheet() if self.job.spec else card
        deployment = self._deploy(model, card)
        if job.searches:
            layouts = layouts_to_search(deployment, job.sizing.in_a_node(card.gpu))
        else:
            layouts = [smallest_layout_for_nodes(deployment, job.sizing.in_a_node(card.gpu))]
        layouts = [self._with_its_context(each.engine.sized_for(each, self._request_tokens)) for each in layouts]
        if not job.split.is_asked:
            replicas = (ReplicaModel(each, timings, router=job.router) for each in layouts)
            return [Candidate(each, card, each.priced(prices.tariff, job.scenarios[0])) for each in replicas]
        prefill_card = calibrate(job.split.prefill_gpu) if job.split.prefill_gpu else card
        prefill = prefill_deployment(job, deployment, prefill_card)
        smallest = smallest_layout_for_nodes(prefill, job.sizing.in_a_node(prefill_card.gpu))
        context = min(each.max_model_len for each in (*layouts, self._with_its_context(smallest)))  # both must take it
        prefill, *layouts = (replace(each, max_model_len=context) for each in (prefill, *layouts))
        tariff = prices.prefill_tariff(is_same_card=prefill_card.gpu.id == card.gpu.id)
        pool = prefill_pool(job, prefill, prefill_card, tariff)
        pool = enough_for_chats(job, pool, partial(SplitModel, layouts[0], timings, pool.replica))
        models = (SplitModel(each, timings, pool.replica, pool.workers) for each in layouts)
        return [Candidate(each, card, each.priced(prices.tariff, job.scenarios[0]), pool) for each in models]

    def _with_its_context(self, layout: Deployment) -> Deployment:
        """Layouts are chosen for a context that just holds the traffic. A server should take all that it can."""
        match self.job.setup.max_model_len:
            case "auto":
                return replace(layout, max_model_len=max(layout.max_model_len, longest_context(layout)))
            case None:
                return replace(layout, max_model_len=free_context(layout, self._request_tokens))
        return layout

    def _deploy(self, model: Model, card: Calibration) -> Deployment:
        setup, scenarios = self.job.setup, self.job.scenarios
        deployment = setup.deploy(model, card.gpu, max(workload.longest for workload in scenarios))
        self._check_lengths(deployment.max_model_len)
        if self.job.split.is_asked and min(workload.mean_output for workload in scenarios) < 2:
            raise InputError("Replies of one token leave decode workers nothing to do. Do not disaggregate.")
        if setup.speculative and max(workload.mean_output for workload in scenarios) < 2:
            raise InputError("Replies of one token leave nothing to draft. Leave out --speculative.")
        clients = None if any(each.design_rate for each in scenarios) else max(each.clients for each in scenarios)
        return replace(deployment, role="decode" if self.job.split.is_asked else None, clients=clients)

    def _check_lengths(self, context: int) -> None:
        """An engine rejects a request that is longer than its context, so a fleet for the rest would not do the job."""
        scenarios, is_stated = self.job.scenarios, bool(self.job.setup.stated_length)
        limit = f"--max-model-len is {context:,}" if is_stated else f"the model's trained length is {context:,}"
        if self._request_tokens > context:
            cure = "Raise it." if is_stated else YARN_ADVICE
            raise InputError(f"Prompt plus reply is {self._request_tokens:,} tokens, but {limit}. {cure}")
        if (rejected := max(each.share_longer_than(context) for each in scenarios)) > self.job.sizing.max_rejected:
            cure = "Raise --max-model-len, or leave it out." if is_stated else YARN_ADVICE
            raise InfeasibleError(
                f"The engine would reject {100 * rejected:.2g}% of the requests: they reach"
                f" {max(each.longest for each in scenarios):,} tokens, and {limit}. {cure} To accept the loss, give"
                f" --max-rejected {min(1.1 * rejected, 0.5):.2g}."
            )
