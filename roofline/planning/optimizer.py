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
from ..engines.budget import fits
from ..engines.setup import Deployment
from ..frames import Rows
from ..workload.workload import Workload
from .answer import FrontierPoint, Layout, Optimized
from .candidates import Candidates
from .fleet import Candidate, FleetSearch, Sized
from .replica_model import ReplicaModel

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
    narrow = Candidates(
        structs.replace(job, setup=structs.replace(job.setup, kv_dtype="fp8")), usual.models, usual.overheads
    )
    return found + [replace(each, changes=(("kv_dtype", "fp8"),)) for each in narrow.on(cards)]


def optimize(search: FleetSearch, candidates: Sequence[Candidate], began: float) -> tuple[list[Sized], bool]:
    """The ranking, and whether every setting was tried. A default stays unless another setting saves a replica."""
    usual = [each for each in candidates if not each.changes]
    ranked, refusal = [], None
    try:
        ranked = search.rank(usual or candidates)
    except InfeasibleError as error:
        refusal = error
    for trial in _trials(search, candidates, ranked):
        if time.monotonic() - began > _SECONDS and ranked:
            return ranked, False
        if better := search.better_than(ranked[0] if ranked else None, trial):
            ranked[:] = [better, *(each for each in ranked if str(each.candidate.replica) != str(trial.replica))]
    if refusal and not ranked:
        raise refusal
    return ranked, True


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


def _trials(search: FleetSearch, candidates: Sequence[Candidate], ranked: list[Sized]) -> Iterator[Candidate]:
    """Harmless settings first. `ranked` changes as they are tried."""
    narrow = sorted((each for each in candidates if each.changes), key=lambda each: each.replica.gpus)
    leaders = [sized.candidate for sized in ranked[:_LAYOUTS_TUNED]] or list(candidates[:_LAYOUTS_TUNED])
    yield from _with_other_limits(search, leaders[0], ranked)
    yield from narrow
    ways = [each.replica.parallelism for each in (*(sized.candidate for sized in ranked[:1]), *leaders)]
    twins = [each for way in dict.fromkeys(ways) for each in narrow if each.replica.parallelism == way]
    for candidate in (*twins[:1], *leaders[1:], *twins[1:_LAYOUTS_TUNED]):
        yield from _with_other_limits(search, candidate, ranked)


def _with_other_limits(search: FleetSearch, candidate: Candidate, ranked: list[Sized]) -> Iterator[Candidate]:
    replica = candidate.replica
    setup, memory = replica.deployment.setup, replica.memory
    budgets = () if setup.max_num_batched_tokens else _TOKEN_BUDGETS
    fitting = replica.requests_that_fit(search.scenarios[0]) // memory.ranks
    limits = [round(share * min(fitting, memory.max_num_seqs)) for share in _SEQUENCE_SHARES if search.targets.tpot_ms]
    limits += [min(fitting, 4 * memory.max_num_seqs)] if fitting > memory.max_num_seqs else []
    tokens_tried = (None, *(budget for budget in budgets if budget != memory.max_num_batched_tokens))
    for sequences, tokens in product((None, *(() if setup.max_num_seqs else filter(None, limits))), tokens_tried):
        settings = {"max_num_batched_tokens": tokens, "max_num_seqs": sequences}
        changes = {name: value for name, value in settings.items() if value}
        if ranked and not search.most_to_beat(ranked[0], candidate):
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
    """By arithmetic: a user waits for each step, and for the prompts of all who join the batch meanwhile."""
    most, lanes = replica.most_running(workload), replica.memory.ranks * replica.parallelism.pp
    context = workload.mean_input + workload.mean_output / 2
    cached = min(round(workload.reusable_share * workload.mean_input), round(workload.mean_input) - 1)
    prompt = round(workload.mean_input) - cached, cached
    for users in sorted({*(2**power for power in range(most.bit_length())), most}):
        step, joining = replica.times.seconds(users, context, ()), (users - 1) / workload.mean_output
        together = max(1, min(round(joining), lanes * replica.memory.max_num_batched_tokens // prompt[0]))
        added = 0 if replica.deployment.role else replica.times.seconds(users, context, [prompt] * together) - step
        speed = 1 / (step + joining * added / together)
        yield FrontierPoint(
            layout=Layout.of(replica.deployment),
            kv_dtype=replica.memory.kv_dtype,
            users=users,
            tok_s_per_user=speed,
            tok_s_per_gpu=users * speed / replica.gpus,
        )
