from itertools import permutations

import pytest
from hypothesis import given, strategies as st
from made_up import DEVICE, gemms, profile_of, timed
from msgspec.structs import replace

from roofcast.catalog.errors import InputError
from roofcast.roofline.cards.health import check_health
from roofcast.roofline.cards.outliers import check_many
from roofcast.roofline.operations import Gemm, HostToDevice, PeerCopy, Read
from roofcast.roofline.profiles.datasheet import datasheet_of
from roofcast.roofline.profiles.profile import Device, Measurement, Run, Skip, Telemetry, Tuning
from roofcast.roofline.profiles.store import shipped_profile

CARD = replace(
    DEVICE,
    ecc=False,
    power_limit_w=700,
    max_sm_mhz=1980,
    max_memory_mhz=2619,
    pcie_generation=5,
    pcie_width=16,
    versions={"driver": "580"},
)
RESTED = Telemetry(sm_mhz=1980, memory_mhz=2619, temperature_c=45)
CAPPED = replace(RESTED, sm_mhz=1380, temperature_c=70, throttle=("power cap",))


def probe(memory=1.0, compute=1.0, link=1.0, loaded=CAPPED, rested=RESTED, source="probed", spread=None, **facts):
    """A healthy H100, which meets its power cap under load, with each of its speeds scaled."""
    about = {"source": source, "spread": spread}
    rows = [
        timed(Read("fp32", 2**32), 0.9 * memory, timing="burst", telemetry=rested, **about),
        timed(HostToDevice("fp32", 2**28), 0.85 * link, timing="burst", telemetry=rested, **about),
        *gemms(0.8, rows=[8192], timing="burst", telemetry=rested, **about),
        *gemms(0.7 * compute, rows=[8192], telemetry=loaded, **about),
    ]
    return profile_of(rows, replace(CARD, **facts))


def shortfalls(health):
    return {(finding.key, finding.timing): round(finding.change, 3) for finding in health.findings if finding.short}


@given(st.floats(0.96, 1.1), st.floats(0.93, 1.3), st.floats(0.8, 1.1))
def test_the_spread_between_healthy_cards_passes_without_remark(memory, compute, link):
    health = check_health(probe(memory, compute, link), probe())
    assert (health.healthy, health.causes) == (True, [])
    assert not any("power" in remark for remark in health.remarks)


def test_a_sustained_shortfall_is_found_although_bursts_keep_up():
    assert shortfalls(check_health(probe(compute=0.8), probe())) == {("matmul.bf16", "sustained"): -0.2}


@pytest.mark.parametrize(
    ("sick", "cause", "evidence"),
    [
        (probe(compute=0.7, power_limit_w=400), "power cap", "400 W, not 700 W"),
        (probe(compute=0.85), "power cap", "usual power cap in 4 of 10"),
        (probe(compute=0.7, loaded=Telemetry(temperature_c=91, throttle=("thermal", "power cap"))), "heat", "91 °C"),
        (probe(compute=0.5, loaded=Telemetry(throttle=("power brake", "hardware slowdown"))), "power supply", "4 of"),
        (probe(link=0.5, pcie_width=8), "narrow PCIe link", "x8, not x16"),
        (probe(link=0.5, pcie_generation=4), "slow PCIe link", "4.0, not 5.0"),
        (probe(0.6, 0.6, other_processes=2), "another process", "2 other"),
        (probe(0.6, 0.6, spread=0.4), "another process", "40%"),
        (probe(compute=0.6, loaded=Telemetry(sm_mhz=900), rested=Telemetry(sm_mhz=900)), "low clocks", "900 MHz"),
        (probe(memory=0.6, loaded=None, rested=Telemetry(memory_mhz=1593)), "low memory clock", "1,593 MHz"),
        (probe(memory=0.8, versions={"driver": "590"}), "software", "driver 590 (was 580)"),
    ],
)
def test_the_likely_cause_is_named_first(sick, cause, evidence):
    health = check_health(sick, probe())
    assert (health.healthy, health.causes[0].name) == (False, cause)
    assert evidence in health.causes[0].evidence


def test_a_fault_is_not_blamed_for_what_it_cannot_slow():
    health = check_health(probe(memory=0.8, pcie_width=8), probe())
    assert (health.healthy, health.causes) == (False, [])
    assert "The PCIe link is x8, not x16." in health.remarks


def test_more_is_allowed_against_a_published_or_noisy_reference_unless_a_tolerance_is_given():
    slow = probe(memory=0.93)
    assert not check_health(slow, probe()).healthy
    assert check_health(slow, probe(source="published")).healthy
    assert check_health(slow, probe(spread=0.03)).healthy
    assert check_health(slow, probe(), tolerance=0.1).healthy
    assert not check_health(probe(memory=0.97), probe(source="published"), tolerance=0.02).healthy


def test_only_the_same_shapes_kernels_and_timings_are_compared():
    small = gemms(0.4, shapes=[(2048, 2048)], rows=[256])
    others = [*gemms(0.7, rows=[8192]), *gemms(0.9, impl="better"), *gemms(0.8, timing="burst")]
    [finding] = check_health(profile_of(small), profile_of(small + others)).findings
    assert (finding.change, finding.match) == (0, "same kernel")


def test_one_slow_kernel_is_not_hidden_by_a_faster_one():
    fast = gemms(0.8, rows=[8192], impl="fast")
    health = check_health(*(profile_of(fast + gemms(share, rows=[8192])) for share in (0.3, 0.6)))
    assert [finding.provider for finding in health.findings if finding.short] == ["library"]


@pytest.mark.parametrize(("slowdown", "healthy"), [(1.1, True), (1.4, False)])
def test_a_reference_timed_with_other_kernels_judges_only_what_saturates_the_card(slowdown, healthy):
    shipped = shipped_profile("l40s")
    rows = [replace(row, impl="ours", source="probed", seconds=slowdown * row.seconds) for row in shipped.measurements]
    health = check_health(replace(shipped, measurements=rows))
    assert health.healthy == healthy
    assert {finding.match for finding in health.findings} == {"other kernel"}
    assert "MoE bf16, M ≤ 64" in health.not_compared


@pytest.mark.parametrize(("bandwidth", "healthy"), [(250e9, True), (120e9, False)])
def test_a_card_with_no_shipped_profile_is_held_against_borrowed_figures(bandwidth, healthy):
    read = Measurement(op=Read("fp32", 2**32), impl="triton", seconds=2**32 / bandwidth, source="probed")
    health = check_health(profile_of([read], Device(name="NVIDIA L4", gpu_id="l4")))  # 300 GB/s on its datasheet
    assert (health.healthy, health.findings[0].source) == (healthy, "borrowed")


def test_a_halved_link_fails_even_if_the_reference_never_timed_one():
    assert shortfalls(check_health(probe(link=0.5), profile_of(gemms(0.7)))).keys() == {("host_to_device", None)}


def test_a_kernel_that_stops_working_fails_the_check():
    skip = Skip(op=Gemm("bf16", 8192, 4096, 4096), impl="library", cause="wrong result", reason="off by 40%")
    health = check_health(replace(probe(), skips=[skip]), probe())
    assert (health.healthy, health.broken) == (False, ["bf16 gemm by library (wrong result: off by 40%)"])
    assert check_health(replace(probe(), skips=[replace(skip, cause="out of memory")]), probe()).healthy


def test_a_pass_says_when_it_proves_little():
    unfinished = replace(probe(), run=Run(quick=True, probes=[]))
    remarks = " ".join(check_health(unfinished, probe()).remarks)
    assert "did not finish" in remarks
    assert "its own reference" in remarks


def test_what_cannot_be_judged_is_refused_rather_than_passed():
    unknown = profile_of(gemms(), Device(name="Z9000"))
    with pytest.raises(InputError, match="--against"):
        check_health(unknown)
    with pytest.raises(InputError, match="not the same card"):
        check_health(unknown, probe())
    with pytest.raises(InputError, match="no figure in common"):
        check_health(profile_of([]), probe())
    assert check_health(unknown, unknown).healthy


@pytest.mark.parametrize("device", [CARD, Device(name="NVIDIA L4", gpu_id="l4"), Device(name="Z9000")])
def test_a_wrong_result_fails_whatever_the_reference_ran(device):
    skip = Skip(op=Gemm("int8", 3, 5, 7), impl="obscure", cause="wrong result", reason="off by 40%")
    profile = replace(probe(), device=device, skips=[skip])
    for against in (None, replace(probe(), device=device)):
        health = check_health(profile, against)
        assert (health.healthy, health.broken) == (False, ["int8 gemm by obscure (wrong result: off by 40%)"])


@pytest.mark.parametrize(("cause", "healthy"), [("crashed", False), ("hung", False), ("interrupted", True)])
def test_a_lost_worker_fails_a_kernel_that_ran_before(cause, healthy):
    skip = Skip(op=Gemm("bf16", 8192, 4096, 4096), impl="library", cause=cause, reason="")
    health = check_health(replace(probe(), skips=[skip]), probe())
    assert health.healthy == healthy
    assert f"Timings skipped as {cause!r}: 1" in " ".join(health.remarks)


@pytest.mark.parametrize(("crashes", "healthy"), [(1, True), (5, False)])
def test_a_card_on_which_much_crashes_fails_whatever_its_reference_ran(crashes, healthy):
    skips = [Skip(op=Gemm("int8", m + 1, 5, 7), impl="obscure", cause="crashed", reason="") for m in range(crashes)]
    assert check_health(replace(probe(1.05), skips=skips)).healthy == healthy


def test_a_crash_of_a_case_that_the_shipped_profile_ran_fails():
    skip = Skip(op=Gemm("bf16", 16, 4096, 4096), impl="torch.matmul", cause="crashed", reason="")
    assert not check_health(replace(probe(1.05), skips=[skip])).healthy
    assert check_health(replace(probe(1.05), skips=[replace(skip, cause="failed")])).healthy


def test_a_card_is_not_blamed_for_lacking_its_references_tuning():
    def tuned(efficiency, warps):
        run = Run(quick=True, probes=[], finished=True, tuning=Tuning(source="tuned", settings={"a": {"warps": warps}}))
        return profile_of(gemms(efficiency, impl="triton"), CARD, run=run)

    assert [check_health(tuned(0.63, warps), tuned(0.7, 8)).healthy for warps in (4, 8)] == [True, False]
    assert check_health(tuned(0.5, 4), tuned(0.7, 8)).causes[0].name == "tuning"


def test_timings_by_another_method_are_not_held_against_each_other():
    def with_int4(efficiency, method):
        return replace(probe(), measurements=probe().measurements + gemms(efficiency, "int4", method=method))

    assert check_health(with_int4(0.5, method=2), with_int4(0.6, method=1)).healthy
    assert not check_health(with_int4(0.5, method=2), with_int4(0.6, method=2)).healthy


@pytest.mark.parametrize(("share", "healthy"), [(0.5, True), (0.25, False)])
def test_a_mig_slice_is_judged_on_its_share_of_the_card(share, healthy):
    half = Device(name="NVIDIA H100 80GB HBM3 MIG 3g.40gb", sm_count=60, memory_bytes=int(39.4 * 2**30))
    rows = [timed(Read("fp32", 2**32), 0.92 * share), *gemms(0.7 * 60 / 132, rows=[8192])]
    assert check_health(profile_of(rows, half)).healthy == healthy
    sheet = datasheet_of(half)
    assert (sheet.name, sheet.bandwidth, sheet.has_nvlink) == ("H100 SXM MIG 3g.40gb", 3350e9 / 2, False)
    with pytest.raises(InputError, match="not the same card"):
        check_health(profile_of(rows, half), probe())


def test_a_link_far_below_the_hosts_others_is_remarked_on():
    pairs = list(permutations(range(3), 2))
    links = [timed(PeerCopy("bf16", 2**28, *pair), 0.1 if pair == (2, 0) else 0.8) for pair in pairs]
    health = check_health(replace(probe(), measurements=probe().measurements + links), probe())
    assert "Slower than the usual 360.0 GB/s between cards: 2 to 0 (45.0)." in " ".join(health.remarks)


def test_among_many_cards_the_slow_one_is_named_with_its_cause():
    fleet = {"a": probe(1.01), "b": probe(compute=0.75, power_limit_w=400), "c": probe(0.99), "d": probe(1.08)}
    verdicts = check_many(fleet)
    assert [verdict.name for verdict in verdicts if verdict.outlier] == ["b"]
    assert verdicts[1].against_peers.causes[0].evidence == "The power limit is 400 W, not 700 W."


def test_of_two_cards_the_slower_is_the_outlier_and_other_kinds_are_no_peers():
    unknown = Device(name="Z9000")
    fleet = {"slow": replace(probe(0.8), device=unknown), "fast": replace(probe(), device=unknown), "h100": probe(1.05)}
    assert [(verdict.outlier, verdict.healthy) for verdict in check_many(fleet)] == [
        (True, False),
        (False, True),
        (False, True),
    ]
    alone, _ = check_many({"fast": fleet["fast"], "h100": probe()})
    assert (alone.healthy, alone.failed, alone.not_judged[:12]) == (False, False, "No reference")


def test_cards_that_are_all_slow_fail_without_an_outlier():
    verdicts = check_many({name: probe(memory=0.6) for name in "abc"})
    assert {(verdict.outlier, verdict.healthy) for verdict in verdicts} == {(False, False)}
