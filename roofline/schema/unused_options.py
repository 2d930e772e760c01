"""Options that would change nothing in their combination. Each is refused, lest the user think that it had counted."""

from collections.abc import Callable, Iterator

from ...catalog.errors import InputError
from ...catalog.models import load_model
from ..engines import find_engine
from ..engines.fits import NO_FIT
from ..workload.slo import Targets
from ..workload.workload import Workload
from .job import Job, Sizing


def refuse_unused_options(job: Job) -> None:
    for reason in (*_in_the_traffic(job), *_in_the_sizing(job), *_in_the_setup(job)):
        raise InputError(reason)


def _in_the_traffic(job: Job) -> Iterator[str]:
    def unused(name: str, matters: Callable[[Workload], object]) -> bool:
        """Whether a setting is given and matters to no scenario that has it."""
        given = [each for each in job.scenarios if getattr(each, name) != getattr(Workload(), name)]
        return bool(given) and not any(map(matters, given))

    def pauses(workload: Workload) -> bool:
        is_closed = not (workload.design_rate or job.batch.batch_requests)
        return is_closed or (workload.has_chats and not workload.follows_ids)

    if unused("think_time", pauses):
        yield "--think-time changes nothing at a rate, unless requests are turns of a chat. Add --turns or --cache-hit."
    if unused("burst_seconds", lambda each: each.burst):
        yield "--burst-seconds is the length of a burst, and there is none. Add --burst."
    if unused("burstiness", lambda each: each.requests or not (each.trace and each.trace.rate)):
        yield "--burstiness changes nothing, because the log says when its requests came. Leave it out."
    if unused("length_spread", lambda each: not all(side.p95 or side.p99 for side in (each.prompts, each.replies))):
        yield "--length-spread changes nothing, because percentiles already shape both lengths. Leave it out."


def _in_the_sizing(job: Job) -> Iterator[str]:
    sizing = job.sizing
    if job.targets.statistic != Targets().statistic and not job.targets.limits:
        yield "--slo-percentile says what the targets apply to, and there are none. Add one, such as --ttft-slo 1s."
    if sizing.utilisation not in (Sizing().utilisation, 1):
        if job.has_fixed_size:
            yield "--utilisation is headroom for a search, and a given fleet is judged at its load. Leave it out."
        elif job.batch.batch_requests or not job.has_rate:
            yield "--utilisation is headroom over a rate, and this plan has none. Leave it out, or add --growth."
    has_several = (
        job.searches
        or (sizing.replicas or job.exact_gpus or 1) + sizing.spare + sizing.spare_nodes > 1
        or job.split.is_asked
    )
    if sizing.spare_nodes and job.split.is_asked:
        yield "--spare-nodes does not say which kind of worker a spare node holds. Give --spare, which adds both."
    if sizing.router and not has_several:
        yield "--router changes nothing for one replica. Add --replicas, a rate or a target."
    if (job.prices.prefill_gpu_hour or job.prices.prefill_purchase_price) and not job.split.is_asked:
        yield "There are no prefill workers to price. Add --disaggregate or --prefill-replicas."


def _in_the_setup(job: Job) -> Iterator[str]:
    setup = job.setup
    if job.spec and setup.use_fit not in (None, NO_FIT):
        yield "--spec leaves out the engine's overheads, which are what a fit holds. Leave out --use-fit."
    if setup.language_model_only and not load_model(job.model).towers:
        yield f"{job.model} has no vision or audio encoder to turn off. Leave out --language-model-only."
    if setup.state_ratio and not (
        find_engine(setup.engine, setup.engine_version).spec.state_ratio and load_model(job.model).state_bytes
    ):
        yield "--mamba-full-memory-ratio is for a model with recurrent layers under SGLang. Leave it out."
