"""The options that say how to read a request log."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from ..options import Choice, Options, Text
from ..workload.trace import Trace

if TYPE_CHECKING:
    from .read import Times


def _columns(text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in text.split(",")]
    if not all(name.strip() for _, _, name in pairs):
        raise ValueError(f"it takes pairs such as input=tokens_sent,output=tokens_got, not {text!r}.")
    return {role.strip().casefold(): name.strip() for role, _, name in pairs}


class LogFormat(Options, frozen=True, kw_only=True):
    """How to read a request log: its column names, its unit of time, and the models to keep."""

    trace_columns: Annotated[
        dict[str, str] | None,
        Text("--trace-columns", metavar="PAIRS", parse=_columns, help="Log columns: input=NAME,output=NAME,time=NAME."),
    ] = None
    time_unit: Annotated[
        str | None,
        Choice(
            "--time-unit",
            among=("s", "ms", "us", "ns", "min", "h", "days"),
            spellings={"sec": "s", "seconds": "s", "milliseconds": "ms", "minutes": "min", "d": "days", "day": "days"},
            help="The unit of the log's times. A spreadsheet's dates are in days.",
        ),
    ] = None
    trace_model: Annotated[
        str | None, Text("--trace-model", metavar="NAME,...", help="Keep only the log's rows of these models.")
    ] = None

    def read(self, path: str | Path, times: "Times") -> Trace:
        from .read import read_trace

        return read_trace(path, self.trace_columns, self.time_unit, times, self.trace_model)
