"""What `roofcast probe` does once torch may be imported: choose devices and files, and report."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import torch

from ...catalog.errors import InfeasibleError, InputError
from ...catalog.files import check_writable, log_beside
from ...probes import run, suite
from ...probes.harness.devices import all_cards, find_device
from ...probes.harness.ranks import Rank
from ...probes.harness.worker import NoWorkerError, Worker
from ...roofline.api import (
    Device,
    Profile,
    can_plan,
    hardware_of,
    load_profile,
    new_profile_path,
    stored_profiles,
    why_probe_failed,
)
from ..commands.show import print_profile
from ..terminal import note, print_json, say, warn
from .following import follow, stopping_on_sigterm


@dataclass(frozen=True)
class ProbeRequest:
    quick: bool
    only: str | None
    resume: bool
    output: Path | None
    as_json: bool
    deadline: float | None = None
    may_tune: bool = True


def probe_devices(request: ProbeRequest, device: str | None, every_card: bool) -> int:
    rank, probes = Rank.from_environment(), suite.select(request.only)
    if set(probes) <= suite.JOINT_PROBES.keys() and not (rank and rank.world > 1):
        raise InputError(f"--only {probes[0]} needs several ranks: torchrun --nproc-per-node gpu -m roofcast.cli probe")
    targets = _targets(request.output, device, every_card, rank)
    for _, output in targets:
        if output:
            check_writable(output)
    profiles = []
    with stopping_on_sigterm():
        for target, output in targets:
            try:
                with Worker(target, request.deadline) as worker:
                    profiles.append(_probe(worker, output, probes, request, rank))
            except NoWorkerError as error:
                if not every_card:
                    raise
                note(str(error), "red")  # one dead card must not cost the rest their probes
    if request.as_json:
        print_json(profiles if every_card else profiles[0])
    if len(profiles) < len(targets):
        return InputError.exit_code
    return InfeasibleError.exit_code if any(map(why_probe_failed, profiles)) else 0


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


def _probe(worker: Worker, output: Path | None, probes: list[str], request: ProbeRequest, rank: Rank | None) -> Profile:
    device = worker.device
    begun = _profile_to_resume(device, output) if request.resume else None
    if request.resume and not begun:
        note(f"No unfinished profile of {device.name} to resume, so this is a new one.")
    profile, path = begun or (run.new_profile(device, probes, request.quick), output or new_profile_path(device))
    worker.log.keep_in(log := log_beside(path))
    warn(*profile.warnings)
    speaks = rank is None or rank.index == 0
    try:
        follow(run.run_probes(worker, profile, path, rank, request.may_tune), f"Probing {device.name}", speaks)
    except KeyboardInterrupt:
        note(f"Stopped. {_how_to_resume(profile, path)}", "yellow")
        raise
    except NoWorkerError as error:
        raise NoWorkerError(f"{error} What it printed is in {log}. {_how_to_resume(profile, path)}") from error
    failure = why_probe_failed(profile)
    if speaks and not request.as_json:
        print_profile(profile)
        if not failure and can_plan(hardware_of(profile)):
            say(f"Next: roofcast plan Qwen/Qwen3-4B --gpu {shlex.quote(str(output or path.stem))}")
    note(f"Saved {path}, with the worker's log in {log}")
    if failure:
        note(f"The probe of {device.name} failed: {failure}. The errors are in full in {log}.", "red")
    return profile


def _how_to_resume(profile: Profile, path: Path) -> str:
    return f"{len(profile.measurements)} measurements are in {path}; add --resume to finish it."


def _profile_to_resume(device: Device, output: Path | None) -> tuple[Profile, Path] | None:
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
