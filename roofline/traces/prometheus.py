"""A workload from saved Prometheus scrapes of a running vLLM or SGLang."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from ...catalog.errors import InputError
from ...catalog.files import MIB, read_data, read_text
from ..arguments import checked
from ..options import number
from ..workload.lengths import Lengths
from ..workload.observed import Observed
from ..workload.trace import in_words

MAX_SCRAPES = 1000

_METRICS = {name: counted for counted, names in read_data("field_names.toml")["metrics"].items() for name in names}
_GAUGES = {name: gauge for gauge, names in read_data("field_names.toml")["gauges"].items() for name in names}
_EARLIEST_STAMP = 1e8
_SHORTEST_GAP = 5.0  # seconds between files' own times; any less, and they were probably copied together

_Counter = tuple[str, str, float]  # what it counts; total, sum, count or bucket; and a bucket's upper bound


class Scrape(msgspec.Struct, frozen=True):
    path: Path
    counters: dict[_Counter, float]  # summed over labels
    gauges: dict[str, float]
    model: str | None
    stamp: float | None
    started: float | None

    @property
    def requests(self) -> float:
        return self.counters.get(("requests", "total", 0)) or self.counters.get(("output", "count", 0), 0)


@checked
def read_scrapes(paths: Sequence[str | Path], interval: float | None = None, timed: bool = True) -> dict[str, Any]:
    """Fields of a Workload, for what one server did between its first scrape and its last, `interval` seconds apart.

    One scrape gives all that the server has done since it started, and no rate.
    """
    if not 0 < len(paths) <= MAX_SCRAPES:
        raise InputError(f"--metrics takes from 1 to {MAX_SCRAPES:,} files, not {len(paths):,}.")
    scrapes = [parse_scrape(read_text(Path(path), 16 * MIB), Path(path)) for path in paths]
    return scraped_fields(_in_order(scrapes, interval), interval, timed)


def scraped_fields(scrapes: list[Scrape], interval: float | None, timed: bool = True) -> dict[str, Any]:
    for earlier, later in pairwise(scrapes):
        if later.requests < earlier.requests or later.started != earlier.started:
            raise _restarted(earlier, later)
    first, last = scrapes[0], scrapes[-1]
    before = first.counters if scrapes[1:] else {}
    change = {key: value - before.get(key, 0) for key, value in last.counters.items()}
    if min(change.values()) < 0:
        raise _restarted(first, last)
    if not (requests := last.requests - (first.requests if before else 0)):
        when = f"between {first.path} and" if before else "before"
        raise InputError(f"No request ended {when} {last.path}. Scrape a busy server.")
    fields = _lengths("input", change, requests, last) | _lengths("output", change, requests, last)
    means = f"{fields['input_len']:,} tokens in and {fields['output_len']:,} out on average"
    found = [f"{requests:,.0f} requests", means]
    if queries := change.get(("queries", "total", 0)):
        fields["cache_hit"] = min(1.0, change.get(("hits", "total", 0), 0) / queries)
        found.append(f"{fields['cache_hit']:.0%} of prompt tokens cached")
    if timed:
        times, source = _times(scrapes, interval)
        rates = np.diff([scrape.requests for scrape in scrapes]) / np.diff(times)
        fields["rate"] = requests / (times[-1] - times[0])
        fields["peak_rate"] = max(float(rates.max()), fields["rate"]) if len(rates) > 1 else None
        found[0] += f" over {in_words(times[-1] - times[0])} (by {source}), {fields['rate']:,.3g} a second"
    names = " to ".join(dict.fromkeys(scrape.path.name for scrape in (first, last)))
    observed = _observed(scrapes, change, requests, fields.get("rate"))
    return fields | {"origin": (f"{names}: {'; '.join(found)}.",), "observed": observed}


def _observed(scrapes: list[Scrape], change: dict[_Counter, float], requests: float, rate: float | None) -> Observed:
    def milliseconds(name: str) -> float | None:
        count = change.get((name, "count", 0))
        return 1e3 * change.get((name, "sum", 0), 0) / count if count else None

    def gauge(name: str) -> float | None:
        """Its mean over the scrapes. The first is left out if the server had served nothing by then."""
        values = [each.gauges[name] for each in scrapes if name in each.gauges and each.requests]
        return fmean(values) if values else None

    preemptions = change.get(("preemptions", "total", 0))
    return Observed(
        model=scrapes[-1].model,
        requests=round(requests),
        rate=rate,
        ttft_ms=milliseconds("ttft"),
        tpot_ms=milliseconds("gap") or milliseconds("old_gap"),
        queue_ms=milliseconds("queue"),
        running=gauge("running"),
        waiting=gauge("waiting"),
        pool_use=gauge("pool_use"),
        preemptions=None if preemptions is None else round(preemptions),
        kv_pool_tokens=round(gauge("kv_pool_tokens") or 0) or None,
    )


def parse_scrape(text: str, path: Path) -> Scrape:
    """`path` names the scrape in messages."""
    counters: dict[_Counter, float] = defaultdict(float)
    gauges: dict[str, dict[object, float]] = defaultdict(dict)  # by data-parallel rank, which TP ranks repeat
    stamp, started, models, caches = None, None, set(), []
    try:
        text = "\n".join(line.strip() for line in text.splitlines())
        samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
        for sample in (each for each in samples if math.isfinite(each.value)):
            name, _, part = sample.name.rpartition("_")
            rank = sample.labels.get("engine") or sample.labels.get("dp_rank")
            if sample.name == "process_start_time_seconds":
                started = round(sample.value)
            elif sample.name in _GAUGES:
                gauges[_GAUGES[sample.name]][rank] = sample.value
            elif sample.name == "vllm:cache_config_info":
                caches.append(sample.labels)
            elif name in _METRICS and part in ("total", "sum", "count", "bucket"):
                counters[_METRICS[name], part, float(sample.labels.get("le", 0))] += sample.value
                stamp = float(sample.timestamp) if sample.timestamp else stamp
                models.add(sample.labels.get("model_name"))
    except (ValueError, IndexError) as error:
        raise InputError(f"{path} is not a Prometheus scrape. Save one with `curl SERVER/metrics > FILE`.") from error
    if not counters:
        raise InputError(f"{path} has no request metrics of vLLM, or of SGLang (which needs --enable-metrics).")
    if len(names := sorted(name for name in models if name is not None)) > 1:
        raise InputError(f"{path} covers several models ({', '.join(names)}). Keep the lines of one.")
    if stamp and stamp < _EARLIEST_STAMP:  # OpenMetrics counts seconds, where the parser expects milliseconds
        stamp *= 1000
    totals = {name: fmean(each.values()) if name == "pool_use" else sum(each.values()) for name, each in gauges.items()}
    if caches:
        totals["kv_pool_tokens"] = vllm_pool_tokens(caches)
    return Scrape(path, dict(counters), totals, next(iter(names), None), stamp, started)


def vllm_pool_tokens(engines: Sequence[Mapping[str, str]]) -> int:
    """vLLM's KV pool, from the cache's labels on each data-parallel engine. It is 0 if they do not give it.

    Older versions give only the blocks, summed over the engines. Those overstate the pool of a hybrid model.
    """
    tokens = sum(number(labels.get("kv_cache_size_tokens", "")) for labels in engines)
    blocks = math.prod(number(engines[0].get(key, "")) for key in ("num_gpu_blocks", "block_size"))
    return round(next((each for each in (tokens, blocks) if 0 < each < math.inf), 0))


def _in_order(scrapes: list[Scrape], interval: float | None) -> list[Scrape]:
    """The scrapes in order of their timestamps, else of the files' times if those are used, else as they were given.

    The counters show the order only where the scrapes prove that they are of one process, since a restart resets them.
    """
    if all(scrape.stamp for scrape in scrapes):
        return sorted(scrapes, key=lambda scrape: scrape.stamp or 0)
    if all(scrape.started for scrape in scrapes):
        return sorted(scrapes, key=lambda scrape: scrape.requests)
    by_time = sorted(scrapes, key=lambda scrape: scrape.path.stat().st_mtime)
    gaps = np.diff([scrape.path.stat().st_mtime for scrape in by_time])
    return by_time if not interval and (gaps > _SHORTEST_GAP).all() else scrapes


def _times(scrapes: list[Scrape], interval: float | None) -> tuple[list[float], str]:
    if not scrapes[1:]:
        raise InputError("One scrape gives lengths but no rate. Add a later one, or give --rate or --concurrency.")
    if interval:
        return [interval * index for index in range(len(scrapes))], "--metrics-interval"
    stamps = [scrape.stamp for scrape in scrapes if scrape.stamp]
    is_stamped = len(stamps) == len(scrapes)
    times = stamps if is_stamped else [scrape.path.stat().st_mtime for scrape in scrapes]
    if min(np.diff(times)) <= (0 if is_stamped else _SHORTEST_GAP):
        raise InputError("The scrapes do not show how far apart they were taken. Give that as --metrics-interval 60s.")
    return times, "their timestamps" if is_stamped else "the files' times"


def _restarted(one: Scrape, other: Scrape) -> InputError:
    return InputError(
        f"The server restarted between {one.path} and {other.path}, or they are of different servers. Give scrapes of"
        " one run, the earliest first."
    )


def _lengths(side: str, change: dict[_Counter, float], requests: float, last: Scrape) -> dict[str, Any]:
    """The Workload fields of one side's lengths: the mean, and those tail percentiles that agree with it."""
    count = change.get((side, "count", 0))
    total = change.get((side, "total", 0)) or (change.get(("queries", "total", 0)) if side == "input" else None)
    if not (mean := change.get((side, "sum", 0), 0) / count if count else (total or 0) / requests):
        raise InputError(f"{last.path} has no count of {side} tokens: it may be cut short. Save the whole of /metrics.")
    mean = max(1, round(mean))
    buckets = sorted((bound, n) for (name, part, bound), n in change.items() if (name, part) == (side, "bucket"))
    p95, p99 = (_percentile(buckets, share * count) if count else None for share in (0.95, 0.99))
    for tail in ((p95, p99), (p95, None)):
        with suppress(InputError):
            Lengths(mean, 0, *tail).check(side)
            return {f"{side}_len": mean, f"{side}_p95": tail[0], f"{side}_p99": tail[1]}
    return {f"{side}_len": mean}


def _percentile(buckets: list[tuple[float, float]], rank: float) -> int | None:
    """The length at this rank of a histogram, interpolated on a log scale, since the buckets widen by a ratio."""
    for (low, below), (high, within) in pairwise([(1.0, 0.0), *buckets]):
        if within >= rank:
            share = (rank - below) / (within - below)
            return round(low if math.isinf(high) else low * (high / low) ** share) if low else round(high)
    return None
