"""What every engine's dialect offers: the facts that its server states, and how busy that server is."""

import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from ..client import Client

Facts = dict[str, Any]  # `checkpoint`, `untuned`, `data_parallel_size` and fields of Setup, as the server spells them


class Activity(NamedTuple):
    """A server's gauges, and its counters since it started. One that the server does not give is None."""

    running: float | None = None
    waiting: float | None = None
    requests: float | None = None
    output_tokens: float | None = None
    preemptions: float | None = None
    cached_tokens: float | None = None
    drafts: float | None = None
    accepted_tokens: float | None = None

    def since(self, earlier: "Activity", counter: str) -> float | None:
        now, then = getattr(self, counter), getattr(earlier, counter)
        return None if now is None else now - (then or 0)


class Dialect(ABC):
    engine: ClassVar[str]
    metrics_path = "/metrics"
    metric_names: ClassVar[Mapping[str, str]] = {}  # by the field of Activity
    log_patterns: ClassVar[Mapping[str, str]] = {}  # by the fact that the one group holds
    untuned_patterns: ClassVar[Mapping[str, str]] = {}  # by the kernel that the line says has no tuned settings

    def __init__(self, client: Client, listing: Mapping[str, Any]) -> None:
        """`listing` is the server's entry for its model in /v1/models."""
        self.client, self.listing = client, listing

    @abstractmethod
    async def facts(self) -> Facts:
        """What the server says of itself, without a request to its model."""

    def pool_bounds(self, known: Facts) -> tuple[int, int] | None:
        """The least and the most that the KV pool can hold, if that follows from other facts."""
        return None

    def facts_in_reply(self, fingerprint: str) -> Facts:
        return {}

    def facts_in_log(self, log: str) -> Facts:
        """The facts in a start-up log. A line may come twice, the first time from a trial, so the last counts."""
        found = {fact: re.findall(pattern, log) for fact, pattern in self.log_patterns.items()}
        untuned = [kernel for kernel, pattern in self.untuned_patterns.items() if re.search(pattern, log)]
        return {fact: values[-1].replace(",", "") for fact, values in found.items() if values} | {"untuned": untuned}

    async def activity(self) -> Activity:
        totals: dict[str, float] = defaultdict(float)
        for sample in await self.samples():
            totals[sample.name] += sample.value if math.isfinite(sample.value) else 0
        return Activity(**{field: totals.get(name) for field, name in self.metric_names.items()})

    async def samples(self) -> list[Sample]:
        """The server's Prometheus samples, which are none if its metrics are off."""
        text = await self.client.text(self.metrics_path) or ""
        with suppress(ValueError, IndexError):
            return [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        return []
