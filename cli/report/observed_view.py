"""What a server's own metrics measured, beside the forecast for it."""

from collections.abc import Callable

from ...roofline.api import MeasuredServer
from ..terminal import figure, percent
from .document import Section, text_table
from .words import describe_range, whole


def observed_section(measured: MeasuredServer) -> Section:
    seen, forecast = measured.observed, measured.forecast
    latencies = {"TTFT, ms": "ttft_ms", "TPOT, ms": "tpot_ms", "Queue time, ms": "queue_ms"}
    rows = [
        [
            name,
            figure(value),
            *((figure(own.mean), describe_range(own)) if (own := getattr(forecast, field, None)) else ()),
        ]
        for name, field in latencies.items()
        if (value := getattr(seen, field)) is not None
    ]
    expected = (
        (
            forecast.requests_per_s,
            forecast.mean_batch,
            forecast.pool_use,
            forecast.preemptions_per_request * seen.requests,
        )
        if forecast
        else (None,) * 4
    )
    others: dict[str, tuple[float | None, Callable[[float], str]]] = {
        "Requests/s": (seen.rate, figure),
        "Requests running": (seen.running, whole),
        "KV pool in use": (seen.pool_use, percent),
        "Preemptions": (seen.preemptions, whole),
    }
    for (name, (value, show)), own in zip(others.items(), expected, strict=True):
        if value is not None:
            rows.append([name, show(value), *(() if own is None else (show(own), ""))])
    title, columns = "The scraped server", ["", "Measured", *(("Forecast", "Range") if forecast else ())]
    note = "The forecast is for one replica under the load that this server had, with its KV pool if it reports one."
    return Section(title, [text_table(title, columns, rows)] if rows else [], [note] if rows and forecast else [])
