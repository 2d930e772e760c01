"""The layouts of each card and precision that a job could run on."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ...catalog.errors import InfeasibleError, InputError, UnsupportedError
from ...catalog.models import Model
from ...catalog.overheads import Overheads
from ..calibration import Calibration, calibrate
from ..engines.budget import longest_context
from ..engines.setup import Deployment
from .fleet import Candidate
from .job import Job
from .layouts import layouts_to_search, smallest_layout_for_nodes
from .prefill_pool import enough_for_chats, prefill_pool
from .prices import Prices
from .replica_model import ReplicaModel
from .split_model import SplitModel


class Candidates:
    def __init__(self, job: Job, models: Sequence[Model], overheads: Overheads) -> None:
        self.job, self.models, self.overheads = job, models, overheads
        self.refusals: list[Exception] = []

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
        if job.setup.max_model_len == "auto":
            layouts = [replace(each, max_model_len=max(each.max_model_len, longest_context(each))) for each in layouts]
            deployment = replace(deployment, max_model_len=min(each.max_model_len for each in layouts))
        if not job.split.is_asked:
            replicas = (ReplicaModel(each, timings, self.overheads, job.sizing.router) for each in layouts)
            return [Candidate(each, card, each.priced(prices.tariff, job.scenarios[0])) for each in replicas]
        prefill_card = calibrate(job.split.prefill_gpu) if job.split.prefill_gpu else card
        tariff = prices.prefill_tariff(is_same_card=prefill_card.gpu.id == card.gpu.id)
        pool = prefill_pool(job, deployment, prefill_card, self.overheads, tariff)
        pool = enough_for_chats(job, pool, partial(SplitModel, layouts[0], timings, self.overheads, pool.replica))
        models = (SplitModel(each, timings, self.overheads, pool.replica, pool.workers) for each in layouts)
        return [Candidate(each, card, each.priced(prices.tariff, job.scenarios[0]), pool) for each in models]

    def _deploy(self, model: Model, card: Calibration) -> Deployment:
        setup, scenarios = self.job.setup, self.job.scenarios
        deployment = setup.deploy(model, card.gpu, max(workload.longest for workload in scenarios))
        if (mean := max(workload.mean_length for workload in scenarios)) > deployment.max_model_len:
            limit = "--max-model-len" if setup.stated_length else "the model's trained length"
            raise InputError(f"Prompt plus reply is {mean:,} tokens, but {limit} is {deployment.max_model_len:,}.")
        if self.job.split.is_asked and min(workload.mean_output for workload in scenarios) < 2:
            raise InputError("Replies of one token leave decode workers nothing to do. Do not disaggregate.")
        if setup.speculative and max(workload.mean_output for workload in scenarios) < 2:
            raise InputError("Replies of one token leave nothing to draft. Leave out --speculative.")
        clients = None if any(each.design_rate for each in scenarios) else max(each.clients for each in scenarios)
        return replace(deployment, role="decode" if self.job.split.is_asked else None, clients=clients)
