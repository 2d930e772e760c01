"""A prefix cache: which blocks can be found, who holds them, and which go first.

Whoever holds a block holds all before it, and lets go from the last. So of each span of content, some leading blocks
are held, the next are idle but findable, and the rest are gone: three numbers stand for any number of blocks.
"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from ..workload.request import Content


@dataclass(slots=True)
class _Span:
    start: int
    held: int
    end: int
    holders: dict[int, int]  # how many requests hold it up to each block


class PrefixCache:
    def __init__(self, block_size: int, bytes_of: Callable[[int], int]) -> None:
        """`bytes_of` gives the size of a sequence's first n blocks, which is not linear under a sliding window."""
        self._block_size, self._bytes_of = block_size, bytes_of
        self._spans: dict[Hashable, _Span] = {}
        self._idle: OrderedDict[Hashable, _Span] = OrderedDict()  # least recently used first
        self.idle_bytes = 0

    def find(self, content: Content, most: int) -> tuple[int, int]:
        """The unbroken run of blocks from the start, and the bytes of those that someone already holds."""
        found = in_use = 0
        for key, start, stop in self._pieces(content, most):
            if (span := self._spans.get(key)) is None:
                break
            found = min(span.end, stop)
            in_use += self._bytes_of(min(span.held, stop)) - self._bytes_of(start)
            if found < stop:
                break
        return found, in_use

    def hold(self, content: Content, before: int, blocks: int) -> int:
        """Extends a request's hold from `before` to `blocks`. Returns the bytes of new blocks that others hold too."""
        shared, size = 0, self._bytes_of
        for key, start, stop in self._pieces(content, blocks):
            if stop <= before:
                continue
            if (span := self._spans.get(key)) is None:
                span = self._spans[key] = _Span(start, start, start, {})
            if before > start:
                _count(span.holders, before, -1)
            _count(span.holders, stop, 1)
            shared += size(min(span.held, stop)) - size(max(start, before))
            if stop > span.held:
                self.idle_bytes -= size(min(span.end, stop)) - size(span.held)
                span.held = stop
                if stop >= span.end:
                    span.end = stop
                    self._idle.pop(key, None)
        return shared

    def release(self, content: Content, blocks: int) -> int:
        """Ends a hold, and returns the bytes that others still hold. The rest become idle, to be evicted tail first."""
        shared, size = 0, self._bytes_of
        for key, start, stop in reversed(list(self._pieces(content, blocks))):
            span = self._spans[key]
            _count(span.holders, stop, -1)
            held = max(span.holders, default=start)
            shared += size(min(held, stop)) - size(start)
            if held < span.held:
                self.idle_bytes += size(span.held) - size(held)
                span.held = held
                self._idle[key] = span
                self._idle.move_to_end(key)
        return shared

    def store(self, content: Content, blocks: int) -> None:
        """Caches these blocks, as though a request had just finished with them."""
        self.hold(content, 0, blocks)
        self.release(content, blocks)

    def forget(self, key: Hashable) -> None:
        if span := self._idle.get(key):
            self._cut(key, span, span.held)

    def shrink_to(self, idle_bytes: int) -> None:
        size = self._bytes_of
        while self.idle_bytes > idle_bytes and self._idle:
            key, span = next(iter(self._idle.items()))
            keep = size(span.end) - (self.idle_bytes - idle_bytes)
            fitting = bisect_right(range(span.end), keep, span.held, key=size) - 1 if keep >= size(span.held) else 0
            self._cut(key, span, max(span.held, fitting))

    def _cut(self, key: Hashable, span: _Span, end: int) -> None:
        self.idle_bytes -= self._bytes_of(span.end) - self._bytes_of(end)
        span.end = end
        if end == span.held:
            del self._idle[key]
        if end == span.start:
            del self._spans[key]

    def _pieces(self, content: Content, blocks: int) -> Iterator[tuple[Hashable, int, int]]:
        """The first `blocks`, span by span. A block belongs to the span of its last token."""
        start = 0
        for key, end in content:
            if (stop := min(end // self._block_size, blocks)) > start:
                yield key, start, stop
                start = stop


def _count(counts: dict[int, int], key: int, change: int) -> None:
    if count := counts.get(key, 0) + change:
        counts[key] = count
    else:
        del counts[key]
