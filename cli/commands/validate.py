"""The `validate` command: forecasts beside benchmark results, or beside a replay on the local card."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import click
import msgspec

from ...catalog.errors import InputError
from ...catalog.files import is_file
from ...roofline.api import (
    Fit,
    Flag,
    MeasuredRun,
    Setup,
    Text,
    Validation,
    benchmark_of,
    by_deployment,
    check_runs,
    fit_and_store,
    options_of,
    read_runs,
)
from ..options.command import Positional, command
from ..options.common import GPU_HELP, DeviceName, Json
from ..terminal import console, figure, print_json, print_table, say, warn
from ..waiting import working

_METRICS = {"ttft_ms": "TTFT, ms", "tpot_ms": "TPOT, ms", "output_tok_s": "Output tokens/s"}
_RESULT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".txt", ".log", ".csv")
_QUESTIONS = {"model": "model", "gpu": "GPU", "tp": "tensor-parallel size", "engine": "engine"}
_SUBJECTS = "Results of vllm bench serve, SGLang's bench_serving, guidellm or aiperf; or a model to replay here."
_ABOUT_THE_SERVER = {
    "model": Text("--model", metavar="MODEL", help="The model that was served."),
    "gpu": Text("--gpu", metavar="GPU", help=GPU_HELP),
    **options_of(Setup),
}


@command(_ABOUT_THE_SERVER)
def validate(
    subjects: Annotated[Sequence[str], Positional(metavar="MODEL|FILE...", help=_SUBJECTS)],
    fit: Annotated[
        bool,
        Flag("--fit", help="Fit the engine's overheads to these runs. Later plans of this deployment use the fit."),
    ] = False,
    device: DeviceName = None,
    as_json: Json = False,
    **server: Any,
) -> None:
    """Compare forecasts with measurements.

    The measurements come from an engine's benchmark files, or from replaying a model on this machine.
    """
    if len(subjects) > 1 or _is_result_file(Path(subjects[0])):
        if device:
            raise InputError("--device is for replaying a model. For benchmark files, name the card with --gpu.")
        _validate_files([Path(subject) for subject in subjects], server, fit, as_json)
        return
    if unused := sorted(server.keys() - {"weights", "gpu"} | ({"fit"} if fit else set())):
        raise InputError(f"--{unused[0].replace('_', '-')} is for benchmark files, and {subjects[0]} is not one.")
    from ..device.replay import replay

    replay(subjects[0], weights=server.get("weights"), device=device, gpu=server.get("gpu"), as_json=as_json)


def _is_result_file(path: Path) -> bool:
    if path.name.casefold().endswith("config.json"):
        return False
    return path.suffix.casefold() in _RESULT_SUFFIXES or is_file(path)


def _validate_files(paths: list[Path], given: dict[str, Any], fit: bool, as_json: bool) -> None:
    runs = [run for path in paths for run in read_runs(path)]
    answers = _ask(runs, given) if _can_ask() else {}
    benchmarks = [benchmark_of(run, answers | run.server | given) for run in runs]
    with working("Forecasting the runs"):
        validations = [benchmark.validate() for benchmark in benchmarks]
    deployments = by_deployment(benchmarks) if fit else []
    for each in deployments:
        check_runs(each)
    with working("Fitting the engine's overheads"):
        fits = [fit_and_store(runs) for runs in deployments]
    for fitted, path in fits:
        if not fitted.generalises:
            warn(
                f"Plans will not use the fit {path.stem}: it forecasts the runs that were left out of it worse than the"
                " shipped constants do. Check the set-up, or add runs."
            )
    if as_json:
        stored = [
            {"name": path.stem, "fit": fitted, "stored": path, "is_used": fitted.generalises} for fitted, path in fits
        ]
        print_json({"runs": validations, **(stored[0] if stored else {"fit": None, "stored": None}), "fits": stored})
        return
    _show_validations(validations)
    for fitted, path in fits:
        _show_fit(fitted)
        say(f"Stored as {path.stem}, in {path.parent}.")
        if fitted.generalises:
            say("Plans for this card, engine version, model and layout now use it. --use-fit none turns it off.")


def _can_ask() -> bool:
    return sys.stdin.isatty() and console(stderr=True).is_terminal


def _ask(runs: Sequence[MeasuredRun], given: dict[str, Any]) -> dict[str, str]:
    lacking = [fact for fact in _QUESTIONS if fact not in given and any(fact not in run.server for run in runs)]
    return {fact: click.prompt(f"The results do not say. Which {_QUESTIONS[fact]}", err=True) for fact in lacking}


def _show_validations(validations: Sequence[Validation]) -> None:
    for validation in validations:
        load = f"{validation.rate:.4g} requests/s" if validation.rate else f"concurrency {validation.concurrency:,}"
        say(f"{validation.run}: {load}, {validation.input_len:,} tokens in and {validation.output_len:,} out", "bold")
        say(validation.setup)
        rows = [
            [
                _METRICS[name],
                figure(metric.measured),
                figure(metric.predicted),
                f"{figure(metric.low)} – {figure(metric.high)}",
                f"{metric.error:+.1%}",
            ]
            for name, metric in validation.metrics.items()
        ]
        print_table("", ["Mean", "Measured", "Predicted", "Range", "Error"], rows)
    for basis in dict.fromkeys(
        f"Timings: {v.calibration}. Engine overheads: {v.engine_overheads}." for v in validations
    ):
        say(basis)
    warn(*(warning for validation in validations for warning in validation.warnings))


def _show_fit(fit: Fit) -> None:
    shipped, fitted = msgspec.structs.asdict(fit.shipped), msgspec.structs.asdict(fit.overheads)
    say()
    changed = [[name, figure(shipped[name]), figure(value)] for name, value in fitted.items() if value != shipped[name]]
    print_table("", ["Constant", "Shipped", "Fitted"], changed)
    errors = fit.error_shipped, fit.error_fitted, fit.error_left_out
    rows = [
        [title, *(f"{getattr(error, name):.1%}" for error in errors)]
        for name, title in _METRICS.items()
        if getattr(fit.error_shipped, name) is not None
    ]
    print_table("", ["Mean error", "Shipped", "Fitted", "Left out of the fit"], rows)
