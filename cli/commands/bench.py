"""`roofcast bench`: measures a running server, says what limits it, and calibrates to it."""

import asyncio
import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from ...catalog.errors import InputError
from ...catalog.files import check_writable, home
from ...roofline.api import (
    METRIC_NAMES,
    EngineFlags,
    File,
    Flag,
    LogFormat,
    Seconds,
    Setup,
    Targets,
    Text,
    TrafficFiles,
    Workload,
    about_ignored,
    calibrate,
    options_of,
)
from ...server.bench import Bench, Measurements, Replay
from ...server.client import KEY_VARIABLE, base_url, connect
from ...server.describe import Server
from ...server.dialects import recognise
from ...server.findings import Findings, findings
from ...server.observe import observe
from ..options.command import Positional, command
from ..options.common import GPU_HELP, MODEL_HELP, Json
from ..report import diagnosis_view
from ..report.document import Section
from ..report.observed_view import observed_section
from ..report.output import PageFile, check_page, write_report
from ..report.text import print_section
from ..report.words import listed
from ..terminal import figure, note, print_json, say, warn
from ..waiting import timed, working

_LOAD_SECONDS, _WATCH_SECONDS = 180.0, 15.0
_TRAFFIC = options_of(Workload) | options_of(TrafficFiles) | options_of(LogFormat)
_OPTIONS = {
    "model": Text("--model", metavar="MODEL", help=f"The served model, if it is not found by itself. {MODEL_HELP}"),
    **options_of(Setup),
    **options_of(EngineFlags),
    **_TRAFFIC,
    **options_of(Targets),
}


@command(_OPTIONS)
def bench(
    url: Annotated[str, Positional(metavar="URL", help=f"The server. Any key is read from {KEY_VARIABLE}.")],
    gpu: Annotated[str, Text("--gpu", metavar="GPU", help=f"The server's card. {GPU_HELP}")],
    fit: Annotated[bool, Flag("--fit", help="Store a fit, which later plans of this deployment use.")] = False,
    no_load: Annotated[bool, Flag("--no-load", help="Read its metrics twice, and send its model nothing.")] = False,
    log: Annotated[Path | None, File("--log", help="The engine's start-up log.")] = None,
    duration: Annotated[
        float | None, Seconds("--duration", help="Time for the loads, 3m by default, or between the reads, 15s.")
    ] = None,
    runs: Annotated[
        Path | None, File("--runs", help="A new file for the runs; by default, in roofcast's folder.")
    ] = None,
    even_if_busy: Annotated[bool, Flag("--even-if-busy", help="Load it even if it may be serving others.")] = False,
    page: PageFile = None,
    as_json: Json = False,
    **options: Any,
) -> int:
    """Measure a running server, and say what limits it.

    It loads vLLM, SGLang, TensorRT-LLM or llama-server for three minutes, and sets what it measured beside what the
    card should do. Given a workload, it replays that too. It exits with 1 if the server is well short or misses a
    target.
    """
    address, card, path = base_url(url), calibrate(gpu), None if no_load else _new_runs_file(runs)
    check_page(page)
    if no_load:
        _refuse_with_no_load({"fit": fit, "runs": runs, "even_if_busy": even_if_busy}, options)
    seconds = duration or (_WATCH_SECONDS if no_load else _LOAD_SECONDS)

    async def measure() -> tuple[Server, Measurements]:
        async with connect(address, os.environ.get(KEY_VARIABLE, "").strip()) as client:
            dialect = await recognise(client)
            server = Server(dialect, await dialect.facts(), gpu, card, log, options)
            with timed(seconds) as show:
                if not path:
                    show("watching its metrics")
                    return server, await observe(server, seconds)
                workloads = server.job.scenarios if options.keys() & _TRAFFIC.keys() - {"seed"} else ()
                return server, await Bench(server, path, show).measure(seconds, workloads, even_if_busy)

    try:
        server, measured = asyncio.run(measure())
    finally:
        if path and path.exists():
            note(f"The finished runs are in {path}, which `roofcast validate` reads.")
    with working("Working out the causes"):
        found = findings(server, measured, fit)
    notes = about_ignored(server.job.ignored_flags)
    warnings = [
        *found.warnings,
        *(diagnosis_view.unused_fit(found.fit, found.name) if found.fit and found.name else ()),
    ]
    sections = [*_sections(found, server.job.targets), Section("Notes", notes=notes)]
    if page:
        from ..report.reports import server_report

        write_report(page, None, *server_report(found.diagnosis, sections, found.runs, warnings))
    if as_json:
        print_json({**found._asdict(), "runs_file": path, "notes": notes, "warnings": warnings})
    else:
        say(f"{diagnosis_view.verdict(found.diagnosis)}.\n", "bold")
        for section in sections:
            print_section(section)
    warn(*warnings)
    return int(found.diagnosis.is_short or any(replay.problems for replay in found.replays))


def _new_runs_file(given: Path | None) -> Path:
    path = given or home() / "runs" / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(2).hex()}.jsonl"
    if os.path.lexists(path):
        raise InputError(f"{path} exists already, and its runs would be mixed with these. Give --runs a new name.")
    check_writable(path)
    return path


def _refuse_with_no_load(own: Mapping[str, object], options: Mapping[str, Any]) -> None:
    flags = [f"--{name.replace('_', '-')}" for name, value in own.items() if value]
    flags += [option.flags[0] for name, option in (_TRAFFIC | options_of(Targets)).items() if name in options]
    if flags:
        raise InputError(f"{flags[0]} needs a load, and --no-load sends none. Leave one of them out.")


def _sections(found: Findings, targets: Targets) -> Iterator[Section]:
    yield from diagnosis_view.diagnosis_sections(found.diagnosis)
    if found.replays and (targets.limits or any(each.problems for each in found.replays)):
        yield Section("Your workload", notes=list(_replayed(found.replays, targets)))
    if found.measured:
        yield observed_section(found.measured)
    if found.runs:
        yield diagnosis_view.runs_section(found.runs)
    yield diagnosis_view.facts_section(found.server)
    if found.fit and found.name:
        yield diagnosis_view.fit_section(found.fit, found.name)


def _replayed(replays: Sequence[Replay], targets: Targets) -> Iterator[str]:
    for replay in replays:
        figures = [f"{METRIC_NAMES[name]} was {figure(replay.statistics[name])} ms" for name in targets.limits]
        if replay.problems:
            yield f"Under {replay.name}, the targets are not met: {'; '.join(replay.problems)}."
        else:
            yield f"Under {replay.name}, the targets are met: at {targets.statistic}, {listed(figures)}."
