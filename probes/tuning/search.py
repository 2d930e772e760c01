"""A hill climb from each table entry. A round tries a setting's neighbours, and moves to the best if it is faster."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean

from ...kernels.footprint import Footprint
from ...kernels.settings import Setting, Settings
from ...roofline.profiles.profile import Measurement, Skip
from ..harness.case import Case, Trial
from ..harness.measure import Rig
from ..harness.precompile import compile_threads, footprints
from ..harness.worker import Worker, WorkerLostError
from .cache import BestSoFar, Cache
from .targets import Target

Times = list[float]  # on each of a target's cases

_NOISE = 1.02  # a winner gains more than this on average, and loses no more on any case
_HARMLESS_SPILL_BYTES = 64


class Search:
    """Improves `cache` in place. `outcomes` counts what became of the candidates."""

    def __init__(self, worker: Worker, cache: Cache, seconds: float, clock: Callable[[], float] = time.monotonic):
        self.cache = cache
        self.outcomes: Counter[str] = Counter()
        self._worker, self._seconds, self._clock, self._started = worker, seconds, clock, clock()

    @property
    def share_spent(self) -> float:
        return min((self._clock() - self._started) / self._seconds, 1)

    def run(self, targets: Sequence[Target]) -> Iterator[Target]:
        """Until all are settled or time is up, the least searched first. Yields each before its round."""
        while (unsettled := [each for each in targets if not self._finding(each).settled]) and self.share_spent < 1:
            target = min(unsettled, key=lambda each: self._finding(each).rounds)
            yield target
            self.cache.regimes[target.regime.name] = self._round(target, self._finding(target))

    def _finding(self, target: Target) -> BestSoFar:
        found = self.cache.regimes.get(target.regime.name)
        return (
            found if found and target.regime.allows(found.setting) else BestSoFar(setting=dict(target.regime.default))
        )

    def _round(self, target: Target, found: BestSoFar) -> BestSoFar:
        candidates = self._that_fit(target, found.setting)
        before, *others = self._time(target, [found.setting, *candidates])
        timed = [(setting, times) for setting, times in zip(candidates, others, strict=True) if times]
        self.outcomes["timed"] += len(timed)
        rounds = found.rounds + 1
        if timed:
            best, after = min(timed, key=lambda pair: geometric_mean(pair[1]))
            if before:  # the best of many timings is flattered by chance, so both are timed again
                before, again = self._time(target, [found.setting, best], punctual=False)
                after = again or []
            if after and not before:
                return BestSoFar(setting=dict(best), speedup=None, rounds=rounds)
            if after and before and (gain := _gain(before, after)):
                return BestSoFar(
                    setting=dict(best), speedup=found.speedup and round(found.speedup * gain, 3), rounds=rounds
                )
        # If time is up, some neighbours were not tried.
        return BestSoFar(setting=found.setting, speedup=found.speedup, rounds=rounds, settled=self.share_spent < 1)

    def _that_fit(self, target: Target, setting: Setting) -> list[Setting]:
        """The neighbours that fit shared memory and spill no more than `setting`, or that do with one more change."""
        regime, limit = target.regime, self._worker.bench.chip.shared_bytes
        candidates = regime.neighbours(setting)
        own, *sizes = self._footprints(target, [setting, *candidates])
        most_spilled = max(own.spilled_bytes if own else 0, _HARMLESS_SPILL_BYTES)
        fitting: list[Setting] = []

        def sift(settings: Sequence[Setting], sizes: Sequence[Footprint | None]) -> list[Setting]:
            """Keeps those that fit, and gives the likeliest cure for each of the rest."""
            cures = []
            for candidate, size in zip(settings, sizes, strict=False):
                if size is None:
                    self.outcomes["did not compile"] += 1
                elif size.shared_bytes > limit:
                    self.outcomes["too large for shared memory"] += 1
                    cures.append(regime.step(candidate, "stages", up=False))
                elif size.spilled_bytes > most_spilled:
                    self.outcomes["spilled registers"] += 1
                    cures.append(regime.step(candidate, "warps", up=True))
                elif candidate not in fitting:
                    fitting.append(candidate)
            return [cure for cure in cures if cure and cure != setting and cure not in candidates]

        cures = sift(candidates, sizes)
        sift(cures, self._footprints(target, cures))
        return fitting

    def _footprints(self, target: Target, settings: Sequence[Setting]) -> list[Footprint | None]:
        """A batch for the host's cores at a time, and no further batch once time is up."""
        sizes: list[Footprint | None] = []
        while len(sizes) < len(settings) and (not sizes or self.share_spent < 1):
            batch = settings[len(sizes) :][: compile_threads()]
            try:
                sizes += self._worker.ask(footprints, target.cases, [{target.regime.name: each} for each in batch])
            except WorkerLostError:
                sizes += [None] * len(batch)
        return sizes

    def _time(self, target: Target, settings: Sequence[Setting], punctual: bool = True) -> list[Times | None]:
        """None for a setting that fails on any case. Case by case, so that operands are built once."""
        results: list[Times | None] = [[] for _ in settings]
        for case in target.cases:
            for index, setting in enumerate(settings):
                is_late = punctual and index > 0 and case is target.cases[0] and self.share_spent >= 1
                if (times := results[index]) is not None:
                    seconds = None if is_late else self._seconds_of(case, {target.regime.name: setting})
                    results[index] = [*times, seconds] if seconds else None
        return results

    def _seconds_of(self, case: Case, settings: Settings) -> float | None:
        try:
            result = self._worker.ask(measure_candidate, case, settings)
        except WorkerLostError as lost:
            result = case.skip(lost.cause, lost.reason)
        if isinstance(result, Skip):
            self.outcomes[result.cause] += 1
            return None
        return result.seconds


def _gain(before: Times, after: Times) -> float | None:
    """None unless it is a clear one."""
    gains = [old / new for old, new in zip(before, after, strict=True)]
    return geometric_mean(gains) if geometric_mean(gains) > _NOISE and min(gains) > 1 / _NOISE else None


def measure_candidate(rig: Rig, case: Case, settings: Settings) -> Measurement | Skip:
    """Checked and timed as a probe would, on operands and a reference that the case's candidates share."""

    def prepare(_: object) -> Trial:
        return rig.bench.keep(("trial", case.op), lambda: case.prepare(rig.bench))

    return rig.measure(replace(case, prepare=prepare), settings=settings)
