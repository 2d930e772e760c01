"""`--optimize`: the settings that a job leaves open, and the trade between a GPU's output and a user's speed."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

from msgspec import structs

from ...catalog.errors import InfeasibleError
from ..calibration import Calibration
from ..engines import find_engine
from ..engines.memory_budget import fits
from ..engines.setup import Deployment
from ..forecast.replica import ReplicaModel
from ..frames import Rows
from ..schema.plan import FrontierPoint, Layout, Optimized
from ..workload.workload import Workload
from .candidates import Candidates
from .fleet_search import Candidate, FleetSearch, Sized

_SECONDS = 6.0  # after which no other setting is tried
_LAYOUTS_TUNED = 2
_TOKEN_BUDGETS = 2048, 16_384, 8192, 4096, 1024
_SEQUENCE_SHARES = 0.5, 0.75  # of the most that can run
_FP8_CACHE = (
    "An FP8 KV cache can change replies a little, most at long contexts. Check quality, or give --kv-dtype bf16."
)


def candidates(usual: Candidates, cards: Sequence[Calibration]) -> list[Candidate]:
    """With those that have an FP8 cache, which may fit on fewer GPUs."""
    job, found = usual.job, []
    if (
        job.setup.kv_dtype
        or not find_engine(job.setup.engine).has("fp8_cache")
        or usual.models[0].cache_dtype() == "fp8"
    ):
        return usual.on(cards)
    with suppress(InfeasibleError):
        found = usual.on(cards)
    narrow = Candidates(structs.replace(job, setup=structs.replace(job.setup, kv_dtype="fp8")), usual.models)
    return found + [replace(each, changes=(("kv_dtype", "fp8"),)) for each in narrow.on(cards)]


def optimize(search: FleetSearch, candidates: Sequence[Candidate], began: float) -> tuple[list[Sized], bool]:
    """The ranking, and whether every setting was tried. A default stays unless another setting saves a replica."""
    tuner, refusal = _Tuner(search), None
    try:
        tuner.ranked = search.rank([each for each in candidates if not each.changes] or candidates)
    except InfeasibleError as error:
        refusal = error
    for trial in tuner.trials(candidates):
        if time.monotonic() - began > _SECONDS and tuner.ranked:
            return tuner.ranked, False
        tuner.consider(trial)
    if refusal and not tuner.ranked:
        raise refusal
    return tuner.ranked, True


def report(best: Candidate, candidates: Sequence[Candidate], workload: Workload, is_complete: bool) -> Optimized:
    rivals = [each.replica for each in candidates if each.family == best.family]
    points = sorted((point for each in rivals for point in _curve(each, workload)), key=lambda p: -p.tok_s_per_user)
    frontier: Rows[FrontierPoint] = Rows()
    for point in points:
        if not frontier or point.tok_s_per_gpu > frontier[-1].tok_s_per_gpu:
            frontier.append(point)
    changes = dict(best.changes)
    quality = [_FP8_CACHE] if "kv_dtype" in changes else []
    return Optimized(settings=changes, affects_quality=quality, is_complete=is_complete, frontier=frontier)


class _Tuner:
    def __init__(self, search: FleetSearch) -> None:
        self.search = search
        self.ranked: list[Sized] = []

    def consider(self, trial: Candidate) -> None:
        """A winner takes the place of any other setting of its layout."""
        if better := self.search.better_than(self.ranked[0] if self.ranked else None, trial):
            layout = Layout.of(trial.replica.deployment)
            self.ranked = [better, *(s for s in self.ranked if Layout.of(s.candidate.replica.deployment) != layout)]

    def trials(self, candidates: Sequence[Candidate]) -> Iterator[Candidate]:
        """Harmless settings first. Later ones follow the best so far."""
        narrow = sorted((each for each in candidates if each.changes), key=lambda each: each.replica.gpus)
        leaders = [sized.candidate for sized in self.ranked[:_LAYOUTS_TUNED]] or list(candidates[:_LAYOUTS_TUNED])
        yield from self._with_other_limits(leaders[0])
        yield from narrow
        ways = [each.replica.parallelism for each in (*(sized.candidate for sized in self.ranked[:1]), *leaders)]
        twins = [each for way in dict.fromkeys(ways) for each in narrow if each.replica.parallelism == way]
        for candidate in (*twins[:1], *leaders[1:], *twins[1:_LAYOUTS_TUNED]):
            yield from self._with_other_limits(candidate)

    def _with_other_limits(self, candidate: Candidate) -> Iterator[Candidate]:
        search, replica = self.search, candidate.replica
        setup, memory = replica.deployment.setup, replica.memory
        budgets = () if setup.max_num_batched_tokens else _TOKEN_BUDGETS
        fitting = replica.requests_that_fit(search.scenarios[0]) // memory.ranks
        shares = _SEQUENCE_SHARES if search.targets.tpot_ms else ()
        limits = [round(share * min(fitting, memory.max_num_seqs)) for share in shares]
        limits += [min(fitting, 4 * memory.max_num_seqs)] if fitting > memory.max_num_seqs else []
        tokens_tried = (None, *(budget for budget in budgets if budget != memory.max_num_batched_tokens))
        for sequences, tokens in product((None, *(() if setup.max_num_seqs else filter(None, limits))), tokens_tried):
            settings = {"max_num_batched_tokens": tokens, "max_num_seqs": sequences}
            changes = {name: value for name, value in settings.items() if value}
            if self.ranked and not search.most_to_beat(self.ranked[0], candidate):
                return
            if changes and (tokens or memory.max_num_batched_tokens) >= (sequences or setup.max_num_seqs or 0):
                yield from _changed(candidate, replica.deployment.set(**changes), changes)


def _changed(candidate: Candidate, deployment: Deployment, changes: dict[str, int]) -> Iterator[Candidate]:
    with suppress(InfeasibleError):
        if fits(deployment):
            yield replace(
                candidate, replica=candidate.replica.of(deployment), changes=(*candidate.changes, *changes.items())
            )


def _curve(replica: ReplicaModel, workload: Workload) -> Iterator[FrontierPoint]:
    most = replica.most_running(workload)
    for users in sorted({*(2**power for power in range(most.bit_length())), most}):
        speed = 1 / replica.token_seconds(workload, users)
        yield FrontierPoint(
            layout=Layout.of(replica.deployment),
            kv_dtype=replica.memory.kv_dtype,
            users=users,
            tok_s_per_user=speed,
            tok_s_per_gpu=users * speed / replica.gpus,
        )
