"""Where a simulated run's time and energy went, judged by its two typical steps: with prompts and without."""

import math
from collections import defaultdict
from dataclasses import dataclass

from ..engines.step_time import StepTimes
from ..operations import Collective
from ..profiles.datasheet import ideal_times
from ..schema.plan import Limit
from ..simulation.scheduler import Totals
from ..step.stepper import Batch, Chunk
from ..workload.workload import Workload

_OFTEN_BLOCKED = 0.1  # of the time, a request waited for room


@dataclass(frozen=True)
class TypicalSteps:
    batch: int
    context: int
    passes: dict[Batch, float]  # a microbatch of each kind of step, and the share of busy time spent in that kind


def typical_steps(totals: Totals, workload: Workload, lanes: int) -> TypicalSteps:
    """A step is shared among `lanes`: pipeline stages, or ranks."""
    decoding_seconds = totals.busy_seconds - totals.prefill_seconds
    batch = max(1, round(totals.batch_integral / totals.busy_seconds))
    context = round(totals.context_integral / totals.batch_integral if totals.batch_integral else workload.mean_input)
    prompt_tokens = math.ceil(totals.prefill_tokens / totals.prefill_steps) if totals.prefill_steps else 1
    length = min(prompt_tokens, round(workload.mean_input))
    prompts = Chunk(length, count=max(1, round(prompt_tokens / length / lanes)))
    decodes = math.ceil(batch / lanes)
    passes = {
        Batch(decodes, context): decoding_seconds / totals.busy_seconds,
        Batch(decodes, context, (prompts,)): totals.prefill_seconds / totals.busy_seconds,
    }
    return TypicalSteps(batch, context, passes)


def limiting_resource(totals: Totals, steps: TypicalSteps, times: StepTimes) -> Limit:
    """What kept requests waiting or, if nothing did, what took the largest share of the time."""
    if totals.seconds_short_of_pool > _OFTEN_BLOCKED * totals.busy_seconds:
        return "KV pool"
    if totals.seconds_short_of_slots > _OFTEN_BLOCKED * totals.busy_seconds:
        return "sequence limit"
    shares: dict[Limit, float] = defaultdict(float)
    for plain, share in steps.passes.items():
        batch = times.as_checked(plain)
        timer = times.prefiller if batch.chunks else times.stepper
        whole = max(times.pass_seconds(batch), timer.seconds(batch))
        shares["host"] += share
        for cost in timer.breakdown(batch):
            memory, compute = ideal_times(cost.op, timer.calibration.gpu)
            on_card: Limit = "compute" if compute > memory else "memory bandwidth"
            shares["interconnect" if isinstance(cost.op, Collective) else on_card] += share * cost.seconds / whole
            shares["host"] -= share * cost.seconds / whole
    return max(shares, key=lambda limit: shares[limit])


def joules_per_token(totals: Totals, steps: TypicalSteps, times: StepTimes) -> float | None:
    stepper, watts = times.stepper, 0.0
    for batch, share in steps.passes.items():
        if (joules := stepper.joules(batch)) is None:
            return None
        watts += share * joules / stepper.seconds(batch) * min(len(stepper.stages), steps.batch)
    return watts * totals.busy_seconds / totals.output_tokens
