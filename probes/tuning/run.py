"""Tuning a card, and deciding which launch settings a probe of it uses."""

from collections.abc import Generator, Iterator, Sequence

from filelock import FileLock
from msgspec.structs import replace

from ...catalog.files import check_writable
from ...kernels.settings import kernel_of
from ...roofline.profiles.profile import Tuning
from ..harness.case import Case
from ..harness.progress import Progress
from ..harness.worker import Worker
from ..suite import NAMES, cases_of
from .cache import Cache, cache_path, load_cache, save_cache
from .search import Search
from .targets import Target, find_targets

MEASURED_ARCHS = (90,)  # those whose tables were tuned on a card
BRIEF_SECONDS = 60


def all_targets(worker: Worker, probes: Sequence[str] = NAMES) -> list[Target]:
    return find_targets(cases_of(probes, worker.bench, "full"), worker.bench)


def tune(worker: Worker, search: Search, targets: Sequence[Target]) -> Generator[Progress, None, None]:
    """However this ends, the cache holds the winners so far."""
    try:
        for target in search.run(targets):
            yield Progress(f"tuning {kernel_of(target.regime.name)}", search.share_spent)
            if search.cache.regimes:
                save_cache(search.cache, worker.device)
    finally:
        if search.cache.regimes:
            save_cache(search.cache, worker.device)


def choose_tuning(worker: Worker, cases: Sequence[Case], may_tune: bool) -> Generator[Progress, None, Tuning]:
    """The launch settings for a probe of `cases`, after a brief search if one of their kernels has had none."""
    needed = find_targets(cases, worker.bench)
    cache = load_cache(worker.device)
    if may_tune and needs_tuning(cache, worker.bench.chip.arch, needed):
        check_writable(path := cache_path(worker.device))
        yield Progress("tuning", 0)
        with FileLock(path.with_suffix(".lock")):  # one rank searches, so that like cards are probed alike
            cache = load_cache(worker.device) or Cache()
            if needs_tuning(cache, worker.bench.chip.arch, needed):
                yield from _tune_briefly(worker, cache)
    if cache is None:
        return Tuning(source="measured table" if worker.bench.chip.arch in MEASURED_ARCHS else "untuned table")
    return replace(cache.tuning, source="partly tuned") if _unsearched(cache, needed) else cache.tuning


def _tune_briefly(worker: Worker, cache: Cache) -> Iterator[Progress]:
    """This is done once, however far a slow host gets, so that every probe of the card uses the same settings."""
    targets, cache.brief = all_targets(worker), True
    yield from tune(worker, Search(worker, cache, BRIEF_SECONDS), targets)
    cache.briefly_searched = sorted({kernel_of(target.regime.name) for target in targets})
    save_cache(cache, worker.device)


def needs_tuning(cache: Cache | None, arch: int, needed: Sequence[Target]) -> bool:
    return arch not in MEASURED_ARCHS and _unsearched(cache or Cache(), needed)


def _unsearched(cache: Cache, targets: Sequence[Target]) -> bool:
    searched = {kernel_of(name) for name in cache.regimes} | set(cache.briefly_searched)
    return any(kernel_of(target.regime.name) not in searched for target in targets)
