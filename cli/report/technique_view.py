"""What a plan says of speculation, prefill workers and `--optimize`."""

from collections.abc import Iterator

from ...roofline.api import ColocatedBaseline, Optimized, Plan
from ..terminal import figure, gib, percent
from .document import Section, text_table
from .words import counted, describe_layout, money


def techniques(plan: Plan) -> Iterator[str]:
    if drafts := plan.speculation:
        fades = drafts.stops_paying_at
        yield (
            f"Speculation: {drafts.method} drafts {drafts.draft_tokens}, and a step emits {drafts.acceptance_length:g}"
            f"{' (assumed)' * drafts.is_assumed}. Replies come at {drafts.speed_up:.2f}× their speed without, and the"
            f" drafter takes {gib(drafts.drafter_bytes)} a GPU. {pays_until(fades)}."
        )
    if pool := plan.prefill:
        yield (
            f"Prefill: {counted(pool.replicas, 'worker')} of {describe_layout(pool.layout)} on {pool.layout.gpu_name}"
            f" ({pool.source}), {percent(pool.utilisation)} used. A prompt's cache takes {figure(pool.transfer_ms)} ms"
            f" to cross {pool.network_gbps:,.10g} Gb/s a GPU, and"
            f" handing it over adds {pool.handover_ms:,.0f} ms (fitted)."
        )
    if plan.versus:
        yield _versus(plan, plan.versus)
    if optimized := plan.optimized:
        unfinished = " The search reached its limit on simulation before every setting was tried." * (
            not optimized.is_complete
        )
        yield f"Optimised: {chosen_settings(optimized)}.{unfinished}"


def pays_until(requests: int | None) -> str:
    if requests == 1:
        return "It never pays on this card"
    return f"It stops paying at {requests:,} requests on a replica" if requests else "It pays at any batch"


def chosen_settings(optimized: Optimized) -> str:
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in optimized.settings.items())
    return flags or "no setting saves a replica over the defaults"


def _versus(plan: Plan, versus: ColocatedBaseline) -> str:
    if not (ordinary := versus.ordinary):
        return "No ordinary fleet can do this job."
    bill = f" at {money(ordinary.cost_per_hour)} an hour" if ordinary.cost_per_hour else ""
    return (
        f"Disaggregation {'beats' if versus.split_wins else 'does not beat'} the ordinary fleet, which takes"
        f" {counted(ordinary.gpus, 'GPU')}{bill} as {ordinary.replicas:,} × {describe_layout(ordinary.layout)}; its p95"
        f" TPOT is {figure(ordinary.tpot_ms.p95)} ms against {figure(plan.tpot_ms.p95)} ms here."
    )


def frontier_section(plan: Plan, optimized: Optimized) -> Section:
    rows = [
        [describe_layout(at.layout), at.kv_dtype, f"{at.users:,}", figure(at.tok_s_per_user), figure(at.tok_s_per_gpu)]
        for at in optimized.frontier
    ]
    columns = ["Replica", "KV", "Users", "Tokens/s a user", f"Tokens/s a {'decode ' * bool(plan.prefill)}GPU"]
    return Section("The frontier", [text_table("The most for a GPU, at each speed for a user", columns, rows, left=2)])
