"""Options that several commands share, and that are no part of a Job."""

from pathlib import Path
from typing import Annotated

from ...roofline.options import Amount, File, Flag, Text, with_unit
from .command import Positional

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_WEEK_SECONDS = 7 * 24 * 3600


class Seconds(Amount):
    metavar = "TIME"

    def __init__(self, *flags: str, help: str) -> None:
        super().__init__(*flags, help=help, least=0.001, most=_WEEK_SECONDS)

    def _read(self, text: str) -> float:
        return with_unit(text, _SECONDS)

    def _wanted(self) -> str:
        return "a time above 0 and within a week, such as 90s, 10m or 2h"


MODEL_HELP = "A catalog name, a Hub id, a folder, a config.json or a size (70b)."
GPU_HELP = "A catalog id, an NVML name, a stored profile's name or a profile file."

ModelName = Annotated[str, Positional(metavar="MODEL", help=MODEL_HELP)]
DeviceName = Annotated[str | None, Text("--device", metavar="cuda:N|cpu", help="By default, the first GPU.")]
Deadline = Annotated[float | None, Seconds("--deadline", help="When a case counts as hung. By default, 90s.")]
Json = Annotated[bool, Flag("--json", help="Print JSON.")]
Output = Annotated[Path | None, File("--output", "-o", help="Write to this file.")]
