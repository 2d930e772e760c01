"""Options that several commands share, and that are no part of a Job."""

from pathlib import Path
from typing import Annotated

from ...roofline.api import File, Flag, Seconds, Text
from .command import Positional

MODEL_HELP = "A name from `roofcast list models`, a Hugging Face id, a folder, a config.json or a size (70b)."
GPU_HELP = (
    "An id from `roofcast list gpus`, the name that nvidia-smi prints, a profile from `roofcast probe` (its name or"
    " file), or a datasheet in TOML."
)

ModelName = Annotated[str, Positional(metavar="MODEL", help=MODEL_HELP)]
DeviceName = Annotated[
    str | None, Text("--device", metavar="cuda:N|cpu", help="The device to run on. By default, the first GPU.")
]
Deadline = Annotated[
    float | None, Seconds("--deadline", help="The time after which one measurement counts as hung; 90s by default.")
]
Json = Annotated[bool, Flag("--json", help="Print JSON.")]
Output = Annotated[Path | None, File("--output", "-o", help="Write to this file.")]
