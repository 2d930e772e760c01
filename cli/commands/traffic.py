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
    replicas: Annotated[
        int, Count("--replicas", help="Write one replica's share, in a fleet of this size.", most=MAX_REPLICAS)
    ] = 1,
    output: Output = None,
    **options: Any,
) -> None:
    """Write a workload's requests as a trace in JSON Lines.

    `vllm bench serve` or `roofcast simulate` can replay it.
    """
    with working("Reading the traffic"):
        job = Job.of("", **options)
    if len(job.scenarios) > 1:
        raise InputError("A trace holds one scenario. Give its settings as options, or in a file of their own.")
    with working("Sampling the requests"):
        lines = msgspec.json.Encoder().encode_lines(trace_records(job.scenarios[0], replicas, job.setup.stated_length))
    if output:
        save(output, lines)
    else:
        sys.stdout.write(lines.decode())
