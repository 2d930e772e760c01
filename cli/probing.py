"""What `roofcast probe` does once torch may be imported: choose devices and files, show progress, report."""

import shlex
import signal
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
import typer
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from ..catalog.errors import InputError
from ..catalog.files import check_writable
from ..probes import run, suite
from ..probes.all_reduce import Rank
from ..probes.harness.devices import all_cards, describe, find_device
from ..probes.harness.measure import Rig
from ..roofline.calibration import can_plan
from ..roofline.datasheet import hardware_of
from ..roofline.profile import Device, Profile
from ..roofline.store import load_profile, new_profile_path, stored_profiles
from .show import print_profile
from .terminal import err, note, print_json, say, warn

_INTERRUPTED = 130
_PIPED_UPDATES = 5


@dataclass(frozen=True)
class Request:
    quick: bool
    only: str | None
    resume: bool
    output: Path | None
    as_json: bool


def probe_devices(request: Request, device: str | None, every_card: bool) -> None:
    rank, probes = Rank.from_environment(), suite.select(request.only)
    if probes == [suite.ALL_REDUCE] and not (rank and rank.world > 1):
        raise InputError("All-reduce needs several ranks: torchrun --nproc-per-node gpu -m roofcast.cli probe")
    targets = _targets(request.output, device, every_card, rank)
    for _, output in targets:
        if output:
            check_writable(output)
    # A scheduler or torchrun ends a job with SIGTERM, which should save as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        profiles = [_probe(target, output, probes, request, rank) for target, output in targets]
    finally:
        signal.signal(signal.SIGTERM, previous)
    if request.as_json:
        print_json(profiles if every_card else profiles[0])


def _targets(
    output: Path | None, device: str | None, every_card: bool, rank: Rank | None
) -> list[tuple[torch.device, Path | None]]:
    """Each device to measure, with its own variation on the name given to -o."""

    def suffixed(suffix: str) -> Path | None:
        return output.parent / f"{output.stem}-{suffix}{output.suffix}" if output else None

    if rank and every_card:
        raise InputError("Under torchrun each rank measures its own card. Leave out --all.")
    if rank:
        own = f"cuda:{rank.local}" if device in (None, "cuda") else device
        return [(find_device(own), suffixed(f"rank{rank.index}"))]
    if every_card:
        return [(find_device(str(card)), suffixed(f"cuda{card.index}")) for card in all_cards()]
    return [(find_device(device), output)]


def _probe(
    target: torch.device, output: Path | None, probes: list[str], request: Request, rank: Rank | None
) -> Profile:
    rig = Rig.on(target)
    device = describe(target, rig.sensors)
    begun = _begun(device, output) if request.resume else None
    if request.resume and not begun:
        note(f"No unfinished profile of {device.name} to resume, so this is a new one.")
    profile, path = begun or (run.new_profile(device, probes, request.quick), output or new_profile_path(device))
    for warning in profile.warnings:
        warn(warning)
    speaks = rank is None or rank.index == 0
    try:
        _follow(run.run_probes(rig, profile, path, rank), device.name, speaks)
    except KeyboardInterrupt:
        note(f"Stopped. {len(profile.measurements)} measurements are in {path}; add --resume to finish it.", "yellow")
        raise typer.Exit(_INTERRUPTED) from None
    if speaks and not request.as_json:
        print_profile(profile)
        if can_plan(hardware_of(profile)):
            say(f"Next: roofcast plan Qwen/Qwen3-4B --gpu {shlex.quote(str(output or path.stem))}")
    note(f"Saved {path}")
    return profile


def _begun(device: Device, output: Path | None) -> tuple[Profile, Path] | None:
    if output is None:
        for stored in stored_profiles():
            profile = stored.profile
            if profile and profile.run and not profile.run.finished and run.is_same_device(profile.device, device):
                return profile, stored.path
        return None
    if not output.exists():
        return None
    profile = load_profile(output)
    if profile.run is None or not run.is_same_device(profile.device, device):
        raise InputError(f"{output} was not probed on this device. Resume it where it began, or name another file.")
    return profile, output


def _follow(steps: Generator[run.Progress, None, None], name: str, speaks: bool) -> None:
    """A bar on a terminal, and a few plain lines in a log."""
    columns = TextColumn("{task.description:<34}"), BarColumn(), TimeElapsedColumn(), TimeRemainingColumn(), "left"
    # Drawn between measurements, never during one.
    bar = Progress(*columns, console=err, auto_refresh=False, transient=True, disable=not (speaks and err.is_terminal))
    if speaks:
        note(f"Probing {name}")
    with closing(steps), bar:
        task, announced = bar.add_task("", total=1), 0
        for step in steps:
            bar.update(task, description=step.doing, completed=step.share_done, refresh=True)
            if speaks and not err.is_terminal and int(step.share_done * _PIPED_UPDATES) > announced:
                announced = int(step.share_done * _PIPED_UPDATES)
                note(f"{step.share_done:.0%} done, about {bar.tasks[0].time_remaining or 0:.0f} s left")
