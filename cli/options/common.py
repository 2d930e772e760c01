"""Options that several commands share, and that are no part of a Job."""

from pathlib import Path
from typing import Annotated

from ...roofline.api import File, Flag, Seconds, Text
from .command import Positional

MODEL_HELP = "A catalog name, a Hub id, a folder, a config.json or a size (70b)."
GPU_HELP = "A catalog id, an NVML name, a stored profile's name, a profile file, or a datasheet in TOML."

ModelName = Annotated[str, Positional(metavar="MODEL", help=MODEL_HELP)]
DeviceName = Annotated[str | None, Text("--device", metavar="cuda:N|cpu", help="By default, the first GPU.")]
Deadline = Annotated[float | None, Seconds("--deadline", help="When a case counts as hung. By default, 90s.")]
Json = Annotated[bool, Flag("--json", help="Print JSON.")]
Output = Annotated[Path | None, File("--output", "-o", help="Write to this file.")]
