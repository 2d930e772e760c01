"""The kernels that FlashInfer and Humming compile when they are first called, which takes longer than any timing."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from ...kernels.toolchain import Library

# On a host with 16 cores: FlashInfer's FA2, which stands for each of its kernels, and Humming for one shape of weights.
_SECONDS: dict[Library, int] = {"flashinfer": 70, "humming": 12}


@dataclass(frozen=True)
class Build:
    library: Library
    impl: str
    variant: Hashable = None  # whatever else the library compiles anew for

    @property
    def seconds(self) -> int:
        return _SECONDS[self.library]


class BuildNotices:
    """Says how long the builds will take: all of them at the start, and each one just before it."""

    def __init__(self, builds: Iterable[Build | None]) -> None:
        self._pending = set(filter(None, builds))
        self._count = len(self._pending)

    @property
    def seconds(self) -> int:
        return sum(build.seconds for build in self._pending)

    def overview(self) -> str | None:
        if not self._pending:
            return None
        return (
            f"The engines' libraries have {self._count} kernel(s) to build, which takes about "
            f"{max(1, round(self.seconds / 60))} minute(s) on 16 cores. Later runs reuse them."
        )

    def before(self, build: Build | None) -> str | None:
        if build is None or build not in self._pending:
            return None
        self._pending.remove(build)
        place = f"{self._count - len(self._pending)} of {self._count}"
        return f"Building {build.impl} ({place}). It takes about {build.seconds} s, unless it is built already."
