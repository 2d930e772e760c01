"""One request, and what a simulation notes on it."""

import math
import sys
from collections.abc import Hashable

import msgspec

# What a request's tokens are, as far as a cache cares: spans in order, each a key and the token at which it ends.
# Equal keys are equal tokens after an equal beginning. Whatever follows the last span is the request's alone.
Content = tuple[tuple[Hashable, int], ...]

TO_THE_END = sys.maxsize  # of a span that takes in the reply


class Request(msgspec.Struct, eq=False, gc=False):
    input_len: int
    output_len: int
    sent: float = 0.0
    content: Content = ()
    has_history: bool = False  # its last span stands for earlier turns, which are put in the cache and not simulated
    pause: float = 0.0  # seconds that its client waits before sending it
    next_turn: "Request | None" = None  # its client's next, where that is not just the next in line
    known_hit: int | None = None  # tokens to count as cached, whatever the cache holds
    # The simulation fills in the rest.
    scored: bool = False
    replica: int = 0
    queued: float = math.nan
    started: float = math.nan
    first_token: float = math.nan
    finished: float = math.nan
    cached: int = 0  # prompt tokens that it did not compute when first admitted
    loaded: int = 0  # bytes of those that came from host memory
    generated: int = 0  # like `computed` and `kv_bytes`, as of the step at which it `joined` the decoding batch
    computed: int = 0
    joined: int = 0
    kv_bytes: int = 0  # counting shared blocks as its own
    final_kv_bytes: int = 0  # the same, at its last token
    block_bytes: int = 0  # of each block that its reply takes
    hit_blocks: int = 0
    findable_blocks: int = 0

    def with_known_hit(self) -> "Request":
        """A new request like this one, which will get the cache hit that this one got."""
        return Request(self.input_len, self.output_len, 0.0, self.content, known_hit=self.cached, loaded=self.loaded)
