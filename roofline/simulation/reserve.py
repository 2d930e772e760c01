"""The room that SGLang and TensorRT-LLM keep, when they admit a request, for the replies of those already running."""

from collections.abc import Collection

from ...catalog.engines import Reserve
from ..workload.request import Request
from .kv_cache import KvPool


class ReplyReserve:
    """An admission rule that keeps KV room for running replies. A reply's `max_tokens` is taken as its true length."""

    def __init__(self, rule: Reserve, pool: KvPool, fixed_lengths: bool) -> None:
        """With `fixed_lengths`, as under a benchmark's ignore_eos, the engine does not bet on replies ending early."""
        self._rule, self._pool, self._bets = rule, pool, rule.last_share < 1 and not fixed_lengths
        self._long: set[Request] = set()
        self._share, self._share_since = rule.first_share, 0

    def admit(self, request: Request) -> bool:
        pool, most = self._pool, self._rule.tokens
        owed = pool.future_bytes - sum(map(self._uncounted, self._long))
        admitted = pool.admit(request, most, self._current_share() * owed)
        if admitted and request.output_len > most:
            self._long.add(request)
        return admitted

    def note_leaving(self, request: Request) -> None:
        self._long.discard(request)
        if not self._pool.used:
            self._share, self._share_since = self._rule.first_share, self._pool.step

    def note_preemption(self, running: Collection[Request]) -> None:
        """Resets the reserved share, which proved too small, from how far the running replies have got."""
        step = self._pool.step
        expected = sum(each.generated + step - each.joined + self._rule.steps_ahead for each in running)
        self._share, self._share_since = min(1, expected / (sum(each.output_len for each in running) + 1)), step

    def _current_share(self) -> float:
        if not self._bets:
            return 1.0
        rule = self._rule
        fall = (rule.first_share - rule.last_share) * (self._pool.step - self._share_since) / rule.steps
        return max(rule.last_share, self._share - fall)

    def _uncounted(self, request: Request) -> float:
        """The bytes of what is left of its reply, beyond the tokens that are counted."""
        left = request.output_len - request.generated
        decoded = self._pool.step - request.joined if request.computed < request.input_len + request.generated else 0
        return max(0, left - decoded - self._rule.tokens) * (request.final_kv_bytes - request.kv_bytes) / left
