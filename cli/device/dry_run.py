"""`roofcast probe --dry-run`: what a probe of a card would do."""

from ...catalog.errors import InfeasibleError
from ...catalog.gpus import find_gpu
from ...probes import suite
from ...probes.dry_run import DryRun, PlannedCase, dry_run
from ..commands.show import skip_remarks
from ..terminal import gib, note, print_json, print_table, say


def show_dry_run(gpu: str, only: str | None, quick: bool, may_tune: bool, as_json: bool) -> int:
    card = find_gpu(gpu)
    plan = dry_run(card, suite.select(only), quick, may_tune)
    if as_json:
        print_json(plan)
    else:
        _show(plan, card.name)
    if plan.warm:
        first = plan.warm[0]
        note(f"{len(plan.warm)} cases would find operands in the L2 cache, such as {first.op} by {first.impl}.", "red")
    return InfeasibleError.exit_code if plan.warm else 0


def _show(plan: DryRun, name: str) -> None:
    say(f"A {'quick' if plan.quick else 'full'} probe of {name} would time {len(plan.cases):,} cases.", "bold")
    say("These are estimates from its datasheet. Nothing was run.\n")
    kernels: dict[tuple[str, str], list[PlannedCase]] = {}
    for case in plan.cases:
        kernels.setdefault((case.op.name, case.impl), []).append(case)
    rows = [
        [
            *kernel,
            " ".join(dict.fromkeys(case.op.dtype for case in cases)),
            f"{len(cases):,}",
            gib(max(case.peak_bytes for case in cases)),
            f"{sum(case.seconds for case in cases):,.1f}",
        ]
        for kernel, cases in kernels.items()
    ]
    if rows:
        print_table("", ["Operation", "Provider", "Dtypes", "Cases", "Peak memory", "Seconds"], rows, left=3)
    for remark in skip_remarks(plan.skips, "Would skip"):
        say(remark)
    say(f"Peak memory: {gib(plan.peak_bytes)} of {gib(plan.free_bytes)}")
    tuning = ", with a brief tuning unless `roofcast tune` has run" if plan.tunes_first else ""
    say(f"Expected time: {plan.expected_seconds / 60:,.1f} minutes on a host with 16 cores{tuning}")
    if plan.first_build_seconds:
        say(f"The first time, FlashInfer and Humming build for about {plan.first_build_seconds / 60:,.0f} minutes more")
    if laps := [case.caches_a_lap for case in plan.cases if case.caches_a_lap is not None]:
        say(f"Cold operands: at least {min(laps):.1f} times the L2 cache's size is read between two uses of any one")
