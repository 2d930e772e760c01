"""The `validate` command: forecasts beside benchmark results, or beside a replay on the local card."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import click

from ...catalog.errors import InputError
from ...catalog.files import is_file
from ...roofline.api import (
    EngineFlags,
    Flag,
    MeasuredRun,
    Setup,
    Text,
    Validation,
    benchmark_of,
    by_deployment,
    diagnose,
    fit_and_store,
    options_of,
    read_runs,
    sound_runs,
    with_own_command,
)
from ..options.command import Positional, among, command
from ..options.common import GPU_HELP, DeviceName, Json
from ..report import diagnosis_view
from ..report.output import PageFile, check_page, write_report
from ..report.text import print_section
from ..terminal import console, figure, print_json, print_table, say, warn
from ..waiting import working

_RESULT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".txt", ".log", ".csv", ".tsv")
_QUESTIONS = {"model": "model", "gpu": "GPU", "tp": "tensor-parallel size", "engine": "engine"}
_SUBJECTS = (
    "Results of roofcast bench, vllm bench serve, SGLang's bench_serving, guidellm or aiperf, or a table of runs; or a"
    " model to replay here."
)
_ABOUT_THE_SERVER = {
    "model": Text("--model", metavar="MODEL", help="The model that was served."),
    "gpu": Text("--gpu", metavar="GPU", help=GPU_HELP),
    **options_of(Setup),
    **among(options_of(EngineFlags), "serve_command"),
}


@command(_ABOUT_THE_SERVER)
def validate(
    subjects: Annotated[Sequence[str], Positional(metavar="MODEL|FILE...", help=_SUBJECTS)],
    fit: Annotated[
        bool,
        Flag("--fit", help="Fit the engine's overheads to these runs. Later plans of this deployment use the fit."),
    ] = False,
    device: DeviceName = None,
    page: PageFile = None,
    as_json: Json = False,
    **server: Any,
) -> None:
    """Compare forecasts with measurements.

    The measurements come from an engine's benchmark files, or from replaying a model on this machine.
    """
    if len(subjects) > 1 or _is_result_file(Path(subjects[0])):
        if device:
            raise InputError("--device is for replaying a model. For benchmark files, name the card with --gpu.")
        _validate_files([Path(subject) for subject in subjects], server, fit, page, as_json)
        return
    if unused := sorted(
        server.keys() - {"weights", "gpu"} | {name for name, on in (("fit", fit), ("output", page)) if on}
    ):
        raise InputError(f"--{unused[0].replace('_', '-')} is for benchmark files, and {subjects[0]} is not one.")
    from ..device.replay import replay

    replay(subjects[0], weights=server.get("weights"), device=device, gpu=server.get("gpu"), as_json=as_json)


def _is_result_file(path: Path) -> bool:
    if path.name.casefold().endswith("config.json"):
        return False
    return path.suffix.casefold() in _RESULT_SUFFIXES or is_file(path)


def _validate_files(paths: list[Path], given: dict[str, Any], fit: bool, page: Path | None, as_json: bool) -> None:
    check_page(page)
    runs, (given, notes) = [run for path in paths for run in read_runs(path)], with_own_command(given)
    answers = _ask(runs, given) if _can_ask() else {}
    deployments = by_deployment(benchmarks := [benchmark_of(run, answers | run.server | given) for run in runs])
    if page and deployments[1:]:
        raise InputError(f"These runs are of {len(deployments)} deployments, and a page shows one. Give one's runs.")
    for each in deployments if fit else ():
        sound_runs(each)
    with working("Forecasting the runs"):
        validations = [benchmark.validate() for benchmark in benchmarks]
        fits = [fit_and_store(each) for each in deployments] if fit else []
        diagnoses = [
            diagnose(each, fits[place][0].overheads if fit else None) for place, each in enumerate(deployments)
        ]
    warnings = [*notes, *(warning for validation in validations for warning in validation.warnings)]
    warnings += [warning for fitted, path in fits for warning in diagnosis_view.unused_fit(fitted, path.stem)]
    fit_sections = [diagnosis_view.fit_section(fitted, path.stem) for fitted, path in fits]
    if page:
        from ..report.reports import server_report

        sections = [
            *diagnosis_view.diagnosis_sections(diagnoses[0]),
            diagnosis_view.runs_section(validations),
            *fit_sections,
        ]
        write_report(page, None, *server_report(diagnoses[0], sections, validations, list(dict.fromkeys(warnings))))
    if as_json:
        stored = [
            {"name": path.stem, "fit": fitted, "stored": path, "is_used": fitted.generalises} for fitted, path in fits
        ]
        first = stored[0] if stored else {"fit": None, "stored": None}
        print_json({"runs": validations, **first, "fits": stored, "diagnosis": diagnoses[0], "diagnoses": diagnoses})
    else:
        _show_validations(validations)
        for diagnosis in diagnoses:
            say(f"\n{diagnosis_view.verdict(diagnosis)} ({diagnosis.setup}).", "bold")
            for section in diagnosis_view.diagnosis_sections(diagnosis):
                print_section(section)
        for section in fit_sections:
            print_section(section)
    warn(*warnings)


def _can_ask() -> bool:
    return sys.stdin.isatty() and console(stderr=True).is_terminal


def _ask(runs: Sequence[MeasuredRun], given: dict[str, Any]) -> dict[str, str]:
    lacking = [fact for fact in _QUESTIONS if fact not in given and any(fact not in run.server for run in runs)]
    return {fact: click.prompt(f"The results do not say. Which {_QUESTIONS[fact]}", err=True) for fact in lacking}


def _show_validations(validations: Sequence[Validation]) -> None:
    for validation in validations:
        load = diagnosis_view.describe_arrivals(validation)
        say(f"{validation.run}: {load}, {validation.input_len:,} tokens in and {validation.output_len:,} out", "bold")
        say(validation.setup)
        rows = [
            [
                diagnosis_view.METRICS[name],
                figure(metric.measured),
                figure(metric.predicted),
                f"{figure(metric.low)} – {figure(metric.high)}",
                f"{metric.error:+.1%}",
            ]
            for name, metric in validation.metrics.items()
        ]
        print_table("", ["Mean", "Measured", "Predicted", "Range", "Error"], rows)
    for line in diagnosis_view.basis(validations):
        say(line)
