"""What workers print, such as a compiler's errors and the traceback of each failure."""

import os
import tempfile
from pathlib import Path

from ...catalog.files import append


class WorkerLog:
    """Workers write to `spool`, since a profile has no name until one has described its device."""

    def __init__(self) -> None:
        self.spool = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (`close` does it)
        self._path: Path | None = None
        self._kept = 0

    @property
    def size(self) -> int:
        return os.fstat(self.spool.fileno()).st_size

    def keep_in(self, path: Path) -> None:
        """Adds to that file all that was printed, and from now on whatever is."""
        self._path = path
        self.flush()

    def write(self, line: str) -> None:
        self.spool.write(f"{line}\n".encode())

    def flush(self) -> None:
        if self._path and (printed := self._since(self._kept)):
            append(self._path, printed)
            self._kept += len(printed)

    def last_line(self, since: int) -> str:
        return self._since(since).decode(errors="replace").strip().rpartition("\n")[2].strip()

    def close(self) -> None:
        with self.spool:
            self.flush()

    def _since(self, offset: int) -> bytes:
        return os.pread(self.spool.fileno(), self.size - offset, offset)
