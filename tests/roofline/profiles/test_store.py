from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from made_up import DEVICE, calibration_of, gemms, profile_of, stored
from msgspec.structs import replace

from roofcast import catalog
from roofcast.catalog.errors import InputError
from roofcast.roofline.operations import Gemm
from roofcast.roofline.profiles.store import load_profile, shipped_ids, shipped_profile, stored_profiles

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "profile-format-1.json"


def test_a_profile_survives_the_disk():
    profile = profile_of(gemms(joules=0.5, spread=0.01), warnings=["hot"])
    assert load_profile(stored(profile)) == profile


def test_a_format_1_profile_still_loads_and_calibrates():
    calibration = calibration_of(load_profile(FORMAT_1))
    assert (calibration.gpu.id, calibration.source, calibration.profile.run.finished) == ("cpu", "probed", True)
    assert calibration.seconds(Gemm("bf16", 32, 4096, 1024)) == pytest.approx(937.46e-6)


@pytest.mark.parametrize(("capability", "method", "added"), [((9, 0), 1, 2.5e-6), ((9, 0), 2, 0), ((8, 9), 1, 0)])
def test_a_w4a16_that_was_timed_with_a_head_start_forecasts_without_it(capability, method, added):
    rows = gemms(0.5, "int4", impl="triton", method=method)
    profile = load_profile(stored(profile_of(rows, replace(DEVICE, compute_capability=capability))))
    assert profile.measurements == rows
    assert calibration_of(profile).seconds(rows[7].op) == pytest.approx(rows[7].seconds + added, rel=0.02)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: '{"format_version": 2, "cards": []}', "format version 2.*Upgrade"),
        (lambda text: "[]", "not a roofcast profile"),
        (lambda text: text.replace('"m":16,', '"m":0,'), "measurement 2: m is 0"),
        (lambda text: text.replace('"seconds":', '"seconds":-'), "seconds"),
        (lambda text: text.replace('"gpu_id"', '"memory_bytes":-1,"gpu_id"'), "memory_bytes"),
    ],
)
def test_a_damaged_profile_names_its_fault_and_spares_the_rest(damage, cause):
    sound, path = stored(profile_of(gemms())), stored(profile_of(gemms(), day=2))
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=cause):
        load_profile(path)
    assert [(found.path, found.problem is None) for found in stored_profiles()] == [(sound, True), (path, False)]


def test_the_newest_comes_first():
    paths = {day: stored(profile_of(gemms(), day=day)) for day in (2, 3, 1)}
    assert [found.path for found in stored_profiles()] == [paths[3], paths[2], paths[1]]


def test_probes_that_finish_together_keep_separate_files():
    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(stored, [profile_of(gemms())] * 16))
    assert len(paths) == 16
    assert {found.path for found in stored_profiles() if found.profile} == paths


@pytest.mark.parametrize("gpu_id", shipped_ids())
def test_a_shipped_profile_is_credited_and_names_no_machine(gpu_id):
    profile = shipped_profile(gpu_id)
    assert load_profile(Path(catalog.__file__).with_name("profiles") / f"{gpu_id}.json") == profile  # which checks it
    assert (profile.device.gpu_id, profile.device.host, profile.device.uuid) == (gpu_id, None, None)
    assert profile.credits
