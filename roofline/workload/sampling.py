"""Draws requests of a workload: their lengths, and what they have in common. One seed always gives the same ones."""

from itertools import count, repeat

import numpy as np
from numpy.typing import NDArray

from .request import TO_THE_END, Content, Request
from .trace import Trace
from .workload import Workload


class RequestSampler:
    """A source of a workload's requests, none of them longer than `max_length`.

    `p_elsewhere` is the chance that a chat's last turn ran on a replica that is not simulated, and so is not cached.
    """

    def __init__(self, workload: Workload, max_length: int, rng: np.random.Generator, p_elsewhere: float = 0) -> None:
        self.workload, self.max_length, self.random, self.p_elsewhere = workload, max_length, rng, p_elsewhere
        self.common: Content = (("prefix", workload.shared_prefix),) if workload.shared_prefix else ()
        self._keys = count()
        self._next_row = 0

    def draw(self, number: int) -> list[Request]:
        workload = self.workload
        if (trace := workload.trace) and workload.follows_ids:  # only rows in their order keep what they share
            self._next_row += number
            return self.from_trace(trace, np.arange(self._next_row - number, self._next_row))
        if trace:
            return self.from_trace(trace, trace.rows_at(self.quantiles(number)))
        prompts = workload.prompts.at(self.quantiles(number)) + workload.shared_prefix
        return self._with_histories(self._requests(prompts, workload.replies.at(self.quantiles(number))), 0)

    def from_trace(self, trace: Trace, places: NDArray[np.intp]) -> list[Request]:
        """The requests at these places in a log, which wraps round at either end."""
        laps, rows = np.divmod(places, len(trace.prompts))
        requests = self._requests(trace.prompts[rows], trace.replies[rows])
        if not (trace.prefixes and self.workload.follows_ids):
            return self._with_histories(requests, trace.cached[rows])
        for request, row, lap in zip(requests, rows.tolist(), laps.tolist(), strict=True):
            request.content += trace.prefixes.content(row, lap)
        return requests

    def quantiles(self, number: int) -> NDArray[np.float64]:
        """Evenly spaced quantiles, shuffled, so that even a few requests have the right mean and tail."""
        return (self.random.permutation(number) + 0.5) / max(number, 1)

    def pauses(self, number: int, mean: float) -> NDArray[np.float64]:
        return -mean * np.log(self.quantiles(number))

    def new_key(self) -> tuple[str, int]:
        return "chat", next(self._keys)

    def ran_on_another_replica(self) -> bool:
        return bool(self.p_elsewhere) and self.random.random() < self.p_elsewhere

    def _requests(self, prompts: NDArray[np.int64], replies: NDArray[np.int64]) -> list[Request]:
        if cancellations := self.workload.cancellations:
            # A quantile under the cancelled share is, rescaled, the point at which that reply is cut off.
            replies = np.ceil(replies * np.minimum(self.quantiles(len(replies)) / cancellations, 1)).astype(np.int64)
        replies = np.minimum(replies, np.maximum(self.max_length - prompts, self.max_length // 2))
        prompts = np.minimum(prompts, self.max_length - replies)
        return list(map(Request, prompts.tolist(), replies.tolist(), repeat(0.0), repeat(self.common)))

    def _with_histories(self, requests: list[Request], logged: NDArray[np.int64] | int) -> list[Request]:
        """The requests, with the cached part of each prompt marked as its user's earlier turns."""
        prefix, share = self.workload.shared_prefix, self.workload.cache_hit
        if share or np.any(logged):
            prompts = np.array([request.input_len for request in requests])
            ends = np.minimum(np.maximum(logged, prefix + share * (prompts - prefix)), prompts - 1).astype(np.int64)
            for request, end in zip(requests, ends.tolist(), strict=True):
                if end > prefix:
                    request.content, request.has_history = (*self.common, (self.new_key(), end)), True
        return requests


class User:
    """A user who holds one chat after another, starting at `turn`."""

    def __init__(self, sampler: RequestSampler, turn: int = 0) -> None:
        self._sampler, self._turn = sampler, turn
        self._context = round(turn * sampler.workload.mean_turn)
        self._key = sampler.new_key()

    def send(self, request: Request) -> None:
        """Makes a drawn request the next turn, by putting the chat so far before its own tokens."""
        sampler = self._sampler
        if self._turn == sampler.workload.turns:
            self._turn = self._context = 0
        room = sampler.max_length - request.input_len - request.output_len
        if not self._turn or self._context > room or sampler.ran_on_another_replica():
            self._key = sampler.new_key()  # nothing to reuse: even a truncated history has a new start
        request.input_len += min(self._context, room)
        request.content = (*sampler.common, (self._key, TO_THE_END))
        self._turn += 1
        self._context = request.input_len + request.output_len - sampler.workload.shared_prefix
