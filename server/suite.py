"""The standard loads. Each isolates one cause of a server's speed, and is sized from those before it to end in time."""

import math
import time
from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ..roofline.api import MAX_REQUESTS, Workload
from .load import Outcome

Purpose = Literal["warm-up", "fit", "held out", "replay"]
Run = Callable[[Workload, Purpose, float], Awaitable[Outcome]]  # with the seconds that the load should take

_SHARES = 13  # into which the time is cut; most loads get one
_FOR_THE_OPEN_LOOP, _FOR_LONG_CONTEXTS = 3.0, 2.0
_SHORT_PROMPT, _MIDDLING_PROMPT, _LONG_CONTEXT = 128, 512, 4096
_PROMPTS, _BATCHES = (512, 2048, 8192, 32_768), (4, 16, 64, 128, 256)
_SHORT_REPLY, _MIDDLING_REPLY, _LONG_REPLY = 16, 128, 512
_POOL_SHARE = 0.8  # that a load may fill, since preemption would mix the causes
_GROWTH = 1.5  # of a step's time from one batch to the next, at a guess
_OPEN_LOOP_LOAD = 0.5  # of the capacity
_FEWEST_REQUESTS = 4
_FASTEST_RATE = 100  # requests a second
_LEAST_SECONDS = 1e-5  # of a step or a prompt's token, so that no guess divides by zero


class Limits(NamedTuple):
    context: int
    pool_tokens: int
    sequences: int | None  # None until the server or a load shows it


class Suite:
    def __init__(self, run: Run, limits: Limits, seconds: float) -> None:
        self._run, self.limits = run, limits
        self._share, self._end = seconds / _SHARES, time.monotonic() + seconds
        self._short = min(_SHORT_PROMPT, limits.context // 4)
        self._step = self._prompt_token = 0.0  # seconds, as last measured
        self._batch, self._batch_step = 1, 0.0

    async def run(self) -> None:
        await self._warm_up()
        await self._one_user()
        await self._rising_prompts()
        await self._rising_batch()
        await self._long_contexts()
        await self._open_loop()

    async def replay(self, workload: Workload, seconds: float) -> Outcome:
        """The user's own workload at its peak, cut to about `seconds` unless it gives a number of requests."""
        prefill, decode = workload.mean_input * self._prompt_token, workload.mean_output * self._batch_step
        if rate := workload.design_rate:
            requests = workload.requests or max(_FEWEST_REQUESTS, round(rate * seconds))
            seconds = requests / rate + prefill + decode
        else:
            clients = workload.clients
            wave = clients * prefill + decode * max(1, clients / self._batch) + workload.think_time
            requests = workload.requests or clients * max(workload.turns, int(seconds / wave))
            seconds = wave * math.ceil(requests / clients)
        name = "your workload" if workload.name == Workload().name else workload.name
        return await self._run(replace(workload, name=name, requests=min(requests, MAX_REQUESTS)), "replay", seconds)

    async def _warm_up(self) -> None:
        """A new server compiles kernels at its first long prompt and its first batch. These runs give a first guess."""
        prompt, clients = (
            self._fitting(_PROMPTS[1], _SHORT_REPLY),
            self._room_for(_BATCHES[0], self._short + _SHORT_REPLY),
        )
        await self._run(_closed("warm-up", clients, self._short, 4), "warm-up", self._share)
        warm = await self._run(_closed("warm-up", 1, self._fitting(_MIDDLING_PROMPT, 4), 4), "warm-up", self._share)
        self._learn(warm)
        if prompt * self._prompt_token < self._share:
            self._learn(await self._run(_closed("warm-up", 1, prompt, 4), "warm-up", self._share))

    async def _one_user(self) -> None:
        reply = self._reply(self._share / 4, self._step, self._short, most=_MIDDLING_REPLY)
        outcome = await self._repeated("one user", self._short, reply, self._share)
        self._step = self._batch_step = max(outcome.tpot_seconds, _LEAST_SECONDS)

    async def _rising_prompts(self) -> None:
        for prompt in dict.fromkeys(self._fitting(each, _SHORT_REPLY) for each in _PROMPTS):
            if prompt > _PROMPTS[0] and prompt * self._prompt_token > self._share:
                return
            outcome = await self._repeated(f"prompts of {prompt:,}", prompt, _SHORT_REPLY, self._share / 2)
            if prompt <= _LONG_CONTEXT:
                self._learn(outcome)

    async def _rising_batch(self) -> None:
        for clients in dict.fromkeys(self._room_for(each, self._short + 2 * _SHORT_REPLY) for each in _BATCHES):
            prefill, step = clients * self._short * self._prompt_token, _GROWTH * self._batch_step
            reply = self._reply(self._share - prefill, step, self._short, clients)
            seconds = prefill + reply * step
            if clients == 1 or (self._batch > 1 and not self._has(seconds, _FOR_LONG_CONTEXTS + _FOR_THE_OPEN_LOOP)):
                return
            outcome = await self._run(_closed(f"{clients:,} users", clients, self._short, reply), "fit", seconds)
            if outcome.flaws:
                return
            self._batch, self._batch_step = clients, max(outcome.tpot_seconds, self._step)
            if not self.limits.sequences and (found := outcome.sequence_limit):
                self.limits, self._batch = self.limits._replace(sequences=found), found
                return

    async def _long_contexts(self) -> None:
        prompt = min(self._fitting(_LONG_CONTEXT, 2 * _MIDDLING_REPLY), self.limits.pool_tokens // 4)
        in_time = int(self._share / (prompt * self._prompt_token))
        clients = self._room_for(max(1, min(_BATCHES[1], in_time)), prompt + 2 * _MIDDLING_REPLY)
        step = _GROWTH * self._batch_step if clients > self._batch else _GROWTH * self._step
        reply = self._reply(self._share, step, prompt, clients)
        seconds = clients * prompt * self._prompt_token + reply * step
        if prompt > self._short and self._has(seconds, _FOR_THE_OPEN_LOOP):
            await self._run(_closed("long contexts", clients, prompt, reply), "fit", seconds)

    async def _open_loop(self) -> None:
        """Poisson arrivals of varied lengths, which is unlike all the loads that the fit sees."""
        seconds = min(_FOR_THE_OPEN_LOOP * self._share, max(self._end - time.monotonic(), self._share))
        prompt = min(_MIDDLING_PROMPT, self.limits.context // 4)
        reply = min(self._reply(seconds / 8, self._batch_step, prompt, most=_MIDDLING_REPLY), prompt)
        batch = self._room_for(self._batch, 2 * (prompt + reply))
        rate = _OPEN_LOOP_LOAD / (prompt * self._prompt_token + reply * self._batch_step / batch)
        rate = float(f"{min(rate, _FASTEST_RATE):.3g}")
        requests = max(_FEWEST_REQUESTS, math.floor(0.75 * seconds * rate))  # which leaves time for the last to end
        load = Workload(
            name="open loop", rate=rate, requests=requests, input_len=prompt, output_len=reply, length_spread=0.5
        )
        await self._run(load, "held out", seconds)

    async def _repeated(self, name: str, prompt: int, reply: int, seconds: float) -> Outcome:
        each = prompt * self._prompt_token + reply * self._step
        requests = min(max(int(seconds / each), 1), 8)
        return await self._run(_closed(name, 1, prompt, reply, requests), "fit", requests * each)

    def _learn(self, outcome: Outcome) -> None:
        self._step = self._step or max(outcome.tpot_seconds, _LEAST_SECONDS)
        self._prompt_token = max(outcome.ttft_seconds / outcome.workload.mean_input, _LEAST_SECONDS / 100)

    def _reply(self, seconds: float, step: float, prompt: int, clients: int = 1, most: int = _LONG_REPLY) -> int:
        """The longest reply that fits the time, the context and the pool."""
        room = min(self.limits.context - 1, int(_POOL_SHARE * self.limits.pool_tokens / clients)) - prompt
        return max(2, min(max(int(seconds / step), _SHORT_REPLY), most, room))

    def _fitting(self, prompt: int, reply: int) -> int:
        room = min(self.limits.context, int(_POOL_SHARE * self.limits.pool_tokens))
        return max(min(prompt, room - reply - 2), room // 2 if prompt > room // 2 else 1)

    def _room_for(self, clients: int, tokens: int) -> int:
        return max(
            1, min(clients, self.limits.sequences or clients, int(_POOL_SHARE * self.limits.pool_tokens / tokens))
        )

    def _has(self, seconds: float, shares_to_come: float) -> bool:
        return time.monotonic() + seconds + shares_to_come * self._share < self._end


def _closed(name: str, clients: int, prompt: int, reply: int, requests: int | None = None) -> Workload:
    return Workload(name=name, concurrency=clients, input_len=prompt, output_len=reply, requests=requests or clients)
