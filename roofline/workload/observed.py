"""What a server's own metrics say of how it served its traffic."""

import msgspec


class Observed(msgspec.Struct, frozen=True, kw_only=True):
    """Means over the time between two scrapes. One that the server does not give is None."""

    model: str | None  # the name that it is served under, which may be an alias
    requests: int
    rate: float | None
    ttft_ms: float | None
    tpot_ms: float | None
    queue_ms: float | None
    running: float | None
    waiting: float | None
    pool_use: float | None
    preemptions: int | None
    kv_pool_tokens: int | None

    @property
    def is_saturated(self) -> bool:
        """Whether requests queue, so that the rate is what the server can do and not what is asked of it."""
        return (self.waiting or 0) >= max(1, 0.1 * (self.running or 0))
