"""Sets what a scraped server measured beside the forecast of one replica under the same load."""

from collections.abc import Iterator

from ...catalog.models import Model, local_model
from ..engines.memory_budget import will_start
from ..forecast.replica import ReplicaModel
from ..schema.plan import MeasuredServer
from ..workload.observed import Observed
from ..workload.workload import Workload


def measured_server(replica: ReplicaModel, workload: Workload) -> MeasuredServer | None:
    """The forecast has the server's real KV pool. There is none if the server is known to run another model."""
    if not (seen := workload.observed):
        return None
    if is_another_model(seen, replica.deployment.model) or replica.upstream or not (seen.rate or seen.running):
        return MeasuredServer(observed=seen, forecast=None)
    as_run = replica.deployment.with_settings(kv_pool_tokens=seen.kv_pool_tokens)
    as_run = next(filter(will_start, [as_run, as_run.with_context_for(workload.longest)]), replica.deployment)
    return MeasuredServer(observed=seen, forecast=replica.with_deployment(as_run).forecast(workload.as_observed(), 1))


def is_another_model(seen: Observed, planned: Model) -> bool:
    served = seen.model and local_model(seen.model)
    return isinstance(served, Model) and not served.has_shape_of(planned)


def about_the_scraped_server(measured: MeasuredServer, replica: ReplicaModel) -> Iterator[str]:
    seen, forecast, model = measured.observed, measured.forecast, replica.deployment.model
    if is_another_model(seen, model):
        yield (
            f"The scrapes are of {seen.model}, and this plan is for {model.name}. Only their traffic is used, and their"
            " latencies are no check on this plan."
        )
    if seen.is_saturated:
        yield (
            f"The scraped server had {seen.waiting:,.0f} requests waiting, so its rate is what it could serve, and more"
            " may have been asked of it. Give the real demand as --rate."
        )
    pairs = (("TTFT", seen.ttft_ms, forecast.ttft_ms), ("TPOT", seen.tpot_ms, forecast.tpot_ms)) if forecast else ()
    if beyond := [name for name, value, expected in pairs if value and not expected.low <= value <= expected.high]:
        yield (
            f"The scraped server's {' and '.join(beyond)} lay outside the forecast's range. Check the model, the card"
            " and the set-up, or find the cause with `roofcast bench URL --no-load`."
        )
