"""A measured server in words, tables and plots, for the terminal and the page."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict

from ...roofline.api import OPTIONS, Diagnosis, Fault, Fit, Validation
from ..terminal import figure
from .document import Chart, Line, LinePlot, Section, text_table
from .words import counted, listed

METRICS = {"ttft_ms": "TTFT, ms", "tpot_ms": "TPOT, ms", "output_tok_s": "Output tokens/s"}

_ABOUT_A_FIT = (
    "by_batch holds factors on a decode step of 1, 4, 16, 64, 256 and 1,024 sequences, and by_prompt on 64 to 16,384"
    " prompt tokens, in steps of four times. In the errors, a run counts as at most 100% wrong."
)
_NOTICEABLE = 1.05


def verdict(diagnosis: Diagnosis) -> str:
    faults = listed([fault.name for fault in diagnosis.faults])
    if diagnosis.is_too_fast:
        return "This server is far faster than its card allows: check --gpu, the set-up and the units of the times"
    if diagnosis.is_short:
        return f"This server is well short of what it should do: {faults or 'it has more load than it can serve'}"
    return f"This server could do better: {faults}" if faults else "No fault was found in this server"


def limit(diagnosis: Diagnosis) -> str:
    return (
        f"With requests of {diagnosis.input_len:,} tokens in and {diagnosis.output_len:,} out, it is forecast to"
        f" saturate at {figure(diagnosis.capacity)} requests/s, limited by {diagnosis.limit}."
    )


def diagnosis_sections(diagnosis: Diagnosis) -> Iterator[Section]:
    if diagnosis.causes:
        rows = [
            [
                each.name.capitalize(),
                each.case,
                figure(each.measured_ms),
                figure(each.expected_ms),
                _times(each.measured_ms, each.expected_ms),
            ]
            for each in diagnosis.causes
        ]
        table = text_table("", ["Cause", "Case", "Measured, ms", "Should be, ms", "Ratio"], rows, left=2)
        note = "Measured is worked out from all the runs. Should be is the card's timings plus the shipped overheads."
        yield Section("Where the time goes", [table], [note])
    yield Section("The limit", notes=[limit(diagnosis)])
    if faults := diagnosis.faults:
        together = ["Each gain is forecast with the other changes made too."] if faults[1:] else []
        yield Section("Changes worth making", notes=[*map(_advice, faults), *together])


def _times(measured: float, expected: float) -> str:
    return f"{measured / expected:.2f}" if expected else ""


def _advice(fault: Fault) -> str:
    gains = {"the speed of one user's reply": fault.speed_up, "the capacity": fault.capacity_gain}
    gain = listed([f"{times:.2f} times {what}" for what, times in gains.items() if times >= _NOTICEABLE])
    outlook = f"Forecast: {gain}." if gain else "No gain is forecast at this load."
    return f"{fault.name[0].upper()}{fault.name[1:]}. {fault.evidence} {fault.change} {outlook}"


def facts_section(server: Mapping[str, Any]) -> Section:
    def row(name: str, origin: str) -> list[str]:
        value = server[name]
        text = (
            "yes"
            if value is True
            else f"{value:,}"
            if isinstance(value, int)
            else listed(value)
            if isinstance(value, list)
            else str(value)
        )
        return [OPTIONS[name].flags[0] if name in OPTIONS else name, text, origin]

    rows = [row(name, origin) for name, origin in server["origins"].items()]
    return Section("The server", [text_table("", ["Setting", "Value", "From"], rows, left=3)])


def runs_section(runs: Sequence[Validation]) -> Section:
    def pair(run: Validation, metric: str) -> list[str]:
        found = run.metrics.get(metric)
        return [figure(found.measured), figure(found.predicted)] if found else ["", ""]

    rows = [
        [
            run.run,
            f"{describe_arrivals(run)}, {run.input_len:,} in, {run.output_len:,} out",
            *(cell for name in METRICS for cell in pair(run, name)),
        ]
        for run in runs
    ]
    columns = ["Run", "Load", *(name for title in METRICS.values() for name in (title, "forecast"))]
    return Section("The runs", [text_table("", columns, rows, left=2)], list(basis(runs)))


def describe_arrivals(run: Validation) -> str:
    return f"{run.rate:.4g} requests/s" if run.rate else counted(run.concurrency or 1, "user")


def basis(runs: Sequence[Validation]) -> Iterator[str]:
    yield from dict.fromkeys(f"Timings: {run.calibration}. Engine overheads: {run.engine_overheads}." for run in runs)


def fit_section(fit: Fit, name: str) -> Section:
    def show(value: float | tuple[float, ...]) -> str:
        return " ".join(f"{each:.2f}" for each in value) or "none" if isinstance(value, tuple) else figure(value)

    shipped = asdict(fit.shipped)
    changed = [
        [key, show(shipped[key]), show(value)] for key, value in asdict(fit.overheads).items() if value != shipped[key]
    ]
    errors = [asdict(each) for each in (fit.error_shipped, fit.error_fitted, fit.error_left_out)]
    rows = [
        [title, *("" if each[key] is None else f"{each[key]:.1%}" for each in errors)]
        for key, title in METRICS.items()
        if errors[0][key] is not None
    ]
    tables = [
        text_table("", ["Constant", "Shipped", "Fitted"], changed),
        text_table("", ["Mean error", "Shipped", "Fitted", "Left out of the fit"], rows),
    ]
    use = "Plans for this card, engine, model and layout now use it. --use-fit none turns it off."
    return Section("The fit", tables, [_ABOUT_A_FIT, f"Stored as {name}.", *([use] if fit.generalises else [])])


def unused_fit(fit: Fit, name: str) -> Iterator[str]:
    if not fit.generalises:
        yield (
            f"Plans will not use the fit {name}: it forecasts the runs that were left out of it worse than the shipped"
            " constants do. Check the set-up, or add runs."
        )


def runs_chart(runs: Sequence[Validation]) -> Chart:
    closed = [run for run in runs if run.concurrency]
    lengths = [run.input_len for run in closed]
    usual = [run for run in closed if run.input_len == max(lengths, key=lengths.count)]
    series: list[tuple[str, str, list[Validation], Callable[[Validation], float], Sequence[str]]] = [
        ("as users are added", "Users", usual, lambda run: run.concurrency or 1, list(METRICS)),
        (
            "of one user, by prompt",
            "Prompt tokens",
            [run for run in closed if run.concurrency == 1],
            lambda run: run.input_len,
            list(METRICS)[:2],
        ),
        (
            "as the rate rises",
            "Requests/s",
            [run for run in runs if run.rate],
            lambda run: run.rate or 0,
            list(METRICS)[:2],
        ),
    ]
    plots = [
        _plot(f"{METRICS[metric].partition(',')[0]} {title}", label, metric, measured, across)
        for title, label, members, across, metrics in series
        for metric in metrics
        if len(set(map(across, measured := [run for run in members if metric in run.metrics]))) > 1
    ]
    caption = "The line joins the forecasts of the very loads that were run, and the dashed lines are their ranges."
    return Chart("latency", "Measured points on the forecast's curves", caption, plots)


def _plot(
    title: str, x_label: str, metric: str, runs: list[Validation], across: Callable[[Validation], float]
) -> LinePlot:
    def points(field: str) -> list[tuple[float, float]]:
        return sorted((across(run), getattr(run.metrics[metric], field)) for run in runs)

    lines = [
        Line("forecast", points("predicted"), 0),
        Line("its range", points("low"), 0, "dashed"),
        Line("", points("high"), 0, "dashed"),
        Line("measured", points("measured"), 1, "none", marker=0),
    ]
    return LinePlot(title, x_label, METRICS[metric], lines, log_y=True, binary_x=x_label != "Requests/s")
