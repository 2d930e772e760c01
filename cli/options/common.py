"""Options that commands share, and builders for options that refuse zero, negative, NaN and absurd values."""

import math
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from ...catalog.dtypes import Dtype

_DTYPE_SPELLINGS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "fp8_e4m3": "fp8",
    "fp8_e5m2": "fp8",
    **dict.fromkeys(("awq", "awq_marlin", "gptq", "gptq_marlin", "w4a16"), "int4"),
    "auto": None,
}
_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}  # as vLLM reads them
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_LONGEST_PERIOD = 7 * 24 * 3600


def count(*flags: str, help: str, most: int, least: int = 1, **settings: Any) -> Any:
    """An option that takes a whole number from `least` to `most`, which may be written as 32k."""

    def parse(given: str | int) -> int:
        text = str(given)
        value = _number(text[:-1]) * _MULTIPLES[text[-1]] if text[-1:] in _MULTIPLES else _number(text)
        if not (least <= value <= most and value.is_integer()):
            raise typer.BadParameter(f"{given!r} is not a whole number from {least:,} to {most:,}.")
        return int(value)

    return typer.Option(*flags, help=help, parser=parse, **{"metavar": "N", **settings})


def amount(*flags: str, help: str, most: float, zero: bool = False, **settings: Any) -> Any:
    """An option that takes a number above 0, or from 0 if `zero`, and up to `most`."""

    def parse(given: str | float) -> float:
        value = _number(given)
        if not (0 < value <= most or (zero and value == 0)):
            raise typer.BadParameter(f"{given!r} is not a number {'from' if zero else 'above'} 0, up to {most:,.10g}.")
        return value

    return typer.Option(*flags, help=help, parser=parse, **{"metavar": "X", **settings})


def period(*flags: str, help: str, **settings: Any) -> Any:
    """An option that takes a length of time up to a week, in seconds unless it says otherwise."""

    def parse(given: str) -> float:
        number = given.casefold().rstrip(string.ascii_lowercase)
        seconds = _number(number) * _SECONDS.get(given.casefold()[len(number) :], math.nan)
        if not 0 < seconds <= _LONGEST_PERIOD:
            raise typer.BadParameter(f"{given!r} is not a time above 0 and within a week, such as 90s, 10m or 2h.")
        return seconds

    return typer.Option(*flags, help=help, parser=parse, **{"metavar": "TIME", **settings})


def choice(
    *flags: str, among: Sequence[str], help: str, spellings: Mapping[str, str | None] | None = None, **settings: Any
) -> Any:
    """An option that takes one of `among`, in any letter case or by another of its `spellings`."""
    accepted = {**{name: name for name in among}, **(spellings or {})}

    def parse(given: str) -> str | None:
        if (name := given.strip().casefold()) not in accepted:
            raise typer.BadParameter(f"{given!r} is not one of {', '.join(among)}.")
        return accepted[name]

    return typer.Option(*flags, help=help, parser=parse, **{"metavar": "|".join(among), **settings})


def _dtype(*flags: str, among: Sequence[Dtype], help: str) -> Any:
    spellings = {spelling: dtype for spelling, dtype in _DTYPE_SPELLINGS.items() if dtype is None or dtype in among}
    return choice(*flags, among=among, help=f"{help}: {', '.join(among)}.", spellings=spellings, metavar="DTYPE")


def _number(given: str | float) -> float:
    try:
        return float(given)
    except ValueError:
        return math.nan


ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A catalog name, a Hub id, a folder, a config.json or a size (70b).")
]
GPU_HELP = "A catalog id, an NVML name, a stored profile's name or a profile file."
GpuName = Annotated[str, typer.Option("--gpu", metavar="GPU", help=GPU_HELP)]
Spec = Annotated[bool, typer.Option("--spec", help="Use datasheet peaks: a ceiling, not a forecast.")]
Tp = Annotated[int | None, count("--tp", "--tensor-parallel-size", "--tp-size", help="Tensor-parallel GPUs.", most=256)]
Pp = Annotated[int | None, count("--pp", "--pipeline-parallel-size", "--pp-size", help="Pipeline stages.", most=256)]
ExpertParallel = Annotated[
    bool,
    typer.Option("--expert-parallel", "--enable-expert-parallel", help="Give each tensor-parallel GPU whole experts."),
]
Weights = Annotated[
    Dtype | None,
    _dtype(
        "--weights",
        "--quantization",
        among=("fp32", "bf16", "fp16", "fp8", "fp8-block", "int8", "int4", "nvfp4", "mxfp4"),
        help="Precision of the linear layers, if not the checkpoint's",
    ),
]
KvDtype = Annotated[
    Dtype | None,
    _dtype("--kv-dtype", "--kv-cache-dtype", among=("bf16", "fp16", "fp8", "int8"), help="Precision of the KV cache"),
]
DeviceName = Annotated[str | None, typer.Option("--device", metavar="cuda:N|cpu", help="By default, the first GPU.")]
Deadline = Annotated[float | None, period("--deadline", help="When a case counts as hung. By default, 90s.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file.")]
