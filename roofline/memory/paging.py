"""The cache that a sequence takes on one GPU, in whole blocks."""

from collections import Counter
from math import ceil

import msgspec

from ...catalog.dtypes import BYTES_PER_ELEMENT, Dtype
from ...catalog.models import Attention, Recurrent
from ..parallel.sharding import Stage


class CacheGroup(msgspec.Struct, frozen=True):
    """The layers that keep the same span of tokens."""

    block_bytes: int
    most_blocks: int | None  # None: every token is kept

    def bytes_of(self, blocks: int) -> int:
        return self.block_bytes * min(blocks, self.most_blocks or blocks)


class Paging(msgspec.Struct, frozen=True):
    block_size: int
    groups: tuple[CacheGroup, ...]
    state_bytes: int

    def sequence_bytes(self, tokens: int, shared_prefix: int = 0) -> int:
        """The bytes of a sequence's own blocks and recurrent state. Only whole blocks of a prefix can be shared."""
        blocks = ceil(tokens / self.block_size) - min(shared_prefix, tokens) // self.block_size
        return sum(group.bytes_of(blocks) for group in self.groups) + self.state_bytes

    def transient_prefill_bytes(self, blocks: int, step_blocks: int) -> int:
        """The bytes that windowed layers hold beyond their windows while a prompt of `blocks` is prefilled."""
        windowed = [(group.block_bytes, group.most_blocks) for group in self.groups if group.most_blocks]
        return sum(size * min(max(0, blocks - window), step_blocks) for size, window in windowed)

    def prefix_bytes(self, shared_prefix: int) -> int:
        return sum(group.bytes_of(shared_prefix // self.block_size) for group in self.groups)


def paging(stage: Stage, kv_dtype: Dtype, block_size: int) -> Paging:
    elements: Counter[int | None] = Counter()
    for layer, count in stage.kinds:
        for mixer in layer.mixers:
            if not isinstance(mixer, Recurrent):
                most_blocks = _window_blocks(mixer, block_size) if isinstance(mixer, Attention) else None
                elements[most_blocks] += count * mixer.cached_per_token
    block_bytes = block_size * int(BYTES_PER_ELEMENT[kv_dtype])
    groups = tuple(CacheGroup(count * block_bytes, most_blocks) for most_blocks, count in elements.items())
    return Paging(block_size, groups, sum(count * layer.state_bytes for layer, count in stage.kinds))


def _window_blocks(attention: Attention, block_size: int) -> int | None:
    """The most blocks that a window spans. A sliding one may start in the middle of a block; a chunk does not."""
    if attention.window is None:
        return None
    return ceil((attention.window + (0 if attention.chunked else block_size - 1)) / block_size)
