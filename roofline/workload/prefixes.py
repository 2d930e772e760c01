"""What the requests of a log have in common, where it says: by the ids of their blocks, or of their conversations."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from .request import TO_THE_END, Content

_ROWS_SAMPLED = 20_000


@dataclass(frozen=True)
class BlockIds:
    """Mooncake's form: an id for each block of a prompt. Equal leading ids are equal tokens."""

    ids: NDArray[np.int64]  # of all rows, end to end
    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    prompts: NDArray[np.int64]
    block_size: int

    @classmethod
    def of(
        cls, ids: NDArray[np.int64], starts: NDArray[np.int64], counts: NDArray[np.int64], prompts: NDArray[np.int64]
    ) -> "BlockIds":
        """A log does not state its block size: it is the power of two that suits the prompts with most ids."""
        fullest = counts >= np.median(counts[counts > 0])
        size = 2 ** int(np.ceil(np.log2(max(1, np.median(prompts[fullest] / counts[fullest])))))
        return cls(ids, starts, counts, prompts, size)

    def content(self, row: int, lap: int) -> Content:
        """A log that is played again brings new text each `lap`."""
        ids, prompt = self.ids[self.starts[row] :][: self.counts[row]].tolist(), int(self.prompts[row])
        keys = list(accumulate(ids, lambda before, block: hash((before, block)), initial=lap))
        return tuple((keys[n], min(n * self.block_size, prompt)) for n in range(1, len(keys)))

    def reusable_share(self) -> float:
        seen: set[object] = set()
        reused, rows = 0, min(len(self.prompts), _ROWS_SAMPLED)
        for content in (self.content(row, 0) for row in range(rows)):
            reused += max((end for key, end in content if key in seen), default=0)
            seen.update(key for key, _ in content)
        return reused / int(self.prompts[:rows].sum())


@dataclass(frozen=True)
class Sessions:
    """A prompt is its conversation's last prompt, that reply, and new tokens, as far as its length allows."""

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
