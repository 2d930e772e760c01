"""How an engine lays out its KV pool, including for sliding-window and recurrent layers."""

from __future__ import annotations

from math import ceil
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from ...catalog.models import Recurrent
from ..memory.paging import CacheGroup, Paging, paging
from ..parallel.sharding import Stage

if TYPE_CHECKING:
    from .setup import Deployment

_BLOCK_MULTIPLE = 16  # of attention kernels


class KvLayout(NamedTuple):
    paging: Paging
    bytes: int
    required_bytes: int  # for the engine to start
    state_bytes: int = 0  # set apart for recurrent state
    most_running: int | None = None
    max_num_seqs_limit: int | None = None  # above which the engine does not start
    request_state_bytes: int = 0  # of one copy of a request's state, where that is set apart
    has_slots: bool = False  # each sequence has a whole context set aside


def paged_kv_layout(deployment: Deployment, stage: Stage, room: int, step_tokens: int) -> KvLayout:
    spec, length, pages = deployment.engine.spec, deployment.max_model_len, pages_of(deployment, stage)
    is_hybrid = pages.groups and any(isinstance(mixer, Recurrent) for layer, _ in stage.kinds for mixer in layer.mixers)
    if spec.state_in_blocks and is_hybrid:
        return _with_state_in_blocks(deployment, stage, room)
    if spec.window_share:
        pages = _with_fixed_windows(pages, spec.window_shares.get(deployment.model.family, spec.window_share))
    if spec.state_ratio and is_hybrid:
        ratio = deployment.setup.state_ratio or spec.state_ratio
        state = round(room * ratio / (1 + ratio))
        running = state // pages.state_bytes // spec.state_slots
        each, pages = pages.state_bytes, replace(pages, state_bytes=0)
        return KvLayout(pages, room - state, pages.sequence_bytes(length), state, running, request_state_bytes=each)
    # A window's old blocks are let go only after the steps in flight have ended.
    in_flight = step_tokens * (deployment.parallelism.pp + 1 if spec.counts_steps_in_flight else 1)
    held = 0 if spec.window_share else ceil(in_flight / pages.block_size)
    groups = tuple(replace(group, most_blocks=group.most_blocks and group.most_blocks + held) for group in pages.groups)
    return KvLayout(pages, room, replace(pages, groups=groups).sequence_bytes(length))


def pages_of(deployment: Deployment, stage: Stage) -> Paging:
    return _with_drafts(deployment, paging(stage, deployment.kv_dtype, deployment.engine.spec.block_size))


def _with_drafts(deployment: Deployment, pages: Paging) -> Paging:
    """The paging with room for speculation: each drafted token has a KV slot, and a recurrent state to go back to."""
    drafts = deployment.speculation.tokens if deployment.speculation else 0
    token_bytes = sum(group.block_bytes for group in pages.groups) // pages.block_size
    states = 1 if deployment.engine.spec.state_ratio else 1 + drafts  # a pool that is set apart has its own slots
    return replace(pages, state_bytes=states * pages.state_bytes + drafts * token_bytes)


def _with_state_in_blocks(deployment: Deployment, stage: Stage, room: int) -> KvLayout:
    """A layout in which all layers' pages are of one size: blocks grow until they hold a state, which is padded."""
    engine, kv_dtype = deployment.engine, deployment.kv_dtype
    caching = [(layer.kv_bytes(1, kv_dtype), count) for layer, count in stage.kinds if layer.kv_bytes(1)]
    recurring = [(layer.state_bytes, count) for layer, count in stage.kinds if layer.state_bytes]
    token_bytes, state_bytes = max(caching)[0], max(recurring)[0]
    block_size = max(engine.spec.block_size, _BLOCK_MULTIPLE * ceil(state_bytes / token_bytes / _BLOCK_MULTIPLE))
    counts = [sum(count for _, count in kinds) for kinds in (caching, recurring)]
    block_bytes = block_size * token_bytes * min(counts)
    pages = replace(paging(stage, kv_dtype, block_size), state_bytes=ceil(counts[1] / min(counts)) * block_bytes)
    pages = _with_drafts(deployment, pages)
    limit = room // block_bytes if engine.has("state_block_check") else None
    required, running = pages.sequence_bytes(deployment.max_model_len), room // pages.sequence_bytes(1)
    return KvLayout(pages, room, required, most_running=running, max_num_seqs_limit=limit)


def _with_fixed_windows(pages: Paging, share: float) -> Paging:
    """The paging in which windowed layers get `share` of the tokens that full ones do, whatever the window.

    A request that is within the window then takes more of their part than of the rest.
    """
    full = sum(group.block_bytes for group in pages.groups if not group.most_blocks)
    windowed = sum(group.block_bytes for group in pages.groups if group.most_blocks)
    if not (full and windowed) or share == 1:
        return replace(pages, groups=(CacheGroup(full + windowed, None),)) if windowed else pages
    block_bytes = round(full + share * windowed)
    window = min(group.most_blocks for group in pages.groups if group.most_blocks)
    groups = CacheGroup(block_bytes, None), CacheGroup(round(block_bytes * (1 / share - 1)), window)
    return replace(pages, groups=groups)
