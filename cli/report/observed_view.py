"""What a server's own metrics measured, beside the forecast for it."""

from ...roofline.api import MeasuredServer
from ..terminal import figure, percent
from .document import Section, text_table
from .words import describe_range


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
    others = (
        ("Requests/s", seen.rate, forecast and forecast.requests_per_s, figure),
        ("Requests running", seen.running, forecast and forecast.mean_batch, "{:,.0f}".format),
        ("KV pool in use", seen.pool_use, forecast and forecast.pool_use, percent),
        (
            "Preemptions",
            seen.preemptions,
            forecast and forecast.preemptions_per_request * seen.requests,
            "{:,.0f}".format,
        ),
    )
    rows += [
        [name, show(value), *(() if own is None else (show(own), ""))]
        for name, value, own, show in others
        if value is not None
    ]
    title, columns = "The scraped server", ["", "Measured", *(("Forecast", "Range") if forecast else ())]
    note = "The forecast is for one replica under the load that this server had, with its KV pool if it reports one."
    return Section(title, [text_table(title, columns, rows)] if rows else [], [note] if rows and forecast else [])
