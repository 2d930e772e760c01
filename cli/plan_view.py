"""A plan in the terminal: the answer first, then what it rests on."""

from ..roofline.serving.answer import Fleet, Layout, Load, Option, Plan
from ..roofline.serving.cost import Cost
from ..roofline.serving.forecast import METRIC_NAMES, Latency, Throughput
from .terminal import figure, gib, percent, print_table, say, warn


def show_plan(plan: Plan) -> None:
    _show_summary(plan)
    _show_forecast(plan)
    _show_memory(plan)
    if len(plan.scenarios) > 1:
        _show_scenarios(plan)
    if plan.fleet.outages or plan.fleet.runners_up:
        _show_fleet(plan.fleet, plan.load)
    if plan.cost:
        _show_cost(plan.cost)
    if plan.sweep:
        _show_sweep(plan)
    _show_launch(plan)
    for warning in plan.warnings:
        warn(warning)


def describe_layout(layout: Layout) -> str:
    stages = f", PP {layout.pp}" if layout.pp > 1 else ""
    return f"TP {layout.tp}{stages}{', expert parallel' if layout.expert_parallel else ''}"


def describe_load(load: Load) -> str:
    arrivals = f"{load.rate:,.4g} requests/s" if load.rate else _counted(load.concurrency or 1, "user")
    run = f", {_counted(load.requests, 'request')} in all" if load.requests else ""
    return f"{arrivals}, {load.input_len:,} tokens in and {load.output_len:,} out{run}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _range(value: Latency | Throughput) -> str:
    return f"{figure(value.low)} – {figure(value.high)}" if value.low < value.high else ""


def _show_summary(plan: Plan) -> None:
    fleet, spec = plan.fleet, plan.calibration.source == "spec"
    spares = f" ({fleet.spare:,} spare)" if fleet.spare else ""
    say(f"{plan.model}{' (estimated)' if plan.estimated else ''} on {fleet.gpus:,} × {plan.layout.gpu_name}", "bold")
    say(
        f"{_counted(fleet.replicas, 'replica')}{spares} of {describe_layout(plan.layout)}; {plan.layout.weights}"
        f" weights, {plan.memory.kv_dtype} KV; {plan.engine} {plan.engine_version}"
    )
    say(f"Load: {describe_load(plan.load)}{f' (scenario {plan.load.name})' if len(plan.scenarios) > 1 else ''}")
    if limits := [f"{METRIC_NAMES[metric]} {limit:,.10g} ms" for metric, limit in plan.targets.limits.items()]:
        say(f"Targets, at {plan.targets.statistic}: {', '.join(limits)}")
    say(f"Timings: {plan.calibration.description}")
    if not spec:
        say(f"Engine overheads: {plan.calibration.engine_overheads}")
    for line in plan.notes:
        say(line)
    for problem in plan.problems:
        say(f"This fleet does not hold: {problem}.", "bold red")
    say()


def _show_forecast(plan: Plan) -> None:
    ceiling, rows = plan.ceiling, []
    for metric, name in METRIC_NAMES.items():
        value: Latency = getattr(plan, metric)
        tail = map(figure, (value.p50, value.p95, value.p99, getattr(ceiling, metric).mean))
        rows.append([f"{name[0].upper()}{name[1:]}, ms", figure(value.mean), _range(value), *tail])
    tokens = plan.output_tok_s
    rows.append(["Output tokens/s", figure(tokens.mean), _range(tokens), "", "", "", figure(ceiling.output_tok_s.mean)])
    if plan.load.concurrency:
        rows.append(["  if only decoding", figure(plan.decode_tok_s), "", "", "", "", figure(ceiling.decode_tok_s)])
    if plan.calibration.source == "spec":
        print_table("", ["", "Datasheet mean", "Real servers", "p50", "p95", "p99"], [row[:-1] for row in rows])
    else:
        print_table("", ["", "Calibrated", "Range", "p50", "p95", "p99", "Datasheet"], rows)
    energy = f" {figure(plan.joules_per_token)} J per output token." if plan.joules_per_token else ""
    say(
        f"Limited by {plan.limit}. Mean batch {max(1, plan.mean_batch):,.0f}; KV pool {percent(plan.pool_use)} used"
        f" ({percent(plan.peak_pool_use)} at peak).{energy}\n"
    )


def _show_memory(plan: Plan) -> None:
    memory = plan.memory
    lines = {
        "Weights": memory.weight_bytes,
        "Activations": memory.activation_bytes,
        "Runtime": memory.runtime_bytes,
        "KV pool": memory.kv_pool_bytes,
        "Left free": memory.unused_bytes,
        "Total": memory.total_bytes,
    }
    rows = [[name, gib(size), percent(size / memory.total_bytes)] for name, size in lines.items()]
    print_table("", ["Memory per GPU", "Size", "Share"], rows)
    say(
        f"A replica's pool holds {memory.kv_pool_tokens:,} tokens: {_counted(plan.requests_that_fit, 'request')} of"
        f" {plan.load.input_len + plan.load.output_len:,}, or {plan.requests_that_fit_at_max_len:,} at --max-model-len"
        f" {plan.max_model_len:,}.\n"
    )


def _show_scenarios(plan: Plan) -> None:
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
    print_table("", ["Scenario", "Load", "Used", "p95 TTFT", "p95 TPOT", "Holds"], rows, left=2)


def _option_row(option: Option) -> list[str]:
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


def _show_fleet(fleet: Fleet, load: Load) -> None:
    rows = [_option_row(option) for option in (fleet, *fleet.runners_up)]
    columns = ["Card", "Replicas", "GPUs", "Used", "p95 TTFT", "p95 TPOT", "Per hour"][: len(rows[0])]
    print_table("The fleet, then the runners-up" if fleet.runners_up else "The fleet", columns, rows, left=2)
    if fleet.replica_capacity and load.rate:
        overload = f", so {load.rate:,.4g} would overload it" if load.rate >= fleet.replica_capacity else ""
        say(f"One replica saturates at {figure(fleet.replica_capacity)} requests/s{overload}.")
    if fleet.sized_for_rate and load.rate:
        planned = percent(load.rate / fleet.sized_for_rate)
        say(f"Sized at {planned} utilisation: the plan holds up to {figure(fleet.sized_for_rate)} requests/s.")
    for outage in fleet.outages:
        used = f" at {percent(outage.utilisation)}" if outage.utilisation else ""
        left = f"{outage.replicas_left:,} left{used}; " if outage.replicas_left else ""
        say(f"Losing {outage.lost}: {left}{'; '.join(outage.problems) or 'the plan still holds'}.")
    say()


def _show_cost(cost: Cost) -> None:
    say("Cost, at your prices and the usual load", "bold")
    say(
        f"{cost.per_hour:,.2f} an hour: {figure(cost.per_million_output_tokens)} per million output tokens, or"
        f" {figure(cost.per_million_tokens)} counting input too."
    )
    if cost.api_per_hour and cost.break_even_rate:
        beyond = "" if cost.breaks_even else ", which is more than this fleet can serve"
        say(
            f"The API would cost {cost.api_per_hour:,.2f} an hour. Hosting breaks even at"
            f" {figure(cost.break_even_rate)} requests/s{beyond}."
        )
    say()


def _show_sweep(plan: Plan) -> None:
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
    print_table("One replica, as concurrency rises", columns, rows, left=0)


def _show_launch(plan: Plan) -> None:
    say("Launch", "bold")
    say(plan.launch.command)
    for advice in plan.launch.advice:
        say(f"# {advice}", "dim")
    say()
    say("Check it, then give the results to `roofcast validate`", "bold")
    tool = plan.launch.benchmark_tool
    say(f'bench() {{ {tool} "$@"; }}')
    for purpose, command in plan.launch.benchmarks.items():
        say(f"{command.replace(tool, 'bench')}  # {purpose}")
