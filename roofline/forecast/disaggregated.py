"""A decode worker, with the prefill workers that feed all of its kind."""

from collections.abc import Iterator
from functools import cache

from msgspec.structs import replace

from ...catalog.overheads import Doubt, Overheads
from ..calibration import Calibration, Provenance
from ..engines.setup import Deployment
from ..schema.plan import Forecast
from ..workload.workload import Workload
from .disaggregated_simulator import SplitTrials
from .replica import ReplicaModel

_NEARLY_FULL = 0.9  # of the prefill workers' capacity
_LEAST_FIRST = "spec", "probed", "published", "borrowed"  # in doubt


class SplitModel(ReplicaModel):
    trials: SplitTrials

    def __init__(
        self,
        deployment: Deployment,
        calibration: Calibration,
        prefill: ReplicaModel,
        workers: int,
        overheads: Overheads | None = None,
    ) -> None:
        super().__init__(deployment, calibration, overheads, prefill.trials.router)
        self.prefill, self.workers = prefill, workers
        self.trials = SplitTrials(self.trials, prefill.trials, workers, cache(self.transfer_seconds))

    def transfer_seconds(self, tokens: int) -> float:
        """The GPUs of a rank send, and receive, side by side."""
        return self.deployment.network.seconds(max(each.memory.sequence_bytes(tokens) for each in (self, self.prefill)))

    def of(self, deployment: Deployment) -> ReplicaModel:
        return SplitModel(deployment, self.calibration, self.prefill, self.workers)

    def with_overheads(self, overheads: Overheads) -> ReplicaModel:
        prefill = self.prefill.with_overheads(overheads)
        return SplitModel(self.deployment, self.calibration, prefill, self.workers, overheads)

    def at_datasheet_peaks(self) -> ReplicaModel:
        if self.calibration.spec:
            return self
        prefill = self.prefill.at_datasheet_peaks()
        return SplitModel(self.deployment, self.calibration.datasheet(), prefill, self.workers)

    @property
    def source(self) -> Provenance:
        return max(super().source, self.prefill.source, key=_LEAST_FIRST.index)

    @property
    def description(self) -> str:
        own, prefill = super().description, self.prefill.description
        return own if own == prefill else f"{own}; for prefill, {prefill}"

    def doubts(self, workload: Workload, replicas: int) -> list[Doubt]:
        borrowed: list[Doubt] = ["borrowed"] if self.prefill.source == "borrowed" else []
        return list(dict.fromkeys([*super().doubts(workload, replicas), *borrowed]))

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        yield from self.prefill.warnings()

    def forecast(self, workload: Workload, replicas: int) -> Forecast:
        forecast = replace(super().forecast(workload, replicas), joules_per_token=None)
        capacity = self.trials.prefill_capacity(workload, replicas)
        if forecast.requests_per_s < _NEARLY_FULL * capacity:
            return forecast
        is_network = capacity == self.trials.sending_capacity(workload)
        return replace(forecast, limit="interconnect" if is_network else "prefill workers")
