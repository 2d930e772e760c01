"""The error range of a forecast, which widens with each condition that published runs show to be harder to predict."""

from collections.abc import Iterator

from ...catalog.overheads import ErrorRange, ErrorSource, Overheads, error_range
from ..engines.setup import Deployment
from ..operations import Collective
from ..simulation.scheduler import SchedulerStats
from ..step.stepper import OperationTime, is_much_borrowed

_NEAR_SATURATION = 0.8  # of capacity
_OFTEN_FULL = 0.1  # of the time


def error_sources(
    deployment: Deployment, step: list[OperationTime], stats: SchedulerStats, utilisation: float
) -> Iterator[ErrorSource]:
    """The conditions that apply to a run. `step` is a usual step of the deployment."""
    parallelism = deployment.parallelism
    if is_much_borrowed(cost for cost in step if not isinstance(cost.op, Collective)):
        yield "borrowed"
    if deployment.model.is_moe:
        yield "moe"
    if parallelism.width > 1 and not deployment.gpu.joins_by_nvlink(parallelism.width):
        yield "pcie"
    waited = stats.seconds_short_of_pool + stats.seconds_short_of_slots
    if utilisation > _NEAR_SATURATION or waited > _OFTEN_FULL * stats.busy_seconds:
        yield "saturated"
    if parallelism.pp > 1 or parallelism.expert_parallel or deployment.model.estimated:
        yield "unusual"
    if deployment.speculation or deployment.role or parallelism.dp_attention > 1 or deployment.model.gguf_type:
        yield "technique"


def forecast_error(
    deployment: Deployment, step: list[OperationTime], overheads: Overheads, sources: list[ErrorSource]
) -> ErrorRange:
    # Where the engine was measured on slower expert kernels than it has, the range reaches down to the faster.
    slowed = sum(cost.seconds for cost in step if (cost.op.name, cost.op.dtype) == ("moe", "int4"))
    least = 1 - (1 - 1 / overheads.int4_experts_factor) * slowed / sum(cost.seconds for cost in step)
    error = error_range(sources).widened(ErrorRange((least, 1), (least, 1), (1, 1 / least)))
    if not deployment.speculation:
        return error
    low, usual, high = deployment.speculation.likely_lengths
    return error.widened(ErrorRange((1, 1), (usual / high, usual / low), (low / usual, high / usual)))
