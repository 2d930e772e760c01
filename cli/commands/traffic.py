"""`roofcast traffic`: a workload as a trace that a benchmark can replay."""

import sys
from typing import Annotated, Any

import msgspec

from ...catalog.errors import InputError
from ...roofline.api import (
    MAX_REPLICAS,
    OPTIONS,
    Count,
    Job,
    LogFormat,
    TrafficFiles,
    Workload,
    options_of,
    trace_records,
)
from ..options.command import among, command
from ..options.common import Output
from ..report.output import save
from ..waiting import working


@command(options_of(Workload) | options_of(TrafficFiles) | options_of(LogFormat) | among(OPTIONS, "max_model_len"))
def traffic(
    replicas: Annotated[int, Count("--replicas", help="Write one share of so many.", most=MAX_REPLICAS)] = 1,
    output: Output = None,
    **options: Any,
) -> None:
    """Write the requests of a workload as JSON Lines, for `vllm bench serve` or `roofcast simulate` to replay."""
    with working("Reading the traffic"):
        job = Job.of("", **options)
    if len(job.scenarios) > 1:
        raise InputError("A trace holds one scenario. Give its settings as options, or in a file of their own.")
    with working("Drawing the requests"):
        lines = msgspec.json.Encoder().encode_lines(trace_records(job.scenarios[0], replicas, job.setup.stated_length))
    if output:
        save(output, lines)
    else:
        sys.stdout.write(lines.decode())
