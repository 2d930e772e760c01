"""What a plan assumes where its question is silent, and the sentences that say so."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from ..forecast.replica import ReplicaModel
from ..forecast.scheduler_config import HOST_TRANSFER
from ..workload.workload import DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN, Workload


def with_lengths(workload: Workload, context: int | None) -> Workload:
    """The workload with a default for any length that was not given, within the context."""
    return replace(workload, **_assumed_lengths(workload, context))


def traffic_notes(workload: Workload, context: int | None) -> Iterator[str]:
    yield from workload.origin
    if workload.turns > 1:
        yield f"Chats of {workload.turns} turns, each adding its prompt and its reply to the context."
    is_timed = workload.think_time or workload.conversations or workload.follows_ids
    if workload.has_chats and workload.design_rate and not is_timed:
        yield "Assuming that users send a chat's next turn at once. With a pause (--think-time), caches may evict it."
    if workload.trace:
        yield workload.trace.summary
    if assumed := _assumed_lengths(workload, context):
        lengths = " and ".join(f"{tokens:,} tokens {name.removesuffix('put_len')}" for name, tokens in assumed.items())
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in assumed)
        yield f"Assuming {lengths} ({flags})."


def server_notes(replica: ReplicaModel) -> Iterator[str]:
    deployment = replica.deployment
    if (speculation := deployment.speculation) and not speculation.given_length:
        yield (
            f"Assuming that a step emits {speculation.acceptance_length:g} tokens, as is usual for this method."
            " It depends on the text, so the range is wide: give --acceptance-length."
        )
    if size := deployment.setup.kv_offload:
        rate, origin = replica.config.pool.host_rate / 1e9, replica.calibration.origin_of(HOST_TRANSFER)
        origin = "datasheet" if origin == "spec" else origin
        yield f"{size:,.4g} GiB of host cache a replica, read at {rate:.0f} GB/s a GPU ({origin})."


def _assumed_lengths(workload: Workload, context: int | None) -> dict[str, int]:
    usual = {} if workload.trace else {"input_len": DEFAULT_INPUT_LEN, "output_len": DEFAULT_OUTPUT_LEN}
    scale = min(
        1,
        ((context or math.inf) - (workload.shared_prefix if workload.turns > 1 else 0))
        / workload.turns
        / (DEFAULT_INPUT_LEN + DEFAULT_OUTPUT_LEN),
    )
    return {name: max(1, int(scale * tokens)) for name, tokens in usual.items() if not getattr(workload, name)}
