"""vLLM's scheduling rules, followed a step and a block at a time, sharing no code with the simulator."""

from collections import deque
from dataclasses import dataclass, field


@dataclass(eq=False)
class Block:
    name: tuple | None = None
    holders: int = 0


@dataclass(eq=False)
class Job:
    sent: float
    input_len: int
    output_len: int
    tokens: list  # of the prompt and the reply; equal values are equal tokens
    generated: int = 0
    computed: int = 0
    blocks: list = field(default_factory=list)
    cached: int | None = None
    first_token: float | None = None
    finished: float | None = None

    @property
    def length(self):
        return self.input_len + self.generated


class Scheduler:
    def __init__(self, blocks, size, max_tokens, max_sequences):
        self.size, self.max_tokens, self.max_sequences = size, max_tokens, max_sequences
        self.all = [Block() for _ in range(blocks)]
        self.free, self.waiting, self.running = list(self.all), deque(), []
        self.preemptions = 0

    def run(self, jobs, step_seconds):
        now, unsent = 0.0, deque(jobs)
        while unsent or self.waiting or self.running:
            if not self.waiting and not self.running:
                now = max(now, unsent[0].sent)
            while unsent and unsent[0].sent <= now:
                self.waiting.append(unsent.popleft())
            scheduled = self.schedule()
            now += step_seconds(sum(scheduled.values()))
            for job in scheduled:
                if job.computed == job.length:
                    job.generated += 1
                    job.first_token = job.first_token or now
                    if job.generated == job.output_len:
                        job.finished = now
                        self.running.remove(job)
                        self.release(job)

    def schedule(self):
        scheduled, before = {}, self.preemptions
        for job in list(self.running):
            tokens = min(job.length - job.computed, self.max_tokens - sum(scheduled.values()))
            while job in self.running and self.lacking(job, job.computed + tokens) > len(self.free):
                self.release(victim := self.running.pop())
                self.waiting.appendleft(victim)
                self.preemptions += 1
            if job in self.running and tokens:
                scheduled[job] = self.compute(job, tokens)
        while self.waiting and self.preemptions == before and len(self.running) < self.max_sequences:
            job, budget = self.waiting[0], self.max_tokens - sum(scheduled.values())
            hits = self.find(job)
            needed = -(-job.length // self.size) - sum(block.holders > 0 for block in hits)
            if not budget or needed > len(self.free):
                break
            for block in hits:
                self.take(job, block)
            job.computed = len(hits) * self.size
            job.cached = job.computed if job.cached is None else job.cached
            self.running.append(self.waiting.popleft())
            scheduled[job] = self.compute(job, min(job.length - job.computed, budget))
        return scheduled

    def find(self, job):
        named, hits = {block.name: block for block in self.all}, []
        while len(hits) < (job.length - 1) // self.size and (name := self.name(job, len(hits))) in named:
            hits.append(named[name])
        return hits

    def compute(self, job, tokens):
        job.computed += tokens
        for _ in range(self.lacking(job, job.computed)):
            self.free[0].name = None
            self.take(job, self.free[0])
        for index in range(job.computed // self.size):
            job.blocks[index].name = self.name(job, index)
        return tokens

    def take(self, job, block):
        if not block.holders:
            self.free.remove(block)
        block.holders += 1
        job.blocks.append(block)

    def release(self, job):
        while job.blocks:
            block = job.blocks.pop()
            block.holders -= 1
            if not block.holders:
                self.free.insert(len(self.free) if block.name else 0, block)

    def lacking(self, job, tokens):
        return -(-tokens // self.size) - len(job.blocks)

    def name(self, job, index):
        return tuple(job.tokens[: (index + 1) * self.size])
