"""Continuous batching on one replica, simulated over any step-time function.

Decoding sequences all advance together, so they are kept as running totals and a heap of finishing steps. A step
costs the same to simulate whatever the batch. A stretch of pure decoding is taken in one jump, and so is the middle
of a long prompt.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ...catalog.engines import Policy
from ..workload.request import Request
from .pool import KvPool

Chunk = tuple[int, int]  # the prompt tokens to compute, and the tokens already in the cache before them
StepTime = Callable[[int, float, Sequence[Chunk]], float]  # of decoding sequences, their mean context, and chunks
_Obstacle = Literal["KV pool", "sequence limit"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Server:
    """All that the scheduler knows of model, card and engine."""

    step_time: StepTime
    footprint: Callable[[int], int]  # the pool bytes that a sequence of so many tokens holds, in whole blocks
    pool: int
    max_sequences: int
    max_tokens: int
    policy: Policy
    microbatches: int = 1  # in flight at once, each with its own token budget: one for each pipeline stage
    intake_seconds: float = 0.0  # the front end takes in one request at a time


@dataclass(slots=True)
class Totals:
    """What the server did. The integrals are over busy time."""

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


class Replica:
    """Requests are submitted in order of time. Its clock moves only when it is stepped."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.pool = KvPool(server.pool, server.footprint, reserves_replies=not server.policy.preempts)
        self.totals = Totals()
        self.now = 0.0
        self.unfinished = 0
        self._arriving: deque[Request] = deque()
        self._waiting: deque[Request] = deque()
        self._prefilling: Request | None = None  # the one whose prompt the last step left unfinished
        self._decoding: dict[int, Request] = {}  # by ticket, oldest first
        self._finishing: list[tuple[int, int]] = []  # a heap of (step, ticket)
        self._tickets = self._step = self._context = 0
        self._intake_free = self._last_step_began = 0.0
        self._obstacle: _Obstacle | None = None

    def submit(self, request: Request, time: float) -> None:
        request.sent = time
        taken_up = time if time > self._intake_free else self._intake_free
        request.queued = self._intake_free = taken_up + self.server.intake_seconds
        self._arriving.append(request)
        self.unfinished += 1

    def run_until(self, time: float) -> list[Request]:
        """Up to the end of the step that is under way at `time`. Gives the requests that ended."""
        finished: list[Request] = []
        while self.unfinished and self.now < time:
            finished += self.step(until=time)
        return finished

    def step(self, until: float = math.inf) -> Sequence[Request]:
        """To its next event, with a request unfinished. Gives those that ended. Another may come at `until`."""
        # An engine that overlaps host and device chose this step's batch while the last one ran.
        horizon = self._last_step_began if self.server.policy.overlaps else self.now
        while self._arriving and self._arriving[0].queued <= horizon:
            self._waiting.append(self._arriving.popleft())
        pool = self.pool
        while pool.used + pool.growth > pool.capacity:
            self._preempt()
        self._obstacle = None
        if (self._prefilling or self._waiting) and (batch := self._choose_prefills()):
            self._prefill(batch)
        elif self._decoding:
            self._decode_stretch(self._arriving[0].queued if self._arriving else until)
        else:
            self.now = self._last_step_began = max(self.now, self._arriving[0].queued)
        return self._retire() if self._finishing and self._finishing[0][0] <= self._step else ()

    def _choose_prefills(self) -> list[tuple[Request, Chunk]]:
        """First come, first served, within the token budget."""
        server, policy = self.server, self.server.policy
        budget = server.max_tokens * server.microbatches - (len(self._decoding) if policy.mixes else 0)
        batch: list[tuple[Request, Chunk]] = []
        running = len(self._decoding) + (self._prefilling is not None)
        while budget > 0 and (self._prefilling or self._waiting):
            request = self._prefilling or self._waiting[0]
            needed = request.prompt + request.generated - (request.computed or request.cached)
            if needed > budget and batch and not policy.chunks:
                break
            if request is not self._prefilling:
                if not self._admit(request, running):
                    break
                running += 1
            tokens = needed
            if policy.chunks and (needed > budget or needed > server.max_tokens):
                tokens = min(budget, server.max_tokens)
            self._prefilling = request if tokens < needed else None
            batch.append((request, (tokens, request.computed)))
            request.computed += tokens
            budget -= tokens
        return batch

    def _admit(self, request: Request, running: int) -> bool:
        if running >= self.server.max_sequences:
            self._obstacle = "sequence limit"
            return False
        if not self.pool.admit(request):
            if not running:
                raise ValueError(f"a request of {request.prompt + request.reply} tokens can never fit the pool")
            self._obstacle = "KV pool"
            return False
        self._waiting.popleft()
        request.computed = request.cached
        if math.isnan(request.started):
            request.started = self.now
        return True

    def _prefill(self, batch: list[tuple[Request, Chunk]]) -> None:
        decodes = len(self._decoding) if self.server.policy.mixes else 0
        steps, chunks = 1, [chunk for _, chunk in batch]
        if batch[0][0] is self._prefilling:
            steps, chunks = self._repeat(self._prefilling, chunks, decodes)
        context = self._context / decodes + (steps - 1) / 2 if decodes else 0.0
        seconds = self.server.step_time(decodes, context, chunks)
        self._elapse(steps, seconds, decodes)
        self.totals.prefill_seconds += steps * seconds
        self.totals.prefill_steps += steps
        for request, (tokens, cached) in batch:
            self.totals.prefill_tokens += steps * tokens
            if cached + tokens == request.prompt + request.generated:
                self._start_decoding(request)

    def _repeat(self, request: Request, chunks: list[Chunk], decodes: int) -> tuple[int, list[Chunk]]:
        """One prompt fills this step. Gives how many such steps run in a row, and the chunks of the middle one."""
        each = sum(tokens for tokens, _ in chunks)
        more = (request.prompt + request.generated - request.computed - 1) // each
        if decodes:
            more = min(more, self._steps_with_this_batch() - 1)
        request.computed += more * each
        return 1 + more, [(tokens, cached + more * each // 2) for tokens, cached in chunks]

    def _steps_with_this_batch(self) -> int:
        """Until a reply ends or the pool fills."""
        return self.pool.steps_that_fit(self._finishing[0][0] - self._step)

    def _decode_stretch(self, next_arrival: float) -> None:
        """Jumps to the next event: a reply ends, the pool fills, or a request arrives."""
        server, decodes = self.server, len(self._decoding)
        context = self._context / decodes
        steps = self._steps_with_this_batch()
        if steps > 1 and next_arrival < math.inf and not self._waiting:
            until_arrival = (next_arrival - self.now) / server.step_time(decodes, context, ())
            steps = max(1, min(steps, math.ceil(until_arrival) + server.policy.overlaps))
        self._elapse(steps, server.step_time(decodes, context + (steps - 1) / 2, ()), decodes)

    def _elapse(self, steps: int, step_seconds: float, decodes: int) -> None:
        seconds, totals = steps * step_seconds, self.totals
        self.now += seconds
        self._last_step_began = self.now - step_seconds
        grown = 0
        if decodes:
            grown = self.pool.grow(steps)
            self._step += steps
            self._context += steps * decodes
            totals.output_tokens += steps * decodes
        totals.busy_seconds += seconds
        totals.batch_integral += seconds * len(self._decoding)
        totals.context_integral += seconds * (self._context - steps * decodes / 2)
        totals.pool_integral += seconds * ((used := self.pool.used) - grown / 2)
        if used > totals.peak_pool:
            totals.peak_pool = used
        if self._obstacle == "KV pool":
            totals.seconds_short_of_pool += seconds
        elif self._obstacle:
            totals.seconds_short_of_slots += seconds

    def _start_decoding(self, request: Request) -> None:
        """The step that completes a prompt also yields a token."""
        if not request.generated:
            request.first_token = self.now
        request.generated += 1
        request.joined = self._step
        self.totals.output_tokens += 1
        self._context += request.prompt + request.generated
        self.pool.start_growing(request)
        self._tickets += 1
        self._decoding[self._tickets] = request
        heapq.heappush(self._finishing, (self._step + request.reply - request.generated, self._tickets))

    def _retire(self) -> list[Request]:
        finished = []
        while self._finishing and self._finishing[0][0] <= self._step:
            # A preempted request leaves its old ticket in the heap.
            if request := self._decoding.pop(heapq.heappop(self._finishing)[1], None):
                self._release(request)
                request.finished = self.now
                finished.append(request)
        self.unfinished -= len(finished)
        return finished

    def _preempt(self) -> None:
        """The newest request gives up its blocks and goes back to the head of the queue, to be recomputed."""
        if self._prefilling:
            request, self._prefilling = self._prefilling, None
            self.pool.release(request, steps_grown=None)
        else:
            request = self._decoding.popitem()[1]
            self._release(request)
        request.computed = 0
        self._waiting.appendleft(request)
        self.totals.preemptions += 1

    def _release(self, request: Request) -> None:
        steps = self._step - request.joined
        request.generated += steps
        self.pool.release(request, steps)
        self._context -= request.prompt + request.generated
