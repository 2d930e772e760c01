"""The network between machines. Nothing probes it: it is taken at the rate that the user states."""

import msgspec

from ..operations import AllToAll, Collective, Operation
from ..parallel.parallelism import GPUS_PER_HOST

_USABLE_SHARE = 0.9  # of the line rate
_CROSSING_SECONDS = 10e-6


class Network(msgspec.Struct, frozen=True):
    gbps: float  # gigabits a second for each GPU, in each direction

    def __str__(self) -> str:
        return f"{self.gbps:,.10g} Gb/s a GPU"

    def seconds(self, size: float) -> float:
        return size / (_USABLE_SHARE * self.gbps * 1e9 / 8)

    def added_to(self, op: Operation) -> float:
        """The seconds that the network adds to `op`, if it is a collective that spans hosts."""
        if not isinstance(op, Collective) or op.gpus <= GPUS_PER_HOST:
            return 0.0
        # All but an all-to-all cross once for each host, shared among its GPUs.
        remote = op.link_bytes * (op.gpus - GPUS_PER_HOST) / (op.gpus - 1)
        return _CROSSING_SECONDS + self.seconds(remote if isinstance(op, AllToAll) else remote / GPUS_PER_HOST)


USUAL_NETWORK = Network(400)
