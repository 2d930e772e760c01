"""The prefixes that a log's requests share, found from its block ids or its conversation ids."""

from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

from .request import TO_THE_END, Content

_MIXER = np.uint64(0x9E3779B97F4A7C15)


class BlockIds:
    """Mooncake's form: an id for each block of a prompt. Equal leading ids are equal tokens."""

    def __init__(
        self, ids: NDArray[np.int64], starts: NDArray[np.int64], counts: NDArray[np.int64], prompts: NDArray[np.int64]
    ) -> None:
        """`ids` are those of all rows, end to end."""
        self._ids, self._starts, self._counts, self._prompts = ids, starts, counts, prompts
        # A log does not state its block size: it is the power of two that suits the prompts with most ids.
        fullest = counts >= np.median(counts[counts > 0])
        self.block_size = 2 ** int(np.ceil(np.log2(max(1, np.median(prompts[fullest] / counts[fullest])))))

    def content(self, row: int, lap: int) -> Content:
        """The shared spans of a row's prompt. Each `lap` of a replayed log has new text."""
        spans = self._spans
        own = slice(*spans.first_of_row[row : row + 2])
        keys, ends = spans.keys[own].tolist(), spans.ends[own].tolist()
        return tuple(((lap, key), end) for key, end in zip(keys, ends, strict=True))

    def reusable_share(self) -> float:
        return self._spans.repeated_tokens / int(self._prompts.sum())

    @cached_property
    def _spans(self) -> "_Spans":
        """The spans of all rows. A span is a run of blocks that the same requests share; unshared blocks have none."""
        counts, firsts = self._counts, np.cumsum(self._counts) - self._counts
        rows = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(rows)) - firsts[rows]
        mixed = self._ids[self._starts[rows] + places].view(np.uint64) * _MIXER
        mixed = (mixed + places.view(np.uint64) + np.uint64(1)) * _MIXER
        mixed ^= mixed >> np.uint64(29)
        sums = np.cumsum(mixed := mixed * _MIXER)
        keys = sums - (sums - mixed)[firsts[rows]]  # a hash of each id with all before it in its row
        _, first_seen, kinds, sharers = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        sharers, ends = sharers[kinds], np.minimum((places + 1) * self.block_size, self._prompts[rows])
        is_last = (sharers > 1) & ((sharers != np.roll(sharers, -1)) | (places == counts[rows] - 1))
        tokens = np.maximum(0, ends - places * self.block_size)
        repeated = int(tokens.sum() - tokens[first_seen].sum())
        first_of_row = np.searchsorted(rows[is_last], np.arange(len(counts) + 1))
        return _Spans(keys[is_last], ends[is_last], first_of_row, repeated)


class _Spans(msgspec.Struct, frozen=True):
    keys: NDArray[np.uint64]
    ends: NDArray[np.int64]
    first_of_row: NDArray[np.intp]
    repeated_tokens: int


class Sessions(msgspec.Struct, frozen=True):
    """A log's conversations. A prompt starts with the previous prompt and its reply, as far as its length allows."""

    chats: NDArray[np.int64]  # a prompt shorter than the last starts another
    kept: NDArray[np.int64]  # the tokens of each row that the next one begins with
    prompts: NDArray[np.int64]

    @classmethod
    def of(cls, ids: NDArray[np.int64], prompts: NDArray[np.int64], replies: NDArray[np.int64]) -> "Sessions":
        order = np.argsort(ids, kind="stable")
        prompt, whole = prompts[order], (prompts + replies)[order]
        goes_on = (np.diff(ids[order]) == 0) & (np.diff(prompt) >= 0)
        chats, kept = np.zeros_like(prompts), np.zeros_like(prompts)
        chats[order[1:]] = np.cumsum(~goes_on)
        kept[order[:-1]] = goes_on * np.where(prompt[1:] >= whole[:-1], whole[:-1], prompt[:-1])
        return cls(chats, kept, prompts)

    def content(self, row: int, lap: int) -> Content:
        drops_reply = self.kept[row] == self.prompts[row]  # as when reasoning is left out of the history
        return (((lap, int(self.chats[row])), int(self.prompts[row]) if drops_reply else TO_THE_END),)

    def reusable_share(self) -> float:
        return float(self.kept.sum() / self.prompts.sum())
