"""A plan in words and tables, for the terminal and the page: the answer first, then what it rests on."""

import shlex
from collections.abc import Iterator, Sequence

from ...roofline.api import (
    METRIC_NAMES,
    BatchRun,
    Fleet,
    FleetOption,
    Latency,
    Load,
    Plan,
    RatePoint,
    SweepPoint,
    gpus_of,
    rate_of,
)
from ..terminal import figure, gib, percent, say
from .cost_view import cost_section, is_api_cheaper, mixed_section
from .document import Section, Table, text_table
from .observed_view import observed_section
from .technique_view import frontier_section, techniques
from .text import print_section
from .words import (
    counted,
    describe_bounds,
    describe_engine,
    describe_layout,
    describe_load,
    describe_range,
    describe_targets,
    describe_work,
)

_CALIBRATED_COLUMNS = (
    "Calibrated is the forecast mean, and Range allows for its error. Datasheet is the mean that the card's peak rates"
    " would give, with no engine overhead."
)
_DATASHEET_COLUMNS = (
    "Datasheet mean assumes the card's peak rates and no engine overhead. Real servers is the range in which to expect"
    " a measured mean."
)


def show_plan(plan: Plan) -> None:
    say(headline(plan) + (", though the API is cheaper" if is_api_cheaper(plan) else ""), "bold")
    for line in (*summary(plan), *basis(plan), *plan.notes):
        say(line)
    for problem in problems(plan):
        say(problem, "bold red")
    say()
    for section in (*answers(plan), *details(plan), launch_section(plan), benchmarks_section(plan)):
        print_section(section)


def answers(plan: Plan) -> Iterator[Section]:
    if plan.measured:
        yield observed_section(plan.measured)
    yield _batch(plan, plan.batch) if plan.batch else _forecast(plan)
    if len(plan.scenarios) > 1:
        yield _scenarios(plan)
    if plan.cost:
        yield cost_section(plan, plan.cost)
    if plan.mixed:
        yield mixed_section(plan, plan.mixed)


def details(plan: Plan) -> Iterator[Section]:
    yield _memory(plan)
    if plan.fleet.outages or plan.fleet.runners_up:
        yield _fleet(plan.fleet, plan.load)
    if plan.optimized:
        yield frontier_section(plan, plan.optimized)
    if plan.sweep:
        yield _sweep(plan)


def headline(plan: Plan) -> str:
    return f"{plan.model}{' (estimated)' if plan.estimated else ''} on {plan.hardware()}"


def summary(plan: Plan) -> Iterator[str]:
    fleet = plan.fleet
    spares = f" ({fleet.spare:,} spare)" if fleet.spare else ""
    router = f" behind a {fleet.router} router" if fleet.replicas > 1 else ""
    yield (
        f"{counted(fleet.replicas, 'decode worker' if plan.prefill else 'replica')}{spares} of"
        f" {describe_layout(plan.layout)}{router}; {plan.layout.weights} weights, {plan.memory.kv_dtype} KV;"
        f" {describe_engine(plan)}"
    )
    if fleet.max_rate:
        bounds = describe_bounds(rate_of(plan), figure)
        pause = (
            f"pause for {fleet.think_time:g} s between requests" if fleet.think_time else "never pause (--think-time)"
        )
        yield (
            f"It carries up to {figure(fleet.max_rate)} requests/s{f' ({bounds})' if bounds else ''} within the"
            f" targets, with no headroom. That is {counted(fleet.max_users or 0, 'user')} who {pause}."
        )
    if fleet.max_rate and plan.load.rate != fleet.max_rate:
        yield "That rate is before --growth and --retries, which the load below includes."
    if fleet.minimum_gpus and (fleet.sized_for_rate or fleet.sized_by):
        cause = f" The recommended size is set by {fleet.sized_by}." if fleet.sized_by else ""
        yield f"Minimum, with no headroom or spares: {counted(fleet.minimum_gpus, 'GPU')}.{cause}"
    for saving in fleet.savings:
        quality = " It can affect the quality of replies." if saving.affects_quality else ""
        yield f"With {saving.change}, about {counted(saving.gpus, 'GPU')} would do.{quality}"
    if fleet.gpus_low and not fleet.gpus_high:
        yield "At the slow end of the forecast's range, no number of these GPUs would meet the targets."
    elif (gpus := gpus_of(plan)).low < gpus.high:
        yield f"Allowing for the forecast's error, the fleet may need from {gpus.low:,} to {gpus.high:,} GPUs."
    yield f"Load: {describe_work(plan)}{f' (scenario {plan.load.name})' if len(plan.scenarios) > 1 else ''}"
    if plan.targets.limits:
        yield f"Targets, at {plan.targets.statistic}: {describe_targets(plan)}"
    yield from techniques(plan)


def basis(plan: Plan) -> Iterator[str]:
    yield f"Timings: {plan.calibration.description}"
    if plan.calibration.source != "spec":
        yield f"Engine overheads: {plan.calibration.engine_overheads}"


def problems(plan: Plan) -> list[str]:
    return [f"This fleet falls short: {problem}." for problem in plan.problems]


def _forecast(plan: Plan) -> Section:
    ceiling, rows = plan.ceiling, []
    for metric, name in METRIC_NAMES.items():
        value: Latency = getattr(plan, metric)
        tail = map(figure, (value.p50, value.p95, value.p99, getattr(ceiling, metric).mean))
        rows.append([f"{name[0].upper()}{name[1:]}, ms", figure(value.mean), describe_range(value), *tail])
    tokens = plan.output_tok_s
    rows.append(
        ["Output tokens/s", figure(tokens.mean), describe_range(tokens), "", "", "", figure(ceiling.output_tok_s.mean)]
    )
    if plan.load.concurrency:
        rows.append(["  if only decoding", figure(plan.decode_tok_s), "", "", "", "", figure(ceiling.decode_tok_s)])
    if plan.calibration.source == "spec":
        table = text_table("", ["", "Datasheet mean", "Real servers", "p50", "p95", "p99"], [row[:-1] for row in rows])
        legend = _DATASHEET_COLUMNS
    else:
        table = text_table(
            "The planned fleet" if plan.measured else "",
            ["", "Calibrated", "Range", "p50", "p95", "p99", "Datasheet"],
            rows,
        )
        legend = _CALIBRATED_COLUMNS
    energy = f" The GPUs use {figure(plan.joules_per_token)} J per output token." if plan.joules_per_token else ""
    at_sizing = " at the load that sets the fleet's size" if plan.fleet.sized_by else ""
    hits = f" {percent(plan.cache_hit_share)} of prompt tokens were cached." if plan.cache_hit_share else ""
    limit = (
        f"Limited by {plan.limit}{at_sizing}. The mean batch size here is {max(1, plan.mean_batch):,.0f}, and the"
        f" KV pool is {percent(plan.pool_use)} full ({percent(plan.peak_pool_use)} at peak).{hits}{energy}"
    )
    return Section("Latency and throughput", [table], [legend, limit])


def _memory(plan: Plan) -> Section:
    memory = plan.memory
    lines = {
        "Weights": memory.weight_bytes,
        "Activations": memory.activation_bytes,
        "Runtime": memory.runtime_bytes,
        "KV pool": memory.kv_pool_bytes,
        **({"Recurrent state": memory.state_pool_bytes} if memory.state_pool_bytes else {}),
        "Left free": memory.unused_bytes,
        "Total": memory.total_bytes,
    }
    rows = [[name, gib(size), percent(size / memory.total_bytes)] for name, size in lines.items()]
    most = memory.max_num_seqs * memory.ranks
    capped = f" At most {most:,} run together, since that is --max-num-seqs." if most < plan.requests_that_fit else ""
    pool = (
        f"A replica's KV pool (its KV cache) holds {memory.kv_pool_tokens:,} tokens. That is enough for"
        f" {counted(plan.requests_that_fit, 'request')} of {plan.load.input_len + plan.load.output_len:,} tokens at"
        f" once, or {plan.requests_that_fit_at_max_len:,} at --max-model-len {plan.max_model_len:,}.{capped}"
    )
    return Section("What fits", [text_table("", ["Memory per GPU", "Size", "Share"], rows)], [pool])


def _scenarios(plan: Plan) -> Section:
    rows = [
        [
            scenario.load.name,
            describe_load(scenario.load),
            percent(scenario.utilisation) if scenario.utilisation else "",
            figure(scenario.forecast.ttft_ms.p95),
            figure(scenario.forecast.tpot_ms.p95),
            "no" if scenario.problems else "yes",
        ]
        for scenario in plan.scenarios
    ]
    columns = ["Scenario", "Load", "Utilisation", "p95 TTFT, ms", "p95 TPOT, ms", "Passes"]
    return Section("Scenarios", [text_table("", columns, rows, left=2)])


def _option_row(option: FleetOption) -> list[str]:
    layout = option.layout
    return [
        f"{layout.gpu} {layout.weights} ({option.source})",
        f"{option.replicas:,} × {describe_layout(layout)}",
        f"{option.gpus:,}",
        percent(option.utilisation) if option.utilisation else "",
        figure(option.ttft_ms.p95),
        figure(option.tpot_ms.p95),
        *([f"{option.cost_per_hour:,.2f}"] if option.cost_per_hour else []),
    ]


def _fleet(fleet: Fleet, load: Load) -> Section:
    rows = [_option_row(option) for option in (fleet, *fleet.runners_up)]
    columns = ["Card", "Replicas", "GPUs", "Utilisation", "p95 TTFT, ms", "p95 TPOT, ms", "Cost an hour"][
        : len(rows[0])
    ]
    title = "The chosen fleet, then the runners-up" if fleet.runners_up else "The fleet"
    return Section("How many GPUs", [text_table(title, columns, rows, left=2)], list(_headroom(fleet, load)))


def _headroom(fleet: Fleet, load: Load) -> Iterator[str]:
    if fleet.replica_capacity and load.rate:
        overload = ", so one alone would be overloaded" if load.rate >= fleet.replica_capacity else ""
        yield f"One replica saturates at {figure(fleet.replica_capacity)} requests/s, whatever the latency{overload}."
    if fleet.replica_capacity and fleet.max_rate:
        whole = (fleet.replicas - fleet.spare) * fleet.replica_capacity
        yield f"The fleet saturates at {figure(whole)} requests/s, and its highest rate is at most 95% of that."
    if fleet.sized_for_rate and load.rate:
        planned = percent(load.rate / fleet.sized_for_rate)
        yield (
            f"To keep utilisation to {planned}, this is the smallest fleet that holds at {figure(fleet.sized_for_rate)}"
            " requests/s. That is the load it was tested at, and not its capacity, since replicas come whole."
        )
    for outage in fleet.outages:
        used = f" at {percent(outage.utilisation)} utilisation" if outage.utilisation else ""
        left = f"{counted(outage.replicas_left, 'replica')} left{used}; " if outage.replicas_left else ""
        yield f"Losing {outage.lost}: {left}{'; '.join(outage.problems) or 'that is still enough'}."


def _batch(plan: Plan, run: BatchRun) -> Section:
    rows = [
        ["Hours", figure(run.hours), f"{figure(run.hours_low)} – {figure(run.hours_high)}"],
        ["GPU-hours", figure(run.gpu_hours), ""],
        ["Requests/s", figure(run.requests / run.hours / 3600), ""],
        ["Output tokens/s", figure(run.output_tok_s), ""],
    ]
    note = (
        f"At full throughput it is limited by {plan.limit}. These figures assume that every replica always has requests"
        " waiting, and leave out the time to load the model."
    )
    return Section("The batch job", [text_table("", ["Over the job", "Forecast", "Range"], rows)], [note])


def _sweep(plan: Plan) -> Section:
    def table(title: str, load: str, points: Sequence[tuple[str, SweepPoint | RatePoint]]) -> Table:
        def row(at: SweepPoint | RatePoint) -> list[str]:
            figures = at.output_tok_s.mean, at.ttft_ms.mean, at.ttft_ms.p95, at.tpot_ms.mean, at.tpot_ms.p95
            return [*map(figure, figures), at.limit]

        columns = [load, "Tokens/s", "TTFT, ms", "p95, ms", "TPOT, ms", "p95, ms", "Limited by"]
        return text_table(title, columns, [[label, *row(at)] for label, at in points], left=0)

    by_rate = table("The fleet, as the rate rises", "Requests/s", [(figure(at.rate), at) for at in plan.rate_sweep])
    subject = "The fleet" if plan.prefill else "One replica"
    by_users = table(f"{subject}, as concurrency rises", "Users", [(f"{at.concurrency:,}", at) for at in plan.sweep])
    return Section("Under other loads", [each for each in (by_rate, by_users) if each.rows])


def launch_section(plan: Plan) -> Section:
    launch = plan.launch
    files = [f"printf '%s\\n' {shlex.quote(text)} > {name}" for name, text in launch.files.items()]
    prefill = ["# A prefill worker:", launch.prefill_command, "# A decode worker:"] if launch.prefill_command else []
    advice = [f"# {line}" for line in launch.advice]
    return Section("Launch", command="\n".join([*files, *prefill, launch.command, *advice]))


def benchmarks_section(plan: Plan) -> Section:
    launch, tool = plan.launch, plan.launch.benchmark_tool
    runs = [f"{command.replace(tool, 'bench')}  # {purpose}" for purpose, command in launch.benchmarks.items()]
    script = "\n".join([f'bench() {{ {tool} "$@"; }}', *runs])
    return Section(
        "To check this forecast, use `roofcast bench URL`, or give these benchmarks' results to `roofcast validate`",
        command=script,
    )
