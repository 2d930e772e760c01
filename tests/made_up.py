"""Profiles of an imaginary kernel library whose timings follow a known rule, so that tests have exact answers."""

from datetime import UTC, datetime

from roofcast.catalog.gpus import find_gpu
from roofcast.roofline.calibration import Calibration
from roofcast.roofline.operations import Gemm
from roofcast.roofline.profiles.datasheet import hardware_of, ideal_seconds
from roofcast.roofline.profiles.profile import Device, Measurement, Profile
from roofcast.roofline.profiles.store import new_profile_path, save_profile

H100 = find_gpu("h100-sxm")
DEVICE = Device(name="NVIDIA H100 80GB HBM3", gpu_id="h100-sxm")
SHAPES = [(2048, 2048), (4096, 4096), (8192, 8192), (16384, 8192)]
ROWS = [1, 16, 64, 256, 1024, 8192]


def timed(op, efficiency=0.5, impl="library", timing="sustained", source="probed", **more):
    seconds = ideal_seconds(op, H100) / efficiency
    return Measurement(op=op, impl=impl, seconds=seconds, source=source, timing=timing, **more)


def gemms(efficiency=0.5, dtype="bf16", shapes=SHAPES, rows=ROWS, **more):
    return [timed(Gemm(dtype, m, n, k), efficiency, **more) for n, k in shapes for m in rows]


def profile_of(measurements, device=DEVICE, day=1, **more):
    return Profile(created=datetime(2026, 1, day, tzinfo=UTC), device=device, measurements=measurements, **more)


def calibration_of(profile):
    return Calibration(hardware_of(profile), [profile], label="the given profile", warnings=profile.warnings)


def stored(profile):
    path = new_profile_path(profile.device)
    save_profile(profile, path)
    return path
