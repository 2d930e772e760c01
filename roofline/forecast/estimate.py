"""The analytic estimate of a replica in a steady state, which tells the simulations where to start."""

import math
from typing import NamedTuple

from ..simulation.scheduler import SchedulerConfig
from ..workload.workload import Workload

_ROUNDS = 6  # of Little's law
_LEAST_DECODING_SHARE = 0.05  # of a replica's time


class SteadyState(NamedTuple):
    """One replica whose requests all have the mean lengths, and find `cached_tokens` of their prompts in its cache."""

    config: SchedulerConfig
    workload: Workload
    cached_tokens: float
    prefill_only: bool = False

    @property
    def max_batch(self) -> int:
        """The most requests that run at once, when they are on average half way through their replies."""
        config, pool, workload = self.config, self.config.pool, self.workload
        prefix = workload.shared_prefix // pool.block_size if pool.caches_prefixes else 0
        blocks = max(math.ceil(round(self._context) / pool.block_size), prefix + 1)
        shared = pool.prefix_bytes(prefix)
        most = config.max_sequences
        if self.prefill_only:  # it holds the prompts of two steps
            most = min(most, 2 * config.ranks * math.ceil(config.max_tokens / workload.mean_input))
        return max(1, min((pool.capacity - shared) // max(1, pool.sequence_bytes(blocks, prefix) - shared), most))

    @property
    def max_rate(self) -> float:
        """The requests a second that the replica serves with its batch full."""
        step, prompt = self._step_and_prompt_seconds(self.max_batch)
        server = self.config.api_server
        intake = server.request_seconds + self.workload.mean_input * server.prompt_token_seconds
        return 1 / max(prompt + self._output_len * step / self.max_batch, intake)

    @property
    def reply_seconds(self) -> float:
        """The time of a whole reply to a user who has the replica alone."""
        server, prefill = self.config.api_server, self.config.step_time(0, 0, self._prompt_chunks)
        return server.request_seconds + server.delay_seconds + prefill + self._output_len * self.token_seconds(1)

    def token_seconds(self, batch: int) -> float:
        """The time between a user's tokens: one step, plus the prompts of the others who join the batch meanwhile."""
        step, prompt = self._step_and_prompt_seconds(batch)
        return step + prompt * (batch - 1) / self.workload.mean_output

    def in_flight(self, rate: float) -> float:
        """The mean number of requests that are running when `rate` arrive each second."""
        batch, prefill = 1.0, self.config.step_time(0, 0, self._prompt_chunks)
        for _ in range(_ROUNDS):
            step, prompt = self._step_and_prompt_seconds(math.ceil(batch))
            decoding_share = max(_LEAST_DECODING_SHARE, 1 - rate * prompt)
            batch = min(self.max_batch, rate * (prefill + self._output_len * step) / decoding_share)
        return batch

    @property
    def _context(self) -> float:
        return self.workload.mean_input + self.workload.mean_output / 2

    @property
    def _output_len(self) -> float:
        return 0 if self.prefill_only else self.workload.mean_output

    @property
    def _prompt_chunks(self) -> list[tuple[int, int]]:
        """One prompt, cut into chunks if a pipeline would spread it over its microbatches."""
        length = round(self.workload.mean_input)
        cached = min(round(self.cached_tokens), length - 1) if self.config.pool.caches_prefixes else 0
        most = self.config.max_tokens if self.config.microbatches > 1 else length
        return [(min(most, length - start), start) for start in range(cached, length, most)]

    def _step_and_prompt_seconds(self, batch: int) -> tuple[float, float]:
        """The time of a decode step at this batch size, and the time that each new prompt adds to the steps."""
        config, chunks, decodes = self.config, self._prompt_chunks, 0 if self.prefill_only else batch
        step = config.step_time(decodes, self._context, ()) if decodes else 0.0
        if config.receives_caches:
            return step, 0.0
        joining = round((batch - 1) / self._output_len) if decodes else batch
        fitting = config.ranks * config.microbatches * config.max_tokens // sum(tokens for tokens, _ in chunks)
        together = max(1, min(joining, fitting))
        return step, (config.step_time(decodes, self._context, chunks * together) - step) / together
