"""The `validate` command: forecasts beside benchmark results, or beside a replay on the local card."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from ...catalog.errors import InputError
from ...catalog.files import check_writable
from ..options import common as options
from ..options import job as about
from ..terminal import err, figure, print_json, print_table, say, warn

if TYPE_CHECKING:
    from ...roofline.validation.benchmark import Benchmark, Validation
    from ...roofline.validation.fit import Fit
    from ...roofline.validation.results import Run

_METRICS = {"ttft_ms": "TTFT, ms", "tpot_ms": "TPOT, ms", "output_tok_s": "Output tokens/s"}
_RESULT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".txt", ".log", ".csv")
_QUESTIONS = {"model": "model", "gpu": "GPU", "tp": "tensor-parallel size", "engine": "engine"}

Subjects = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...|MODEL",
        help="Results of vllm bench serve, SGLang's bench_serving, guidellm or aiperf; or a model to replay here.",
    ),
]
Model = Annotated[str | None, typer.Option("--model", metavar="MODEL", help="The model that was served.")]
Gpu = Annotated[str | None, typer.Option("--gpu", metavar="GPU", help=options.GPU_HELP)]
Device = Annotated[str | None, typer.Option("--device", metavar="cuda:N|cpu", help="Where to replay a model.")]
FitFlag = Annotated[bool, typer.Option("--fit", help="Fit and store the engine's constants, for later plans to use.")]


def validate(
    subjects: Subjects,
    model: Model = None,
    gpu: Gpu = None,
    tp: options.Tp = None,
    pp: options.Pp = None,
    expert_parallel: options.ExpertParallel = False,
    weights: options.Weights = None,
    kv_dtype: options.KvDtype = None,
    engine: about.Engine = None,
    engine_version: about.EngineVersion = None,
    memory_fraction: about.MemoryFraction = None,
    max_model_len: about.MaxModelLen = None,
    max_num_seqs: about.MaxNumSeqs = None,
    max_num_batched_tokens: about.MaxNumBatchedTokens = None,
    fit: FitFlag = False,
    device: Device = None,
    as_json: options.Json = False,
) -> None:
    """Predicted against measured: from an engine's benchmark files, or by replaying a model on this machine."""
    given = {name: value for name, value in locals().items() if value and name not in ("subjects", "as_json")}
    if len(subjects) > 1 or _is_result_file(Path(subjects[0])):
        if device:
            raise InputError("--device is for replaying a model. For benchmark files, name the card with --gpu.")
        _validate_files([Path(subject) for subject in subjects], given, fit, as_json)
        return
    if unused := sorted(given.keys() - {"weights", "device", "gpu"}):
        raise InputError(f"--{unused[0].replace('_', '-')} is for benchmark files, and {subjects[0]} is not one.")
    from ..device.replay import replay

    replay(subjects[0], weights=weights, device=device, gpu=gpu, as_json=as_json)


def _is_result_file(path: Path) -> bool:
    if path.name.casefold().endswith("config.json"):
        return False
    return path.suffix.casefold() in _RESULT_SUFFIXES or (len(str(path)) < 255 and path.is_file())


def _validate_files(paths: list[Path], given: dict[str, Any], fit: bool, as_json: bool) -> None:
    from ...roofline.validation.benchmark import benchmark_of
    from ...roofline.validation.results import read_runs

    runs = [run for path in paths for run in read_runs(path)]
    answers = _ask(runs, given) if _can_ask() else {}
    benchmarks = [benchmark_of(run, answers | run.server | given) for run in runs]
    validations = [benchmark.validate() for benchmark in benchmarks]
    fitted, stored = _fit_and_store(benchmarks) if fit else (None, None)
    if as_json:
        print_json({"runs": validations, "fit": fitted, "stored": stored})
        return
    _show_validations(validations)
    if fitted:
        _show_fit(fitted)
        say(f"Stored in {stored}. Later plans for this engine use these; delete the file to go back.")


def _can_ask() -> bool:
    return sys.stdin.isatty() and err.is_terminal


def _ask(runs: "Sequence[Run]", given: dict[str, Any]) -> dict[str, str]:
    lacking = [fact for fact in _QUESTIONS if fact not in given and any(fact not in run.server for run in runs)]
    return {fact: typer.prompt(f"The results do not say. Which {_QUESTIONS[fact]}", err=True) for fact in lacking}


def _fit_and_store(benchmarks: "Sequence[Benchmark]") -> "tuple[Fit, Path]":
    from ...roofline.engines.fitted import fitted_path, save_fitted
    from ...roofline.validation.fit import fit_overheads

    engine = benchmarks[0].deployment.engine
    check_writable(fitted_path(engine))
    with err.status("Fitting"):
        fit = fit_overheads(benchmarks)
    if not fit.generalises:
        warn("The fit forecasts the runs that were left out of it poorly. Check the set-up, or add runs.")
    save_fitted(engine, fit.overheads, len(benchmarks), fit.generalises)
    return fit, fitted_path(engine)


def _show_validations(validations: "Sequence[Validation]") -> None:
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
    for warning in dict.fromkeys(warning for validation in validations for warning in validation.warnings):
        warn(warning)


def _show_fit(fit: "Fit") -> None:
    shipped, fitted = msgspec.structs.asdict(fit.shipped), msgspec.structs.asdict(fit.overheads)
    say()
    print_table("", ["Constant", "Shipped", "Fitted"], [[n, figure(shipped[n]), figure(fitted[n])] for n in fitted])
    errors = fit.error_shipped, fit.error_fitted, fit.error_left_out
    rows = [
        [title, *(f"{getattr(error, name):.1%}" for error in errors)]
        for name, title in _METRICS.items()
        if getattr(fit.error_shipped, name) is not None
    ]
    print_table("", ["Mean error", "Shipped", "Fitted", "Left out of the fit"], rows)
