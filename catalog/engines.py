"""Facts about serving engines, by version: their defaults, how they schedule, and what they add to a step."""

import sys
from functools import cache
from typing import Any

import msgspec
from packaging.version import InvalidVersion, Version

from .errors import InputError, did_you_mean
from .files import GIB, read_data
from .gpus import Gpu
from .overheads import Overheads, shipped_overheads


class Reserve(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """KV cache that is reserved for replies at admission. The default reserves whole replies, so none is preempted."""

    tokens: int = sys.maxsize  # the most that is counted of one reply
    first_share: float = 1.0  # of what running requests have left; it falls to `last_share` over `steps`
    last_share: float = 1.0
    steps: int = 1
    steps_ahead: int = 0  # after a preemption, the share is of the replies so far and this many tokens more


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    chunked_prefill: bool  # a prompt may be split over steps
    mixed_batches: bool  # prompts share steps with decodes, rather than stalling them
    async_scheduling: bool  # the host prepares a step while the device runs the one before
    holds_steps: int = 0  # the longest that prompts wait, under data-parallel attention, for every rank to have one
    reserve: Reserve | None = None  # with none, it admits on the prompt alone


class Tier(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Defaults for cards of at least `from_gib`."""

    from_gib: int
    max_num_batched_tokens: int
    max_num_seqs: int
    graph_batches: tuple[int, int] = (0, 0)  # below TP 4, and from there
    prefill_graphs: int = 0
    least_reserve_mib: int = 0


class EngineSpec(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    title: str
    version: Version
    oldest: str  # of the versions that the catalog describes
    newest: str
    policy: Policy
    overheads: Overheads
    block_size: int
    logit_bytes: float  # at the peak of sampling, for each sequence and each word of the vocabulary
    buffers_gib: float  # library workspaces
    collectives_gib: float  # NCCL and all-reduce buffers, under tensor parallelism
    tiers: tuple[Tier, ...]
    lowest_tier_cards: tuple[str, ...] = ()
    copies_shared_expert_of: tuple[str, ...] = ()  # families whose shared expert it copies once for each GPU
    memory_fraction: float | None = None  # None: the engine works it out
    pcie_collectives_gib: float = 0.3  # with no NVLink to map buffers over
    graph_tokens: int = 0  # the most in a step with a prompt that is still replayed from CUDA graphs
    state_in_blocks: bool = False  # recurrent state is kept in the pool's own blocks
    state_ratio: float = 0  # or else it has a pool of its own, this large beside the KV pool,
    state_slots: int = 1  # of which each running request takes so many slots
    window_share: float = 0  # the tokens that windowed layers get, over those of full ones; 0 where it is not fixed
    window_shares: dict[str, float] = {}  # for families that differ
    counts_steps_in_flight: bool = False  # when it checks that windowed layers have room for one request
    expert_multiples: tuple[int, int] = (1, 1)  # to which MXFP4 experts' width and hidden size are padded
    least_capability: dict[str, tuple[int, int]] = {}  # by the precision of the weights
    block_fp8_on: tuple[int, ...] | None = None  # major compute capabilities; None for any that runs FP8
    block_fp8_experts_on: tuple[int, ...] | None = None
    forces_fp8_cache: tuple[str, ...] = ()  # families
    video_tokens: dict[str, int] = {}  # of the video that it tries at start-up, by family, where that outgrows an image
    most_sequences: int = sys.maxsize  # that it starts with
    refuses_fp16: tuple[str, ...] = ()  # families
    sparse_attention_on: tuple[int, ...] | None = None  # major compute capabilities; None where that is not known
    flashinfer_for_experts_on: tuple[int, int] | None = None  # a compute capability where its default garbles them
    benchmark_module: str = ""
    features: dict[str, str] = {}  # the release that added each, or "never"; unlisted ones are in every release

    def has(self, feature: str) -> bool:
        first = self.features.get(feature, "0")
        return first != "never" and self.version.release >= Version(first).release

    def arrival_of(self, feature: str) -> str:
        """A sentence that tells the user how to get a feature which this version lacks."""
        first = self.features[feature]
        return (
            "Choose another --engine." if first == "never" else f"That came in {first}: give a later --engine-version."
        )

    @property
    def version_warning(self) -> str | None:
        """A warning if the catalog does not describe this version. A later patch release counts as described."""
        oldest, newest = Version(self.oldest), Version(self.newest)
        if oldest.release <= self.version.release and self.version.release[:2] <= newest.release[:2]:
            return None
        return f"roofcast knows {self.title} {oldest} to {newest}. The defaults and flags of {self.version} may differ."

    def tier(self, gpu: Gpu) -> Tier:
        if gpu.id.startswith(self.lowest_tier_cards):
            return self.tiers[0]
        return [tier for tier in self.tiers if gpu.memory_bytes >= tier.from_gib * GIB][-1]


def engine_names() -> list[str]:
    return list(read_data("engines.toml"))


@cache
def find_engine_spec(name: str, version: str | None = None) -> EngineSpec:
    """The spec of an engine at a version, by default the newest that the catalog describes."""
    entries = read_data("engines.toml")
    spellings = {alias: key for key, entry in entries.items() for alias in (key, *entry.get("aliases", ()))}
    if not (key := spellings.get(name.strip().casefold().replace("_", "-"))):
        raise InputError(f"Unknown engine {name!r}.{did_you_mean(name, entries)} Choose from {', '.join(entries)}.")
    entry = entries[key]
    try:
        parsed = Version(version or entry["newest"])
    except InvalidVersion:
        raise InputError(f"{version!r} is not a version of {entry['title']}. Write it as {entry['newest']}.") from None
    facts: dict[str, Any] = {**entry, "name": key, "version": parsed}
    for release in entry["releases"]:
        if Version(release["since"]) <= Version(parsed.base_version):
            facts |= release
    facts["policy"] = entry["policy"] | {"async_scheduling": parsed.release >= Version(entry["async_since"]).release}
    facts["overheads"] = shipped_overheads(key)
    return msgspec.convert(facts, EngineSpec)
