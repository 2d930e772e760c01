"""What makes a forecast less sure than the usual, and so widens its range."""

from collections.abc import Iterator

from ...catalog.overheads import Doubt
from ..engines.setup import Deployment
from ..operations import Collective
from ..simulation.scheduler import Totals
from ..step.stepper import OperationTime

_MUCH_BORROWED = 0.25  # of a step's time
_NEAR_SATURATION = 0.8  # of capacity
_OFTEN_FULL = 0.1  # of the time


def doubts(deployment: Deployment, step: list[OperationTime], totals: Totals, load: float) -> Iterator[Doubt]:
    """`step` is a usual one, and `load` an open loop's share of capacity."""
    parallelism = deployment.parallelism
    on_card = [cost for cost in step if not isinstance(cost.op, Collective)]
    if sum(cost.seconds * ((cost.source == "borrowed") - _MUCH_BORROWED) for cost in on_card) > 0:
        yield "borrowed"
    if deployment.model.is_moe:
        yield "moe"
    if parallelism.width > 1 and not deployment.gpu.joins_by_nvlink(parallelism.width):
        yield "pcie"
    waited = totals.seconds_short_of_pool + totals.seconds_short_of_slots
    if load > _NEAR_SATURATION or waited > _OFTEN_FULL * totals.busy_seconds:
        yield "saturated"
    if parallelism.pp > 1 or parallelism.expert_parallel or deployment.model.estimated:
        yield "unusual"
    if deployment.speculation or deployment.role or parallelism.dp_attention > 1 or deployment.engine.sheet.runs_gguf:
        yield "technique"
