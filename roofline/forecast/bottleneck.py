"""Where a simulated run's time and energy went, judged by its two typical steps: with prompts and without."""

import math
from collections import defaultdict

import msgspec

from ..engines.step_time import EngineStepModel
from ..operations import Collective
from ..profiles.datasheet import ideal_times
from ..schema.plan import Limit
from ..simulation.scheduler import SchedulerStats
from ..step.stepper import Batch, Chunk
from ..workload.workload import Workload

_OFTEN_BLOCKED = 0.1  # of the time, a request waited for room
_NEARLY_ALWAYS = 0.9


class TypicalSteps(msgspec.Struct, frozen=True):
    batch: int
    context: int
    passes: dict[Batch, float]  # a microbatch of each kind of step, and the share of busy time spent in that kind


def typical_steps(stats: SchedulerStats, workload: Workload, lanes: int) -> TypicalSteps:
    """A run's mean decode step and mean prefill step, each divided among `lanes` pipeline stages or ranks."""
    decoding_seconds = stats.busy_seconds - stats.prefill_seconds
    batch = max(1, round(stats.batch_integral / stats.busy_seconds))
    context = round(stats.context_integral / stats.batch_integral if stats.batch_integral else workload.mean_input)
    prompt_tokens = math.ceil(stats.prefill_tokens / stats.prefill_steps) if stats.prefill_steps else 1
    length = min(prompt_tokens, round(workload.mean_input))
    prompts = Chunk(length, count=max(1, round(prompt_tokens / length / lanes)))
    decodes = math.ceil(batch / lanes)
    passes = {
        Batch(decodes, context): decoding_seconds / stats.busy_seconds,
        Batch(decodes, context, (prompts,)): stats.prefill_seconds / stats.busy_seconds,
    }
    return TypicalSteps(batch, context, passes)


def limiting_resource(stats: SchedulerStats, steps: TypicalSteps, step_model: EngineStepModel) -> Limit:
    """What kept requests waiting or, if nothing did, what took the largest share of the time."""
    if stats.seconds_short_of_pool > _OFTEN_BLOCKED * stats.busy_seconds:
        return "KV pool"
    if stats.seconds_short_of_slots > _OFTEN_BLOCKED * stats.busy_seconds:
        return "sequence limit"
    if stats.intake_seconds > _NEARLY_ALWAYS * stats.busy_seconds:
        return "API server"
    shares: dict[Limit, float] = defaultdict(float)
    forward_pass = step_model.forward_pass
    for plain, share in steps.passes.items():
        batch = step_model.as_checked(plain)
        if part := step_model.held_up_by(batch):
            shares["API server" if part == "API server" else "host"] += share
            continue
        whole = max(step_model.pass_seconds(batch), forward_pass.seconds(batch))
        shares["host"] += share
        for cost in forward_pass.breakdown(batch):
            memory, compute = ideal_times(cost.op, forward_pass.calibration.gpu)
            on_card: Limit = "compute" if compute > memory else "memory bandwidth"
            shares["interconnect" if isinstance(cost.op, Collective) else on_card] += share * cost.seconds / whole
            shares["host"] -= share * cost.seconds / whole
    return max(shares, key=lambda limit: shares[limit])


def joules_per_token(stats: SchedulerStats, steps: TypicalSteps, step_model: EngineStepModel) -> float | None:
    forward_pass, watts = step_model.forward_pass, 0.0
    for batch, share in steps.passes.items():
        if (joules := forward_pass.joules(batch)) is None:
            return None
        watts += share * joules / forward_pass.seconds(batch) * min(len(forward_pass.stages), steps.batch)
    return watts * stats.busy_seconds / stats.output_tokens
