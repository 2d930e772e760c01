"""The KV pool of one replica: blocks that requests hold, idle ones that can be found again, and copies on the host."""

import math
from collections.abc import Callable

import msgspec

from ..workload.request import TO_THE_END, Content, Request
from .prefix_cache import PrefixCache


class PoolShape(msgspec.Struct, frozen=True, kw_only=True):
    """The size of a KV pool and of what it holds, in bytes on one GPU."""

    capacity: int
    block_size: int
    sequence_bytes: Callable[[int, int], int]  # of so many blocks, of which so many were found in the cache
    prefix_bytes: Callable[[int], int]  # of the first so many blocks, kept for others to find
    transient_prefill_bytes: Callable[[int], int] | None = None  # extra, while so many prompt blocks are computed
    caches_prefixes: bool = True
    host_capacity: int = 0
    host_rate: float = math.inf  # bytes a second, to the GPU

    @classmethod
    def of_blocks(cls, blocks: int, block_size: int) -> "PoolShape":
        """A pool for full attention, measured in blocks instead of bytes."""
        return cls(capacity=blocks, block_size=block_size, sequence_bytes=lambda count, _: count, prefix_bytes=int)


class KvPool:
    """A block allocator. A decoding request takes a block every `block_size` steps, so growth is summed by phase."""

    def __init__(self, shape: PoolShape) -> None:
        self.shape, self.capacity, self._block_size = shape, shape.capacity, shape.block_size
        self.cache = PrefixCache(shape.block_size, shape.prefix_bytes)
        self._host = PrefixCache(shape.block_size, shape.prefix_bytes) if shape.host_capacity else None
        self.used = 0
        self.future_bytes = 0  # what the running requests will yet take
        self.step = 0  # decoding steps so far
        self.next_growth = 0
        self._growth_by_phase = [0] * shape.block_size
        self._growth_per_cycle = 0

    def admit(self, request: Request, reply_tokens: int, for_others: float) -> bool:
        """Whether the prompt, `reply_tokens` and the bytes kept `for_others` fit. If so, it takes its cached blocks."""
        size, bytes_of = self._block_size, self.shape.sequence_bytes
        length, total = request.input_len + request.generated, request.input_len + request.output_len - 1
        known_hit = request.known_hit if math.isnan(request.started) else None
        found = shared = 0
        if not self.shape.caches_prefixes:
            request.content, request.has_history = (), False
        if request.content:
            self._evict(self.next_growth)
            found, shared = self.cache.find(request.content, (length - 1 if known_hit is None else known_hit) // size)
        if (final := bytes_of(-(-total // size), found)) > self.capacity:  # a hit's own window or state is on top
            found, shared, final = 0, 0, bytes_of(-(-total // size), 0)
        needed = bytes_of(-(-min(length + reply_tokens, total) // size), found) - shared
        if self.used and self.shape.transient_prefill_bytes:
            needed += self.shape.transient_prefill_bytes(-(-length // size) - found)
        if self.used + needed + max(self.next_growth, for_others) > self.capacity:
            return False
        request.hit_blocks = request.findable_blocks = found
        request.kv_bytes, request.final_kv_bytes, request.computed = 0, final, found * size
        self.future_bytes += final
        if found:
            request.kv_bytes = self.shape.prefix_bytes(found)
            self.future_bytes -= request.kv_bytes
            self.used += request.kv_bytes - self.cache.hold(request.content, 0, found)
        if known_hit is not None:
            request.computed = known_hit
        elif self._host:
            self._load_from_host(request, self._host.find(request.content, (length - 1) // size)[0])
        return True

    def extend(self, request: Request, tokens: int, steps: int = 1) -> bool:
        """Allocates blocks for a request's first `tokens`. Returns False if decoding needs the room within `steps`."""
        size = self._block_size
        more = self.shape.sequence_bytes(-(-tokens // size), request.hit_blocks) - request.kv_bytes
        if self.used + more + (self.next_growth if steps == 1 else self._growth(steps)) > self.capacity:
            return False
        request.kv_bytes += more
        self.used += more
        self.future_bytes -= more
        if request.content:
            self._cache_blocks(request, tokens // size)
        return True

    def start_growing(self, request: Request) -> None:
        size = self._block_size
        blocks = (request.input_len + request.output_len - 2) // size - (request.computed - 1) // size
        request.joined = self.step
        request.block_bytes = (request.final_kv_bytes - request.kv_bytes) // blocks if blocks else 0
        self._add_growth(request, request.block_bytes)

    def steps_that_fit(self, steps: int) -> int:
        """How many of the next `steps` decode steps the pool has room for."""
        room, size = self.capacity - self.used, self._block_size
        if (steps // size + 1) * self._growth_per_cycle <= room or self._growth(steps) <= room:
            return steps
        cycles, room = divmod(room, self._growth_per_cycle)
        steps = cycles * size
        while (room := room - self._growth_by_phase[(self.step + steps) % size]) >= 0:
            steps += 1
        return steps

    def grow(self, steps: int) -> int:
        """Allocates the blocks for so many decode steps, and returns their bytes."""
        grown = self.next_growth if steps == 1 else self._growth(steps)
        self.used += grown
        self.future_bytes -= grown
        self.step += steps
        self.next_growth = self._growth_by_phase[self.step % self._block_size]
        return grown

    def stop_growing(self, request: Request) -> None:
        """Takes a request out of the decode batch, and brings its own counts up to date."""
        size, steps = self._block_size, self.step - request.joined
        self._add_growth(request, -request.block_bytes)
        blocks = (request.computed + steps - 1) // size - (request.computed - 1) // size
        request.kv_bytes += request.block_bytes * blocks
        request.computed += steps
        request.generated += steps

    def release(self, request: Request, preempted: bool) -> None:
        """Frees a request's blocks. Full ones stay cached; unshared ones are tracked only if they can evict others."""
        if self.cache.idle_bytes:
            self._evict()
        is_all_named = request.content and request.content[-1][1] == TO_THE_END
        if (preempted or self.cache.idle_bytes or self._host) and not is_all_named:
            request.content += ((object(), TO_THE_END),)
        self.future_bytes -= request.final_kv_bytes - request.kv_bytes
        if request.content:
            self._cache_blocks(request, blocks := request.computed // self._block_size)
            self.used += self.cache.release(request.content, blocks)
            self._copy_to_host(request.content, blocks)
            if request.has_history and not preempted:  # the next turn's history is about to take its place
                self._forget_history(request.content)
        self.used -= request.kv_bytes

    def remember(self, content: Content, tokens: int) -> None:
        """Caches the first `tokens` of this content, as though its request had just finished here."""
        if self.shape.caches_prefixes:
            self.cache.store(content, tokens // self._block_size)
            self._evict()
            self._copy_to_host(content, tokens // self._block_size)

    def _cache_blocks(self, request: Request, blocks: int) -> None:
        if (blocks := min(blocks, request.content[-1][1] // self._block_size)) > request.findable_blocks:
            self.used -= self.cache.hold(request.content, request.findable_blocks, blocks)
            request.findable_blocks = blocks

    def _evict(self, coming: int = 0) -> None:
        """Evicts the idle blocks that no longer fit. This can wait for the cache's next use, since the order is LRU."""
        self.cache.shrink_to(self.capacity - self.used - coming)

    def _load_from_host(self, request: Request, blocks: int) -> None:
        found, prefix_bytes = request.hit_blocks, self.shape.prefix_bytes
        request.loaded = max(0, prefix_bytes(blocks) - prefix_bytes(found))
        request.computed = max(found, blocks) * self._block_size

    def _copy_to_host(self, content: Content, blocks: int) -> None:
        if self._host:
            self._host.store(content, blocks)
            self._host.shrink_to(self.shape.host_capacity)

    def _forget_history(self, content: Content) -> None:
        key = next(key for key, end in reversed(content) if end != TO_THE_END)
        for cache in filter(None, (self.cache, self._host)):
            cache.forget(key)

    def _add_growth(self, request: Request, change: int) -> None:
        self._growth_by_phase[(request.joined - request.computed) % self._block_size] += change
        self._growth_per_cycle += change
        self.next_growth = self._growth_by_phase[self.step % self._block_size]

    def _growth(self, steps: int) -> int:
        due, size = self._growth_by_phase, self._block_size
        first = self.step % size
        last = first + steps % size
        wrapped = sum(due[: last - size]) if last > size else 0
        return steps // size * self._growth_per_cycle + sum(due[first:last]) + wrapped
