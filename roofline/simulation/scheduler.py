"""Continuous batching on one replica, simulated over any step-time function.

Decoding sequences all advance together, so they are kept as running totals and a heap of finishing steps. A step
costs the same to simulate whatever the batch. A stretch of pure decoding is taken in one jump, and so is the middle
of a long prompt.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from ...catalog.engines import Policy
from ..workload.request import Request
from .kv_cache import KvPool, PoolShape
from .reserve import ReplyReserve

PromptChunk = tuple[int, int]  # the prompt tokens to compute, and the tokens already in the cache before them
StepTime = Callable[[int, float, Sequence[PromptChunk]], float]  # of decoding sequences, their mean context, and chunks
_Blocker = Literal["KV pool", "sequence limit"]

_LEAST_FOR_INTAKE = 0.2  # of an API server's time, since its event loop turns to new requests however far behind it is


class ApiServer(msgspec.Struct, frozen=True, kw_only=True):
    """The process in front of the engine. It takes in one request at a time, in the time that streaming leaves it."""

    request_seconds: float = 0.0
    prompt_token_seconds: float = 0.0
    streaming_seconds: Callable[[int], float] = lambda sequences: 0.0  # for the tokens of one step
    delay_seconds: float = 0.0  # on the way in, holding up no other request


class SchedulerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """All that the scheduler knows of model, card and engine."""

    step_time: StepTime
    pool: PoolShape
    max_sequences: int
    max_tokens: int
    policy: Policy
    microbatches: int = 1  # in flight at once, each with its own token budget: one for each pipeline stage
    ranks: int = 1  # they step together, each with its own token budget; the pool and `max_sequences` cover them all
    receives_caches: bool = False  # a prompt comes already computed
    api_server: ApiServer = ApiServer()
    compile_seconds: float = 0.0  # at the first prompt of a benchmark


class SchedulerStats(msgspec.Struct):
    """What the replicas did, together. The integrals are over busy time."""

    busy_seconds: float = 0.0
    prefill_seconds: float = 0.0  # in steps that held any prompt tokens
    prefill_steps: int = 0
    prefill_tokens: int = 0
    output_tokens: int = 0
    batch_integral: float = 0.0
    context_integral: float = 0.0
    pool_integral: float = 0.0
    peak_pool: int = 0
    preemptions: int = 0
    seconds_short_of_pool: float = 0.0
    seconds_short_of_slots: float = 0.0
    intake_seconds: float = 0.0  # in which the API server was taking in a request


class Replica:
    """One engine's scheduler. The event loop calls `begin` for a stretch of equal steps, and `finish` when `due`."""

    def __init__(
        self,
        config: SchedulerConfig,
        stats: SchedulerStats,
        is_benchmark: bool = False,
        gaps: list[float] | None = None,
    ) -> None:
        """It adds to `gaps` as Traffic describes."""
        self.config, self.stats, policy = config, stats, config.policy
        self._gaps = [] if gaps is None else gaps
        self._stalled: list[tuple[float, int]] = []  # since when so many sequences have waited for prompts to end
        self.pool = KvPool(config.pool)
        self.due = math.inf
        self._reserve = policy.reserve and ReplyReserve(policy.reserve, self.pool, fixed_lengths=is_benchmark)
        self._arriving: deque[Request] = deque()
        self._waiting: deque[Request] = deque()
        self._prefilling: Request | None = None  # the one whose prompt the last step left unfinished
        self._unfinished: list[Request] = []  # and those on other ranks
        self._decoding: dict[int, Request] = {}  # by ticket, oldest first
        self._finishing: list[tuple[int, int]] = []  # a heap of (step, ticket)
        self._tickets = self._context = 0
        self._now = self._intake_free = self._last_step_began = 0.0
        self._blocked_by: _Blocker | None = None
        self._held_until: int | None = None  # the step up to which prompts wait for others
        # The stretch under way.
        self._steps = self._decodes = 0
        self._step_seconds, self._stall_seconds = 0.0, config.compile_seconds if is_benchmark else 0.0
        self._prompts: Sequence[Request] = ()

    def submit(self, request: Request, time: float) -> None:
        """Queues a request, which may bring `due` forward. Calls must come in order of time."""
        request.sent = time
        server = self.config.api_server
        work = server.request_seconds + request.input_len * server.prompt_token_seconds
        if self._decoding and self._step_seconds:
            work /= max(_LEAST_FOR_INTAKE, 1 - server.streaming_seconds(len(self._decoding)) / self._step_seconds)
        self._intake_free = (time if time > self._intake_free else self._intake_free) + work
        self.stats.intake_seconds += work
        request.queued = self._intake_free + server.delay_seconds
        self._arriving.append(request)
        if self.due == math.inf:
            self.due = request.queued
        elif self._steps > 1 and not self._prompts:
            self._stop_for_an_arrival()

    def begin(self) -> None:
        # An engine that overlaps host and device chose this step's batch while the last one ran.
        arriving, pool = self._arriving, self.pool
        if arriving:
            horizon = self._last_step_began if self.config.policy.async_scheduling else self._now
            while arriving and arriving[0].queued <= horizon:
                self._waiting.append(arriving.popleft())
        self._blocked_by = None
        while pool.used + pool.next_growth > pool.capacity:
            self._preempt()
            if self._unfinished:
                self._prefilling = self._unfinished.pop()
        if self._waiting and self.config.receives_caches:
            self._receive_caches()
        held = self._steps_to_hold() if self._waiting and self.config.ranks > 1 else 0
        if (self._prefilling or self._waiting) and not held and self._begin_prefill():
            return
        if self._finishing and self._finishing[0][0] <= pool.step:  # it came with its only token
            self.due = self._now
        elif decodes := len(self._decoding):
            self._decodes, self._steps = decodes, pool.steps_that_fit(self._finishing[0][0] - pool.step)
            if 0 < held < self._steps:
                self._steps = held
            self._time_the_decoding()
            if arriving and self._steps > 1:
                self._stop_for_an_arrival()
        else:
            self.due = max(self._now, arriving[0].queued) if arriving else math.inf

    def finish(self) -> Sequence[Request]:
        """Completes the stretch under way, and returns the requests that ended."""
        self._now = self._last_step_began = self.due
        if not self._steps:
            return self._retire()
        self._last_step_began -= self._step_seconds
        self._account_for_steps()
        if self._prompts:
            for request in self._prompts:
                if request is not self._prefilling and request not in self._unfinished:
                    self._start_decoding(request)
            self._prompts = ()
        return self._retire() if self._finishing and self._finishing[0][0] <= self.pool.step else ()

    def _time_the_decoding(self) -> None:
        decodes, steps = self._decodes, self._steps
        self._step_seconds = self.config.step_time(decodes, self._context / decodes + (steps - 1) / 2, ())
        self.due = self._now + steps * self._step_seconds

    def _stop_for_an_arrival(self) -> None:
        """Cuts a stretch of decoding short for the next arrival, unless the queue is blocked anyway."""
        if not self._blocked_by:
            until = (self._arriving[0].queued - self._now) / self._step_seconds
            if (steps := math.ceil(until) + self.config.policy.async_scheduling) < self._steps:
                self._steps = steps if steps > 1 else 1
                self._time_the_decoding()

    def _steps_to_hold(self) -> int:
        """The steps to delay prefill until every DP rank has a prompt, since a prompt on one rank stalls them all."""
        if len(self._waiting) >= self.config.ranks or len(self._decoding) < self.config.ranks or self._blocked_by:
            return 0
        if self._held_until is None:
            self._held_until = self.pool.step + self.config.policy.holds_steps
        return max(0, self._held_until - self.pool.step)

    def _receive_caches(self) -> None:
        """Admits requests whose KV cache came from a prefill worker. Only a preempted one is recomputed here."""
        while self._waiting and not self._waiting[0].generated and (request := self._admit(0)):
            self.pool.extend(request, request.input_len)
            request.computed = request.input_len
            self._start_decoding(request)

    def _begin_prefill(self) -> bool:
        """Schedules prompts first come, first served, within the token budget. Returns False if it can take none."""
        config = self.config
        decodes = -(-len(self._decoding) // config.ranks) if config.policy.mixed_batches else 0
        budget = config.max_tokens * config.microbatches - decodes
        prompts: list[Request] = []
        chunks: list[PromptChunk] = []
        if config.ranks == 1:
            self._fill(budget, prompts, chunks)
        else:
            self._fill_ranks(budget, prompts, chunks)
        if prompts:
            self._held_until = None
            self._time_the_prefill(prompts, chunks)
        return bool(prompts)

    def _fill_ranks(self, budget: int, prompts: list[Request], chunks: list[PromptChunk]) -> None:
        """Fills each DP rank's token budget. An unfinished prompt stays on its rank, so each has one at most."""
        carried = [*self._unfinished, *filter(None, [self._prefilling])]
        left: list[Request] = []
        for _ in range(self.config.ranks):
            self._prefilling = carried.pop(0) if carried else None
            self._unfinished = carried
            self._fill(budget, prompts, chunks)
            left += filter(None, [self._prefilling])
            if not (carried or self._waiting):
                break
        self._prefilling, self._unfinished = left.pop() if left else None, left

    def _fill(self, budget: int, prompts: list[Request], chunks: list[PromptChunk]) -> None:
        config, policy, before = self.config, self.config.policy, len(prompts)
        while budget > 0 and (request := self._prefilling or self._next(len(prompts), len(prompts) > before, budget)):
            tokens = needed = request.input_len + request.generated - request.computed
            if policy.chunked_prefill and (needed > budget or needed > config.max_tokens):
                tokens = min(budget, config.max_tokens)
            if not self.pool.extend(request, request.computed + tokens):
                if not prompts:
                    self._preempt()
                break
            self._prefilling = request if tokens < needed else None
            if not prompts or prompts[-1] is not request:
                prompts.append(request)
            chunks.append((tokens, request.computed))
            request.computed += tokens
            budget -= tokens
            self.stats.prefill_tokens += tokens

    def _next(self, prompts: int, is_begun: bool, budget: int) -> Request | None:
        if not self._waiting:
            return None
        if is_begun and self._waiting[0].input_len > budget and not self.config.policy.chunked_prefill:
            return None
        return self._admit(prompts + len(self._unfinished))

    def _admit(self, prompts: int) -> Request | None:
        """The head of the queue, unless something stands in its way. A step that preempted admits nobody."""
        if self._blocked_by:
            return None
        request, running = self._waiting[0], len(self._decoding) + prompts
        if running >= self.config.max_sequences:
            self._blocked_by = "sequence limit"
            return None
        if not (self._reserve.admit(request) if self._reserve else self.pool.admit(request, 0, 0)):
            self._blocked_by = "KV pool"
            if not running:
                raise ValueError(f"a request of {request.input_len + request.output_len} tokens can never fit the pool")
            return None
        if request.loaded:
            self._stall_seconds += request.loaded / self.config.pool.host_rate
        if math.isnan(request.started):
            request.started, request.cached = self._now, request.computed
        return self._waiting.popleft()

    def _time_the_prefill(self, prompts: list[Request], chunks: list[PromptChunk]) -> None:
        decodes = len(self._decoding) if self.config.policy.mixed_batches else 0
        steps = 1
        if prompts[0] is prompts[-1] is self._prefilling and not (self._stall_seconds or self.config.ranks > 1):
            steps, chunks = self._repeat_chunks(self._prefilling, chunks, decodes)
        context = self._context / decodes + (steps - 1) / 2 if decodes else 0.0
        self._step_seconds = self.config.step_time(decodes, context, chunks) + self._stall_seconds
        self._stall_seconds = 0.0
        self._prompts, self._steps, self._decodes = prompts, steps, decodes
        self.due = self._now + steps * self._step_seconds
        self.stats.prefill_seconds += steps * self._step_seconds
        self.stats.prefill_steps += steps

    def _repeat_chunks(
        self, request: Request, chunks: list[PromptChunk], decodes: int
    ) -> tuple[int, list[PromptChunk]]:
        """The number of steps in a row that this one prompt fills, and the chunks of the middle step."""
        each = sum(tokens for tokens, _ in chunks)
        more = (request.input_len + request.generated - request.computed - 1) // each
        if decodes:
            more = min(more, self._finishing[0][0] - self.pool.step - 1)
        while more and not self.pool.extend(request, request.computed + more * each, 1 + more if decodes else 1):
            more //= 2
        request.computed += more * each
        self.stats.prefill_tokens += more * each
        return 1 + more, [(tokens, cached + more * each // 2) for tokens, cached in chunks]

    def _account_for_steps(self) -> None:
        steps, decodes, stats, pool = self._steps, self._decodes, self.stats, self.pool
        seconds, self._steps = steps * self._step_seconds, 0
        grown = 0
        if decodes:
            grown = pool.grow(steps)
            self._context += steps * decodes
            stats.output_tokens += steps * decodes
            self._note_gaps(steps * decodes)
        elif waiting := len(self._decoding) - sum(sequences for _, sequences in self._stalled):
            self._stalled.append((self._now - seconds, max(0, waiting)))
        stats.busy_seconds += seconds
        stats.batch_integral += seconds * len(self._decoding)
        stats.context_integral += seconds * (self._context - steps * decodes / 2)
        stats.pool_integral += seconds * (pool.used - grown / 2)
        if pool.used > stats.peak_pool:
            stats.peak_pool = pool.used
        if self._blocked_by == "KV pool":
            stats.seconds_short_of_pool += seconds
        elif self._blocked_by:
            stats.seconds_short_of_slots += seconds

    def _note_gaps(self, tokens: int) -> None:
        for since, sequences in self._stalled:
            self._gaps += self._now, self._now - (tokens // self._decodes - 1) * self._step_seconds - since, sequences
        if self._stalled:
            tokens, self._stalled = max(0, tokens - sum(sequences for _, sequences in self._stalled)), []
        self._gaps += self._now, self._step_seconds, tokens

    def _start_decoding(self, request: Request) -> None:
        """Moves a request to the decode batch, with the token that its last prefill step yielded."""
        if not request.generated:
            request.first_token = self._now
        request.generated += 1
        self.stats.output_tokens += 1
        self._context += request.input_len + request.generated
        self.pool.start_growing(request)
        self._tickets += 1
        self._decoding[self._tickets] = request
        heapq.heappush(self._finishing, (request.joined + request.output_len - request.generated, self._tickets))

    def _retire(self) -> list[Request]:
        finished = []
        while self._finishing and self._finishing[0][0] <= self.pool.step:
            # A preempted request leaves its old ticket in the heap.
            if request := self._decoding.pop(heapq.heappop(self._finishing)[1], None):
                self._stop_decoding(request)
                self._release(request, preempted=False)
                request.finished = self._now
                finished.append(request)
        return finished

    def _preempt(self) -> None:
        """Frees the newest request's blocks, and puts it back at the head of the queue."""
        if self._prefilling:
            request, self._prefilling = self._prefilling, None
        else:
            self._stop_decoding(request := self._decoding.popitem()[1])
        self._release(request, preempted=True)
        if self._reserve:
            self._reserve.note_preemption(self._decoding.values())
        self._waiting.appendleft(request)
        self._blocked_by = "KV pool"
        self.stats.preemptions += 1

    def _stop_decoding(self, request: Request) -> None:
        self.pool.stop_growing(request)
        self._context -= request.input_len + request.generated

    def _release(self, request: Request, preempted: bool) -> None:
        self.pool.release(request, preempted)
        if self._reserve:
            self._reserve.note_leaving(request)
