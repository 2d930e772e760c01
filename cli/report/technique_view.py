"""What a plan says of speculation, prefill workers and `--optimize`."""

from collections.abc import Iterator

from ...roofline.api import ColocatedBaseline, Optimized, Plan
from ..terminal import figure, gib, percent
from .document import Section, text_table
from .words import counted, describe_layout, money

_UNFINISHED = " The search reached its limit on simulation before every setting was tried."


def techniques(plan: Plan) -> Iterator[str]:
    if drafts := plan.speculation:
        assumed = " (assumed)" if drafts.is_assumed else ""
        yield (
            f"Speculation: {drafts.method} drafts {counted(drafts.draft_tokens, 'token')} per step, with a mean"
            f" acceptance length of {drafts.acceptance_length:g}{assumed}. Replies are {drafts.speed_up:.2f}× as fast"
            f" as without it, and the drafter takes {gib(drafts.drafter_bytes)} on each GPU."
            f" {_speculation_limit(drafts.stops_paying_at)}."
        )
    if pool := plan.prefill:
        yield (
            f"Prefill: {counted(pool.replicas, 'worker')} of {describe_layout(pool.layout)} on {pool.layout.gpu_name}"
            f" ({pool.source}), at {percent(pool.utilisation)} utilisation. Sending a prompt's KV cache to a decode"
            f" worker takes {figure(pool.transfer_ms)} ms at {pool.network_gbps:,.10g} Gb/s per GPU."
        )
    if plan.versus:
        yield _versus(plan, plan.versus)
    if optimized := plan.optimized:
        unfinished = "" if optimized.is_complete else _UNFINISHED
        yield f"Optimised: {chosen_settings(optimized)}.{unfinished}"


def _speculation_limit(requests: int | None) -> str:
    if requests == 1:
        return "It gives no speed-up on this card, even for a single request"
    if requests:
        return f"The speed-up is gone once a replica runs {requests:,} requests at once"
    return "It gives a speed-up at any batch size"


def chosen_settings(optimized: Optimized) -> str:
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in optimized.settings.items())
    return flags or "the defaults are kept, since no other setting saves a replica"


def _versus(plan: Plan, versus: ColocatedBaseline) -> str:
    if not (colocated := versus.ordinary):
        return "No colocated fleet (prefill and decode on the same GPUs) can serve this workload."
    bill = f" at {money(colocated.cost_per_hour)} an hour" if colocated.cost_per_hour else ""
    return (
        f"Disaggregation {'beats' if versus.split_wins else 'does not beat'} the best colocated fleet, which needs"
        f" {counted(colocated.gpus, 'GPU')}{bill} ({counted(colocated.replicas, 'replica')} of"
        f" {describe_layout(colocated.layout)}). The p95 TPOT is {figure(colocated.tpot_ms.p95)} ms colocated and"
        f" {figure(plan.tpot_ms.p95)} ms disaggregated."
    )


def frontier_section(plan: Plan, optimized: Optimized) -> Section:
    rows = [
        [describe_layout(at.layout), at.kv_dtype, f"{at.users:,}", figure(at.tok_s_per_user), figure(at.tok_s_per_gpu)]
        for at in optimized.frontier
    ]
    columns = ["Replica", "KV", "Users", "Tokens/s per user", f"Tokens/s per {'decode GPU' if plan.prefill else 'GPU'}"]
    title = "The highest throughput per GPU at each speed per user"
    return Section("The frontier", [text_table(title, columns, rows, left=2)])
