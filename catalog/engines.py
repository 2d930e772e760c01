"""Serving engines: what their memory fraction means, and their defaults, by version."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import msgspec
from packaging.version import InvalidVersion, Version

from .errors import InputError, did_you_mean
from .files import GIB
from .gpus import Gpu


class Tier(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Defaults for cards of at least `from_gib`."""

    from_gib: int
    max_num_batched_tokens: int
    max_num_seqs: int
    graph_batches: tuple[int, int] = (0, 0)  # below TP 4, and from there
    prefill_graphs: int = 0
    least_reserve_mib: int = 0


class MemoryRules(msgspec.Struct, frozen=True):
    fraction_of: Literal["card", "card_with_graphs", "card_with_margin", "free_before_weights", "free_after_warm_up"]
    block_size: int
    logit_bytes: float  # at the peak of sampling, for each sequence and each word of the vocabulary
    buffers_gib: float  # library workspaces
    collectives_gib: float  # NCCL and all-reduce buffers, under tensor parallelism
    tiers: tuple[Tier, ...]
    lowest_tier_cards: tuple[str, ...] = ()
    copies_shared_expert_of: tuple[str, ...] = ()  # families whose shared expert it copies once for each GPU
    memory_fraction: float | None = None  # None: the engine works it out from a reserve


class Engine(msgspec.Struct, frozen=True):
    name: str
    title: str
    version: Version
    memory: MemoryRules

    @property
    def version_warning(self) -> str | None:
        """Where the version lies outside those that the catalog describes. A later patch changes no defaults."""
        oldest, newest = (Version(_sheets()[self.name][end]) for end in ("oldest", "newest"))
        if oldest.release <= self.version.release and self.version.release[:2] <= newest.release[:2]:
            return None
        return f"roofcast knows {self.title} {oldest} to {newest}. The defaults and flags of {self.version} may differ."

    def tier(self, gpu: Gpu) -> Tier:
        if gpu.id.startswith(self.memory.lowest_tier_cards):
            return self.memory.tiers[0]
        return [tier for tier in self.memory.tiers if gpu.memory_bytes >= tier.from_gib * GIB][-1]


@cache
def find_engine(name: str = "vllm", version: str | None = None) -> Engine:
    """With no version, the newest that the catalog describes."""
    sheets = _sheets()
    spellings = {alias: key for key, sheet in sheets.items() for alias in (key, *sheet.get("aliases", ()))}
    if not (key := spellings.get(name.strip().casefold().replace("_", "-"))):
        raise InputError(f"Unknown engine {name!r}.{did_you_mean(name, sheets)} Choose from {', '.join(sheets)}.")
    sheet = sheets[key]
    try:
        parsed = Version(version or sheet["newest"])
    except InvalidVersion:
        raise InputError(f"{version!r} is not a version of {sheet['title']}. Write it as {sheet['newest']}.") from None
    facts: dict[str, Any] = {}
    for release in sheet["releases"]:
        if Version(release["since"]) <= Version(parsed.base_version):
            facts |= release
    return Engine(key, sheet["title"], parsed, msgspec.convert(facts, MemoryRules))


@cache
def _sheets() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("engines.toml").read_text(encoding="utf-8"))
