"""A plan in words and tables, for the terminal and the page: the answer first, then what it rests on."""

from collections.abc import Iterator

from ...roofline.planning.answer import Fleet, FleetOption, Layout, Load, Plan
from ...roofline.planning.cost import Cost
from ...roofline.workload.metrics import METRIC_NAMES, Latency, Throughput
from ..terminal import figure, gib, percent, say
from .document import Section, text_table
from .text import print_section


def show_plan(plan: Plan) -> None:
    say(headline(plan), "bold")
    for line in summary(plan):
        say(line)
    for problem in problems(plan):
        say(problem, "bold red")
    say()
    for section in sections(plan):
        print_section(section)


def sections(plan: Plan) -> Iterator[Section]:
    yield _forecast(plan)
    yield _memory(plan)
    if len(plan.scenarios) > 1:
        yield _scenarios(plan)
    if plan.fleet.outages or plan.fleet.runners_up:
        yield _fleet(plan.fleet, plan.load)
    if plan.cost:
        yield _cost(plan.cost)
    if plan.sweep:
        yield _sweep(plan)
    yield from _launch(plan)


def describe_layout(layout: Layout) -> str:
    stages = f", PP {layout.pp}" if layout.pp > 1 else ""
    return f"TP {layout.tp}{stages}{', expert parallel' if layout.expert_parallel else ''}"


def describe_load(load: Load) -> str:
    arrivals = f"{load.rate:,.4g} requests/s" if load.rate else counted(load.concurrency or 1, "user")
    run = f", {counted(load.requests, 'request')} in all" if load.requests else ""
    return f"{arrivals}, {load.input_len:,} tokens in and {load.output_len:,} out{run}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_range(value: Latency | Throughput) -> str:
    return f"{figure(value.low)} – {figure(value.high)}" if value.low < value.high else ""


def headline(plan: Plan) -> str:
    return f"{plan.model}{' (estimated)' if plan.estimated else ''} on {plan.fleet.gpus:,} × {plan.layout.gpu_name}"


def summary(plan: Plan) -> Iterator[str]:
    fleet, spec = plan.fleet, plan.calibration.source == "spec"
    spares = f" ({fleet.spare:,} spare)" if fleet.spare else ""
    router = f" behind a {fleet.router} router" if fleet.replicas > 1 else ""
    yield (
        f"{counted(fleet.replicas, 'replica')}{spares} of {describe_layout(plan.layout)}{router};"
        f" {plan.layout.weights} weights, {plan.memory.kv_dtype} KV; {plan.engine} {plan.engine_version}"
    )
    if fleet.minimum_gpus and (fleet.sized_for_rate or fleet.sized_by):
        cause = f" The count is set by {fleet.sized_by}." if fleet.sized_by else ""
        yield f"Minimum, with no headroom or spares: {counted(fleet.minimum_gpus, 'GPU')}.{cause}"
    yield f"Load: {describe_load(plan.load)}{f' (scenario {plan.load.name})' if len(plan.scenarios) > 1 else ''}"
    if limits := [f"{METRIC_NAMES[metric]} {limit:,.10g} ms" for metric, limit in plan.targets.limits.items()]:
        yield f"Targets, at {plan.targets.statistic}: {', '.join(limits)}"
    yield f"Timings: {plan.calibration.description}"
    if not spec:
        yield f"Engine overheads: {plan.calibration.engine_overheads}"
    yield from plan.notes


def problems(plan: Plan) -> list[str]:
    return [f"This fleet does not hold: {problem}." for problem in plan.problems]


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
    else:
        table = text_table("", ["", "Calibrated", "Range", "p50", "p95", "p99", "Datasheet"], rows)
    energy = f" {figure(plan.joules_per_token)} J per output token." if plan.joules_per_token else ""
    hits = f" {percent(plan.cache_hit_share)} of prompt tokens were cached." if plan.cache_hit_share else ""
    limit = (
        f"Limited by {plan.limit}. Mean batch {max(1, plan.mean_batch):,.0f}; KV pool {percent(plan.pool_use)} used"
        f" ({percent(plan.peak_pool_use)} at peak).{hits}{energy}"
    )
    return Section("Latency and throughput", [table], [limit])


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
    pool = (
        f"A replica's pool holds {memory.kv_pool_tokens:,} tokens: {counted(plan.requests_that_fit, 'request')} of"
        f" {plan.load.input_len + plan.load.output_len:,}, or {plan.requests_that_fit_at_max_len:,} at --max-model-len"
        f" {plan.max_model_len:,}."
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
    columns = ["Scenario", "Load", "Used", "p95 TTFT", "p95 TPOT", "Holds"]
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
    columns = ["Card", "Replicas", "GPUs", "Used", "p95 TTFT", "p95 TPOT", "Per hour"][: len(rows[0])]
    title = "The fleet, then the runners-up" if fleet.runners_up else "The fleet"
    return Section("How many GPUs", [text_table(title, columns, rows, left=2)], list(_headroom(fleet, load)))


def _headroom(fleet: Fleet, load: Load) -> Iterator[str]:
    if fleet.replica_capacity and load.rate:
        overload = ", so one alone would be overloaded" if load.rate >= fleet.replica_capacity else ""
        yield f"One replica saturates at {figure(fleet.replica_capacity)} requests/s{overload}."
    if fleet.sized_for_rate and load.rate:
        planned = percent(load.rate / fleet.sized_for_rate)
        yield f"Sized at {planned} utilisation: the plan still holds at {figure(fleet.sized_for_rate)} requests/s."
    for outage in fleet.outages:
        used = f" at {percent(outage.utilisation)}" if outage.utilisation else ""
        left = f"{outage.replicas_left:,} left{used}; " if outage.replicas_left else ""
        yield f"Losing {outage.lost}: {left}{'; '.join(outage.problems) or 'the plan still holds'}."


def _cost(cost: Cost) -> Section:
    notes = [
        f"{cost.per_hour:,.2f} an hour: {figure(cost.per_million_output_tokens)} per million output tokens, or"
        f" {figure(cost.per_million_tokens)} counting input too."
    ]
    if cost.api_per_hour and cost.break_even_rate:
        beyond = "" if cost.breaks_even else ", which is more than this fleet can serve"
        notes.append(
            f"The API would cost {cost.api_per_hour:,.2f} an hour. Hosting breaks even at"
            f" {figure(cost.break_even_rate)} requests/s{beyond}."
        )
    return Section("Cost, at your prices and the usual load", notes=notes)


def _sweep(plan: Plan) -> Section:
    rows = [
        [
            f"{point.concurrency:,}",
            *map(figure, (point.output_tok_s.mean, point.ttft_ms.mean, point.ttft_ms.p95)),
            *map(figure, (point.tpot_ms.mean, point.tpot_ms.p95)),
            point.limit,
        ]
        for point in plan.sweep
    ]
    columns = ["Users", "Tokens/s", "TTFT ms", "p95", "TPOT ms", "p95", "Limit"]
    return Section("Under other loads", [text_table("One replica, as concurrency rises", columns, rows, left=0)])


def _launch(plan: Plan) -> Iterator[Section]:
    launch, tool = plan.launch, plan.launch.benchmark_tool
    yield Section("Launch", command="\n".join([launch.command, *(f"# {advice}" for advice in launch.advice)]))
    runs = [f"{command.replace(tool, 'bench')}  # {purpose}" for purpose, command in launch.benchmarks.items()]
    script = "\n".join([f'bench() {{ {tool} "$@"; }}', *runs])
    yield Section("Check it, then give the results to `roofcast validate`", command=script)
