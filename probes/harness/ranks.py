"""The processes of a torchrun job, and how they find each other again after probing their own cards."""

import os
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import PrefixStore, Store, TCPStore, rendezvous  # type: ignore[attr-defined]

from .measure import describe_error

_PULSE_SECONDS = 0.25


@dataclass(frozen=True)
class Rank:
    """This process's place in a torchrun job."""

    index: int
    local: int  # on its own host
    world: int
    on_host: int = 1  # how many ranks share its host

    @classmethod
    def from_environment(cls) -> "Rank | None":
        values = [os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
        values.append(os.environ.get("LOCAL_WORLD_SIZE", values[-1]))
        return cls(*map(int, values)) if all(map(str.isdecimal, values)) else None


class Meeting:
    """Ranks finish their cards minutes apart. Each keeps up a pulse, so that a slow one is not taken for a dead one."""

    def __init__(self, rank: Rank, patience: float) -> None:
        self._rank, self._patience = rank, patience
        self._ready = threading.Event()
        self._failure: str | None = None
        self._thread = threading.Thread(target=self._attend, daemon=True)
        self._thread.start()

    def wait(self) -> str | None:
        """Until every rank is ready. If one never will be, why."""
        self._ready.set()
        self._thread.join()
        return self._failure

    def _attend(self) -> None:
        try:
            # Kept, because without torchrun's agent it is rank 0 that serves the store.
            self._store, *_ = next(rendezvous("env://", timeout=timedelta(seconds=self._patience)))
            self._keep_in_touch(_of_this_attempt(self._store))
        except (RuntimeError, ValueError, TimeoutError) as error:
            self._failure = describe_error(error)

    def _keep_in_touch(self, store: Store) -> None:
        ranks = range(self._rank.world)
        while not self._ready.wait(_PULSE_SECONDS):
            store.add(f"pulse {self._rank.index}", 1)
        store.add("ready", 1)
        heard: dict[int, tuple[int, float]] = {}  # each rank's pulse, and when it last moved
        while store.add("ready", 0) < len(ranks):
            store.add(f"pulse {self._rank.index}", 1)
            for rank in ranks:
                pulse = store.add(f"pulse {rank}", 0)
                if rank not in heard or pulse != heard[rank][0]:
                    heard[rank] = pulse, time.monotonic()
                elif time.monotonic() - heard[rank][1] > self._patience:
                    raise TimeoutError(f"rank {rank} was silent for {self._patience:g} s")
            time.sleep(_PULSE_SECONDS)


def shared_store(patience: float) -> Store:
    """The store at which the ranks met, for their workers."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return _of_this_attempt(TCPStore(address, port, timeout=timedelta(seconds=patience)))


def _of_this_attempt(store: Store) -> Store:
    """torchrun keeps its store when it restarts a job."""
    return PrefixStore(f"roofcast {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
