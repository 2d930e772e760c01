"""`--optimize`: searches the engine settings that a job leaves open for any that save a replica."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product

from msgspec.structs import replace

from ...catalog.errors import InfeasibleError
from ...catalog.models import Model
from ..calibration import Calibration
from ..engines import find_engine
from ..engines.memory_budget import will_start
from ..schema.job import Job
from ..schema.plan import Layout
from .candidates import candidates
from .fleet_search import Candidate, better_than, most_to_win, rank

_MOST_REQUESTS = 150_000  # that are simulated, after which no other setting is tried
_LAYOUTS_TUNED = 2
_TOKEN_BUDGETS = 2048, 16_384, 8192, 4096, 1024
_SEQUENCE_SHARES = 0.5, 0.75  # of the most that can run


def with_fp8_caches(job: Job, models: Sequence[Model], cards: Sequence[Calibration]) -> list[Candidate]:
    """The usual candidates, and those with an FP8 KV cache, which may fit on fewer GPUs."""
    if job.setup.kv_dtype or not find_engine(job.setup.engine).has("fp8_cache") or models[0].cache_dtype() == "fp8":
        return candidates(job, models, cards)[0]
    usual: list[Candidate] = []
    with suppress(InfeasibleError):
        usual, _ = candidates(job, models, cards)
    narrow, _ = candidates(job.with_setup(kv_dtype="fp8"), models, cards)
    return usual + [replace(each, settings=(("kv_dtype", "fp8"),)) for each in narrow]


class Tuner:
    """Improves `ranked`, in which a default stays unless another setting saves a replica."""

    def __init__(self, job: Job, candidates: Sequence[Candidate]) -> None:
        self.job, self.candidates = job, candidates
        self.ranked: list[Candidate] = []

    def tune(self) -> bool:
        """Returns whether every setting was tried."""
        refusal, spent = None, 0
        try:
            self.ranked = rank(self.job, [each for each in self.candidates if not each.settings] or self.candidates)
        except InfeasibleError as error:
            refusal = error
        for trial in self._trials():
            if spent > _MOST_REQUESTS and self.ranked:
                return False
            if better := better_than(self.job, self._best, trial):  # it replaces any other setting of its layout
                layout = Layout.of(trial.replica.deployment)
                self.ranked = [better, *(each for each in self.ranked if Layout.of(each.replica.deployment) != layout)]
            spent += trial.replica.simulator.requests_simulated
        if refusal and not self.ranked:
            raise refusal
        return True

    @property
    def _best(self) -> Candidate | None:
        return next(iter(self.ranked), None)

    def _trials(self) -> Iterator[Candidate]:
        """The candidates to try, with harmless settings first. Later ones follow the best so far."""
        narrow = sorted((each for each in self.candidates if each.settings), key=lambda each: each.replica.gpus)
        leaders = self.ranked[:_LAYOUTS_TUNED] or list(self.candidates[:_LAYOUTS_TUNED])
        yield from self._with_other_limits(leaders[0])
        yield from narrow
        ways = [each.replica.parallelism for each in (*self.ranked[:1], *leaders)]
        twins = [each for way in dict.fromkeys(ways) for each in narrow if each.replica.parallelism == way]
        for candidate in (*twins[:1], *leaders[1:], *twins[1:_LAYOUTS_TUNED]):
            yield from self._with_other_limits(candidate)

    def _with_other_limits(self, candidate: Candidate) -> Iterator[Candidate]:
        replica, setup, memory = candidate.replica, candidate.replica.deployment.setup, candidate.replica.memory
        budgets = [n for n in _TOKEN_BUDGETS if n != memory.max_num_batched_tokens and not setup.max_num_batched_tokens]
        fitting = replica.requests_that_fit(self.job.scenarios[0]) // memory.ranks
        shares = _SEQUENCE_SHARES if self.job.targets.tpot_ms else ()
        limits = [round(share * min(fitting, memory.max_num_seqs)) for share in shares]
        limits += [min(fitting, 4 * memory.max_num_seqs)] if fitting > memory.max_num_seqs else []
        for sequences, tokens in product((0, *(() if setup.max_num_seqs else filter(None, limits))), (0, *budgets)):
            settings = {name: n for name, n in (("max_num_batched_tokens", tokens), ("max_num_seqs", sequences)) if n}
            if not most_to_win(self.job, self._best, candidate):
                return
            is_legal = (tokens or memory.max_num_batched_tokens) >= (sequences or setup.max_num_seqs or 0)
            if settings and is_legal and will_start(deployment := replica.deployment.with_settings(**settings)):
                changed = *candidate.settings, *settings.items()
                yield replace(candidate, replica=replica.with_deployment(deployment), settings=changed)
