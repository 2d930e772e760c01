"""The routing policies, which choose a replica for each request."""

import random
from collections.abc import Hashable
from typing import Literal

from ..workload.request import Content, Request

RouterName = Literal["least-busy", "round-robin", "random", "prefix"]

# The defaults of the cache-aware policy in sglang-router 0.3.2 and vllm-router 0.1.17.
_MATCH_SHARE = 0.3
_UNEVEN_GAP, _UNEVEN_RATIO = 64, 1.5


class Router:
    """The random router, and the base of the others. The event loop counts each replica's requests in `loads`."""

    def __init__(self, replicas: int, seed: int) -> None:
        self.loads = [0] * replicas
        self._random = random.Random(seed)
        self._in_turn = list(range(replicas))  # the one that was chosen longest ago first

    def choose(self, request: Request) -> int:
        return self._random.randrange(len(self.loads))

    def choose_earlier(self, request: Request) -> int:
        """The replica that served a request from before the simulation."""
        return self._random.randrange(len(self.loads))

    def note(self, content: Content, replica: int) -> None:
        """Records that the replica was sent this content."""

    def _take(self, replica: int) -> int:
        self._in_turn.remove(replica)
        self._in_turn.append(replica)
        return replica


class _RoundRobin(Router):
    def choose(self, request: Request) -> int:
        return self._take(self._in_turn[0])


class _LeastBusy(Router):
    def choose(self, request: Request) -> int:
        return self._take(min(self._in_turn, key=self.loads.__getitem__))


class _Prefix(_LeastBusy):
    """A router that prefers the replica that was sent the longest prefix before. It does not learn of evictions."""

    def __init__(self, replicas: int, seed: int) -> None:
        super().__init__(replicas, seed)
        self._homes: dict[Hashable, dict[int, int]] = {}  # the tokens that each replica has, up to a span's end

    def choose(self, request: Request) -> int:
        least, most = min(self.loads), max(self.loads)
        uneven = most - least > _UNEVEN_GAP and most > _UNEVEN_RATIO * least
        replica = None if uneven else self._home(request)
        return self._record(request, super().choose(request) if replica is None else self._take(replica))

    def choose_earlier(self, request: Request) -> int:
        replica = self._home(request)
        return self._record(request, super().choose_earlier(request) if replica is None else replica)

    def note(self, content: Content, replica: int) -> None:
        for key, end in content:
            self._homes.setdefault(key, {})[replica] = end

    def _record(self, request: Request, replica: int) -> int:
        length = request.input_len + request.output_len
        self.note(tuple((key, min(end, length)) for key, end in request.content), replica)
        return replica

    def _home(self, request: Request) -> int | None:
        homes = next((self._homes[key] for key, _ in reversed(request.content) if key in self._homes), {})
        longest = max(homes.values(), default=0)
        best = [replica for replica, tokens in homes.items() if tokens == longest]
        if longest <= _MATCH_SHARE * request.input_len or len(best) == len(self.loads):
            return None
        return min(best, key=self.loads.__getitem__)


ROUTERS: dict[RouterName, type[Router]] = {
    "least-busy": _LeastBusy,
    "round-robin": _RoundRobin,
    "random": Router,
    "prefix": _Prefix,
}
