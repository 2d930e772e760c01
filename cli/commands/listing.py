"""`roofcast list`: the cards, models, profiles and fits that are known."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from ...catalog.files import GIB
from ...catalog.gpus import load_gpus
from ...catalog.models import catalog_models
from ...roofline.api import (
    Choice,
    Profile,
    shipped_ids,
    shipped_profile,
    source_of_rows,
    status_of,
    store_folder,
    stored_fits,
    stored_profiles,
)
from ..options.command import Positional, command
from ..options.common import Json
from ..terminal import figure, print_json, print_table, say, warn

Entry = dict[str, Any]

_KINDS = Choice(among=("gpus", "models", "profiles", "fits"), help="")


@command()
def listing(
    what: Annotated[
        str,
        Positional(metavar="WHAT", parse=_KINDS.parse, help="gpus, models, profiles, or fits."),
    ],
    as_json: Json = False,
) -> None:
    """List the known GPUs, models, profiles or fitted overheads."""
    collect, show = _LISTS[what]
    if as_json:
        print_json(collect())
    else:
        show(collect())


def _gpus() -> list[Entry]:
    own = {stored.profile.device.gpu_id for stored in stored_profiles() if stored.profile}
    profiles = dict.fromkeys(shipped_ids(), "shipped") | dict.fromkeys(filter(None, own), "yours")
    return [{**msgspec.structs.asdict(gpu), "profile": profiles.get(gpu.id)} for gpu in load_gpus().values()]


def _show_gpus(gpus: list[Entry]) -> None:
    rows = [
        [
            gpu["id"],
            gpu["profile"] or "",
            "bridge" if gpu["nvlink_bridge"] else "NVLink" if gpu["nvlink_bandwidth"] else "PCIe",
            f"{gpu['memory_bytes'] / GIB:.1f}",
            figure(gpu["bandwidth"] / 1e9),
            *(figure(gpu["peaks"][unit] / 1e12) if unit in gpu["peaks"] else "" for unit in ("bf16", "fp8", "fp4")),
            f"{gpu['tdp_w']:,.0f}" if gpu["tdp_w"] else "",
        ]
        for gpu in gpus
    ]
    print_table("", ["GPU", "Profile", "Link", "GiB", "GB/s", "BF16", "FP8", "FP4", "W"], rows, left=3)
    say(
        "These are datasheet figures, with peaks in dense TFLOP/s. A card with no profile borrows another's efficiency."
    )


def _models() -> list[Entry]:
    facts = ("name", "family", "params_total", "params_active", "weights", "weight_bytes", "max_context", "unchecked")
    return [{fact: getattr(model, fact) for fact in facts} for model in catalog_models()]


def _show_models(models: list[Entry]) -> None:
    rows = [
        [
            model["name"] + (" *" if model["unchecked"] else ""),
            model["weights"],
            *(f"{figure(model[fact] / 1e9)}B" for fact in ("params_total", "params_active")),
            figure(model["weight_bytes"] / GIB),
        ]
        for model in models
    ]
    print_table("", ["Model", "Weights", "Total", "Active", "GiB"], rows, left=2)
    if any(model["unchecked"] for model in models):
        say("* Not checked against its published config.")
    say("Any other model can be named by its Hub id, its folder or its config.json.")


def _profiles() -> list[Entry]:
    stored = [
        {"name": found.name, "path": found.path, "shipped": False}
        | (_facts(found.profile) | {"health": status_of(found.profile)} if found.profile else {"error": found.problem})
        for found in stored_profiles()
    ]
    shipped = {gpu_id: profile for gpu_id in shipped_ids() if (profile := shipped_profile(gpu_id))}
    return stored + [{"name": gpu_id, "shipped": True} | _facts(profile) for gpu_id, profile in shipped.items()]


def _facts(profile: Profile) -> Entry:
    return {
        "device": profile.device.name,
        "gpu": profile.device.gpu_id,
        "host": profile.device.host,
        "driver": profile.device.versions.get("driver"),
        "source": source_of_rows(profile.measurements),
        "created": profile.created,
        "timings": len(profile.measurements),
        "quick": bool(profile.run and profile.run.quick),
        "finished": profile.run is None or profile.run.finished,
    }


def _show_profiles(profiles: list[Entry]) -> None:
    def kind(entry: Entry) -> str:
        marks = {"shipped": entry["shipped"], "quick": entry["quick"], "unfinished": not entry["finished"]}
        return ", ".join([entry["source"], *(mark for mark, applies in marks.items() if applies)])

    rows = [
        [
            entry["name"],
            entry["device"],
            *(entry.get(fact) or "" for fact in ("host", "driver", "health")),
            kind(entry),
            f"{entry['created']:%Y-%m-%d}",
            f"{entry['timings']:,}",
        ]
        for entry in profiles
        if "error" not in entry
    ]
    print_table("", ["Profile", "Device", "Host", "Driver", "Health", "Kind", "Made", "Timings"], rows, left=7)
    say(f"Your profiles are kept in {store_folder()}")
    for entry in profiles:
        if "error" in entry:
            warn(f"Damaged: {entry['error']}")


def _fits() -> list[Entry]:
    return [
        {"name": entry.name, "path": entry.path}
        | (msgspec.to_builtins(entry.fit) if entry.fit else {"error": entry.problem})
        for entry in stored_fits()
    ]


def _show_fits(fits: list[Entry]) -> None:
    def cells(fit: Entry) -> list[str]:
        subject, left_out = fit["subject"], (fit["error_left_out"] or {}).get("tpot_ms")
        ran = "not recorded"
        if subject:
            ran = "{model}, {weights}, on {gpu}, TP {tp}, PP {pp}".format(**subject, **subject["layout"])
        used = "by default" if subject and fit["generalises"] else "when named"
        engine, error = f"{fit['engine']} {fit['engine_version']}", "" if left_out is None else f"{left_out:.1%}"
        return [fit["name"], engine, ran, used, fit["created"][:10], f"{fit['run_count']:,}", error]

    if rows := [cells(fit) for fit in fits if "error" not in fit]:
        print_table("", ["Fit", "Engine", "Deployment", "Used", "Made", "Runs", "Left-out TPOT error"], rows, left=5)
    say("Choose one with --use-fit NAME." if rows else "You have no fits. `roofcast bench URL --fit` makes one.")
    warn(*(f"Damaged: {fit['error']}" for fit in fits if "error" in fit))


_LISTS: dict[str, tuple[Callable[[], list[Entry]], Callable[[list[Entry]], None]]] = {
    "gpus": (_gpus, _show_gpus),
    "models": (_models, _show_models),
    "profiles": (_profiles, _show_profiles),
    "fits": (_fits, _show_fits),
}
