"""Latency against throughput, as the load rises."""

from typing import Any

from ..frames import Rows
from ..schema.plan import Forecast, LoadPoint, RatePoint, SweepPoint
from ..workload.workload import Workload
from .replica import ReplicaModel

_MOST_CLIENTS = 2048  # of a replica
_SHARES_OF_CAPACITY = 0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.95
_APART = 0.05  # of capacity, between the plan's own point and any other


def by_clients(replica: ReplicaModel, workload: Workload, replicas: int) -> Rows[SweepPoint]:
    """Forecasts as each replica's clients double, until one point past the most that can run at once."""
    points: Rows[SweepPoint] = Rows()
    most, active = replica.most_running(workload), 0.0
    for power in range(_MOST_CLIENTS.bit_length()):
        if active > most:
            break
        clients = workload.as_closed_loop(replicas * 2**power)
        forecast = replica.forecast(clients, replicas)
        points.append(SweepPoint(concurrency=clients.clients, replicas=replicas, **_figures(forecast)))
        active = 2**power / (1 + 1e3 * workload.think_time / forecast.latency_ms.mean)
    return points


def by_rate(replica: ReplicaModel, workload: Workload, replicas: int, planned: Forecast) -> Rows[RatePoint]:
    """Forecasts of the whole fleet from nearly idle to nearly saturated, which include the plan's own."""
    rate, used = workload.design_rate, replica.utilisation(workload, replicas)
    if not (rate and used):
        return Rows()
    growths = [share / used for share in _SHARES_OF_CAPACITY if abs(share - used) > _APART]
    forecasts = {growth: replica.forecast(workload.scaled(growth), replicas) for growth in growths} | {1: planned}
    return Rows(
        RatePoint(rate=growth * rate, **_figures(forecast))
        for growth, forecast in sorted(forecasts.items())
        if not forecast.overloaded
    )


def _figures(forecast: Forecast) -> dict[str, Any]:
    return {name: getattr(forecast, name) for name in LoadPoint.__struct_fields__}
