"""Tuning a card, and deciding which launch settings a probe of it uses."""

from collections.abc import Generator, Sequence

from ...roofline.profiles.profile import Tuning
from ..harness.case import Case
from ..harness.progress import Progress
from ..harness.worker import Worker
from ..suite import NAMES, cases_of
from .cache import Cache, load_cache, save_cache
from .search import Search
from .targets import Target, find_targets, is_tunable

MEASURED_ARCHS = (90,)  # those whose tables were tuned on a card
BRIEF_SECONDS = 60


def all_targets(worker: Worker, probes: Sequence[str] = NAMES) -> list[Target]:
    return find_targets(cases_of(probes, worker.bench, "full"), worker.bench)


def tune(worker: Worker, search: Search, targets: Sequence[Target]) -> Generator[Progress, None, None]:
    """However this ends, the cache holds the winners so far."""
    try:
        for target in search.run(targets):
            yield Progress(f"tuning {target.regime.name.partition(',')[0]}", search.share_spent)
            if search.cache.regimes:
                save_cache(search.cache, worker.device)
    finally:
        if search.cache.regimes:
            save_cache(search.cache, worker.device)


def ready_tuning(cache: Cache | None, arch: int, cases: Sequence[Case], may_tune: bool) -> Tuning | None:
    """What a probe of `cases` can use at once. None if it should tune first."""
    if cache:
        return cache.tuning
    if arch in MEASURED_ARCHS:
        return Tuning(source="measured table")
    return None if may_tune and any(map(is_tunable, cases)) else Tuning(source="untuned table")


def choose_tuning(worker: Worker, cases: Sequence[Case], may_tune: bool) -> Generator[Progress, None, Tuning]:
    if tuning := ready_tuning(load_cache(worker.device), worker.bench.chip.arch, cases, may_tune):
        return tuning
    # Every kernel, whatever is being probed, because later probes of this card will take the cache as it is.
    search = Search(worker, Cache(brief=True), BRIEF_SECONDS)
    yield from tune(worker, search, all_targets(worker))
    return search.cache.tuning
