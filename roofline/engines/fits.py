"""Which engine overheads apply to a deployment: those of a stored fit, or else the shipped ones."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace
from packaging.version import Version

from ...catalog.errors import InputError, did_you_mean
from ...catalog.overheads import Overheads
from ..options import options_of
from .fit_store import Entry, Means, StoredFit, Subject, stored_fits
from .memory_budget import will_start
from .setup import Deployment, Setup

NO_FIT = "none"
# These do not depend on the model's kernels.
HOST_OVERHEADS = "step_ms", "sequence_us", "loop_sequence_us", "launch_us", "request_ms", "delay_ms"

_SHIPPED = "measured on vLLM's host code, and fitted to published benchmarks"
_SETS_THE_POOL = "kv_dtype", "memory_fraction", "speculative", "language_model_only", "ecc", "state_ratio"


class Constants(NamedTuple):
    overheads: Overheads
    origin: str
    fit: str | None = None  # the name of the stored fit that they come from
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    error: Means | None = None  # of a fit of this very deployment, on the runs that were left out of it


def subject_of(deployment: Deployment) -> Subject:
    model = deployment.model
    return Subject(
        gpu=deployment.gpu.id,
        model=model.name,
        shape=f"{len(model.layers)} layers of {model.hidden:,}, {model.params_total - model.tower_params:,} parameters",
        weights=model.precision,
        layout=deployment.parallelism,
    )


def engine_constants(deployment: Deployment) -> Constants:
    """The fit that `--use-fit` names, or else the newest sound one from this card, engine and version.

    It applies in full to the model, precision and layout that it was made on. Any other gets only its host overheads.
    """
    engine, named = deployment.engine, deployment.setup.use_fit
    if named and named.casefold() == NO_FIT:
        return Constants(engine.spec.overheads, _SHIPPED)
    entries = stored_fits()
    if named:
        return _named(deployment, named, entries)
    damaged = tuple(f"A stored fit cannot be used: {entry.problem}" for entry in entries if entry.problem)
    fits = {entry.name: entry.fit for entry in entries if entry.fit and entry.fit.engine == engine.name}
    for_card = {name: fit for name, fit in fits.items() if fit.generalises and _may_match_card(fit, deployment)}
    usable = {
        name: fit for name, fit in for_card.items() if fit.subject and Version(fit.engine_version) == engine.version
    }
    if not usable:
        notes = tuple(_why_not_used(name, fit) for name, fit in for_card.items())[:1]
        return Constants(engine.spec.overheads, _SHIPPED, warnings=damaged, notes=notes)
    exact = [name for name, fit in usable.items() if _matches(fit, deployment)]
    name = next(iter(exact or usable))
    return _applied(deployment, name, usable[name], in_full=bool(exact))._replace(warnings=damaged)


def as_benchmarked(deployment: Deployment) -> Deployment:
    """The deployment with its fit's version, limits and real KV pool, wherever the user has not chosen otherwise."""
    setup, engine = deployment.setup, deployment.engine
    fits = (
        fit
        for entry in stored_fits()
        if (fit := entry.fit) and fit.engine == engine.name and _matches(fit, deployment)
        if (entry.name == setup.use_fit if setup.use_fit else fit.generalises)
        if Version(fit.engine_version) == engine.version or (fit.settings and not setup.engine_version)
    )
    if not (fit := next(fits, None)) or not fit.settings or deployment.role:
        return deployment
    settings = {name: value for name, value in fit.settings.items() if not getattr(setup, name, True)}
    if any(getattr(setup, name) and getattr(setup, name) != fit.settings.get(name) for name in _SETS_THE_POOL):
        settings.pop("kv_pool_tokens", None)
    if (context := int(settings.pop("max_model_len", 0))) >= deployment.max_model_len:  # so it holds the traffic
        settings["max_model_len"] = context
    else:
        context = deployment.max_model_len
    with suppress(InputError):  # such as a step that is smaller than the user's --max-num-seqs
        if will_start(as_run := replace(deployment, max_model_len=context).with_settings(**settings)):
            return as_run
    return deployment.with_settings(engine_version=setup.engine_version or fit.engine_version)


def uneven_fits(fits: Mapping[str, str | None]) -> list[str]:
    """A warning if only some of the cards were forecast with a fit. `fits` has each card's, or None."""
    fitted = [card for card, fit in fits.items() if fit]
    others = [card for card, fit in fits.items() if not fit]
    if not (fitted and others):
        return []
    return [
        f"Only some cards have a fit: {', '.join(fitted)} with your own server's overheads, and {', '.join(others)}"
        " with the shipped ones. Give --use-fit none to compare them on equal terms."
    ]


def _named(deployment: Deployment, name: str, entries: list[Entry]) -> Constants:
    by_name = {entry.name: entry for entry in entries}
    if name not in by_name:
        raise InputError(f"There is no fit {name!r}.{did_you_mean(name, by_name)} `roofcast list fits` shows yours.")
    if (fit := by_name[name].fit) is None:
        raise InputError(by_name[name].problem)
    if fit.engine != deployment.engine.name:
        raise InputError(f"The fit {name} is for {fit.engine}. Give --engine {fit.engine}, or another --use-fit.")
    warnings = []
    if not _may_match_card(fit, deployment):
        warnings.append(f"The fit {name} was made on another card than {deployment.gpu.name}.")
    if not fit.generalises:
        warnings.append(f"The fit {name} forecast the runs that were left out of it worse than the shipped constants.")
    return _applied(deployment, name, fit, in_full=True)._replace(warnings=tuple(warnings))


def _applied(deployment: Deployment, name: str, fit: StoredFit, in_full: bool) -> Constants:
    known = Overheads.__struct_fields__ if in_full else HOST_OVERHEADS
    constants = {field: value for field, value in fit.constants.items() if field in known}
    runs = f"your {fit.run_count} benchmarks of {deployment.engine.title} {fit.engine_version}"
    origin = f"fitted to {runs} ({name})"
    if not in_full:
        origin = f"the host's are {origin}, which ran another model or layout, and the rest are {_SHIPPED}"
    overheads = replace(deployment.engine.spec.overheads, **constants)
    if not (in_full and _matches(fit, deployment)):
        return Constants(overheads, origin, name)
    return Constants(overheads, origin, name, notes=_about_settings(fit, deployment.setup), error=fit.error_left_out)


def _about_settings(fit: StoredFit, setup: Setup) -> tuple[str, ...]:
    flags = [
        options_of(Setup)[name].flags[0] + ("" if value is True else f" {value}")
        for name, value in fit.settings.items()
        if getattr(setup, name, None) == value
    ]
    note = (
        f"This plan has the settings of the server that was benchmarked: {', '.join(flags)}. --use-fit none drops them."
    )
    return (note,) if flags else ()


def _may_match_card(fit: StoredFit, deployment: Deployment) -> bool:
    return fit.subject is None or fit.subject.gpu == deployment.gpu.id


def _matches(fit: StoredFit, deployment: Deployment) -> bool:
    subject = fit.subject
    return subject is not None and subject == replace(subject_of(deployment), model=subject.model)


def _why_not_used(name: str, fit: StoredFit) -> str:
    reason = (
        f"it was made on version {fit.engine_version}" if fit.subject else "it does not record its card or its model"
    )
    return f"Your fit {name} is not used, because {reason}. To use it, give --use-fit {name}."
