"""Drives a replica through some traffic."""

import math
from collections import deque
from collections.abc import Callable

from ..workload.request import Request
from ..workload.traffic import Traffic
from .replica import Replica, Server, Totals


def serve(server: Server, traffic: Traffic, gives_up: Callable[[Request], bool] | None = None) -> Totals | None:
    """Sends each request at its time or, in a closed loop, as soon as a client is free, until the scored ones end.

    `gives_up` sees each scored request in turn, once it has ended. If it says so, the result is None.
    """
    replica, requests, clients = Replica(server), traffic.requests, traffic.clients
    unsent = deque(requests[clients:] if clients else ())
    for request in requests[:clients]:
        replica.submit(request, request.sent)
    for index, request in enumerate(requests[: traffic.scored.stop]):
        while math.isnan(request.finished):
            for _ in replica.step():
                if unsent:
                    replica.submit(unsent.popleft(), replica.now)
        if gives_up and index >= traffic.scored.start and gives_up(request):
            return None
    return replica.totals
