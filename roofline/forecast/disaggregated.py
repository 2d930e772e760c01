"""The performance model of a decode worker, behind the pool of prefill workers that feeds all of its kind."""

import math
from functools import cache

from msgspec.structs import replace

from ...catalog.overheads import Overheads
from ..calibration import Calibration, Provenance, least_sure
from ..engines.setup import Deployment
from ..schema.plan import Forecast
from ..simulation.disaggregated import DisaggregatedEventLoop, PrefillConfig
from ..simulation.event_loop import EventLoop
from ..simulation.router import RouterName
from ..simulation.scheduler import SchedulerStats
from ..workload.arrivals import Traffic
from ..workload.workload import Workload
from .replica import ReplicaModel, WorkerPool
from .simulator import FleetSimulator, usual_group_size

_NEARLY_FULL = 0.9  # of the prefill workers' capacity
_FEWEST_IN_A_GROUP = 3  # of either kind of worker, unless the fleet has fewer
_ROUNDING = 0.03  # the most of its prefill workers that a simulated group may lose to whole numbers


class DisaggregatedSimulator(FleetSimulator):
    """Here `max_throughput_uncached` is that of a decode worker that the prefill workers never keep waiting."""

    def __init__(self, decode: FleetSimulator, prefill: FleetSimulator, config: PrefillConfig) -> None:
        super().__init__(decode.config, decode.max_length, prefill.router, acceptance_jitter=decode.acceptance_jitter)
        self._prefill_simulator, self._prefill = prefill, config

    def max_throughput(self, workload: Workload, replicas: int, headroom: float = 1.0) -> float:
        fed = self.prefill_throughput(workload, replicas, headroom) / replicas
        return min(self.max_throughput_uncached(workload), fed)

    def is_saturated(self, workload: Workload, replicas: int, headroom: float) -> bool:
        return (workload.design_rate or 0) * headroom > replicas * self.max_throughput(workload, replicas, headroom)

    def prefill_throughput(self, workload: Workload, replicas: int, headroom: float = 1.0) -> float:
        """The requests a second that all the prefill workers together can compute and send on."""
        if workload.has_chats and workload.design_rate:
            each = self._max_throughput_with_hits(workload, replicas, headroom)
        else:
            each = self._prefill_simulator.max_throughput_uncached(workload)
        return min(self._prefill.workers * each, self.link_throughput(workload))

    def link_throughput(self, workload: Workload) -> float:
        prefill = self._prefill
        return prefill.workers * prefill.config.ranks / prefill.transfer_seconds(round(workload.mean_input))

    def cache_tokens(self, workload: Workload, simulated: int, replicas: int) -> float:
        workers = self._prefill.workers
        return self._prefill_simulator.cache_tokens(workload, workers * simulated // replicas, workers)

    def _measure_with_hits(self, workload: Workload, replicas: int, headroom: float) -> float:
        """The throughput of a prefill worker, whose cache must keep a chat while its reply is decoded elsewhere."""
        return self._prefill_simulator.max_throughput_as_in(self.run(workload, replicas, headroom), workload)

    def _event_loop(self, traffic: Traffic, simulated: int, replicas: int, stats: SchedulerStats | None) -> EventLoop:
        prefill = self._prefill._replace(workers=self._prefill.workers * simulated // replicas)
        return DisaggregatedEventLoop(self.config, self._prepared(traffic), simulated, self.router, stats, prefill)

    def _group_size(self, workload: Workload, in_flight: float, replicas: int) -> int:
        """The fewest decode workers that keep the fleet's own ratio to prefill workers."""
        workers = self._prefill.workers
        least = max(_FEWEST_IN_A_GROUP * replicas / workers, usual_group_size(in_flight))
        shares = ((count, workers * count / replicas) for count in range(math.ceil(least), replicas))
        return next((count for count, share in shares if share % 1 <= _ROUNDING * share), replicas)


class DisaggregatedReplica(ReplicaModel):
    simulator: DisaggregatedSimulator

    def __init__(
        self, deployment: Deployment, calibration: Calibration, prefill: WorkerPool, overheads: Overheads | None = None
    ) -> None:
        self.prefill = prefill
        super().__init__(deployment, calibration, overheads)

    def _set_up_simulator(self, router: RouterName) -> None:
        super()._set_up_simulator(router)
        if (slowdown := self.step_model.slowdown) != self.prefill.replica.step_model.slowdown:
            self.prefill = self.prefill._replace(replica=self.prefill.replica.slowed(slowdown))
        prefill, self.upstream = self.prefill, (self.prefill,)
        config = PrefillConfig(prefill.replica.config, prefill.workers, cache(self.transfer_seconds))
        self.simulator = DisaggregatedSimulator(self.simulator, prefill.replica.simulator, config)

    def transfer_seconds(self, tokens: int) -> float:
        """The time to hand over one request's KV cache. The GPUs of a rank send their parts side by side."""
        sizes = (each.memory.sequence_bytes(tokens) for each in (self, self.prefill.replica))
        return self.deployment.network.seconds(max(sizes))

    def with_deployment(self, deployment: Deployment) -> ReplicaModel:
        return DisaggregatedReplica(deployment, self.calibration, self.prefill)

    def with_upstream_scaled(self, factor: float) -> ReplicaModel:
        prefill = self.prefill._replace(workers=math.ceil(round(factor * self.prefill.workers, 9)))
        return DisaggregatedReplica(self.deployment, self.calibration, prefill)

    def speed_over(self, other: ReplicaModel, workload: Workload) -> float:
        """The mean of the two pools' ratios, since either may be the one that saturates."""
        prefill = self.prefill.replica.speed_over(other.upstream[0].replica, workload)
        return math.sqrt(prefill * super().speed_over(other, workload))

    def at_datasheet_peaks(self) -> ReplicaModel:
        if self.calibration.spec:
            return self
        prefill = self.prefill._replace(replica=self.prefill.replica.at_datasheet_peaks())
        return DisaggregatedReplica(self.deployment, self.calibration.datasheet(), prefill)

    @property
    def source(self) -> Provenance:
        return least_sure(super().source, self.prefill.replica.source)

    @property
    def description(self) -> str:
        own, prefill = super().description, self.prefill.replica.description
        return own if own == prefill else f"{own}; for prefill, {prefill}"

    def forecast(self, workload: Workload, replicas: int, utilisation: float | None = None) -> Forecast:
        forecast = replace(super().forecast(workload, replicas, utilisation), joules_per_token=None)
        throughput = self.simulator.prefill_throughput(workload, replicas)
        if forecast.requests_per_s < _NEARLY_FULL * throughput:
            return forecast
        is_network = throughput == self.simulator.link_throughput(workload)
        return replace(forecast, limit="interconnect" if is_network else "prefill workers")
