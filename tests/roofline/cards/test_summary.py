import pytest
from made_up import H100, ROWS, gemms, profile_of, timed

from roofcast.catalog.files import GIB
from roofcast.roofline.cards.lookup import calibrate
from roofcast.roofline.cards.summary import card_figures, summarize
from roofcast.roofline.operations import AllGather, AllReduce, AllToAll, L2Read, Read
from roofcast.roofline.profiles.profile import Measurement


def by_key(figures):
    return {figure.key: figure for figure in figures}


def test_bandwidth_is_that_of_the_largest_buffer_by_its_fastest_kernel():
    largest = Read("fp32", 4 * GIB)
    rows = [timed(Read("fp32", 2**20), 0.99), timed(largest, 0.8, "slow"), timed(largest, 0.9, "triton")]
    [read] = summarize(profile_of(rows))
    assert (read.key, read.provider, read.source, read.datasheet) == ("read", "triton", "probed", 3350e9)
    assert read.efficiency == pytest.approx(0.9)


def test_matmul_is_the_sustained_rate_with_the_burst_beside_it():
    matmul = by_key(summarize(profile_of(gemms(0.8, timing="burst") + gemms(0.7, rows=ROWS[3:]))))["matmul.bf16"]
    assert [matmul.efficiency, matmul.burst / H100.peaks["bf16"]] == pytest.approx([0.7, 0.8])
    assert not matmul.derated


def test_a_rate_inferred_from_bursts_is_marked():
    matmul = by_key(summarize(profile_of(gemms(0.8, timing="burst"))))["matmul.bf16"]
    assert (matmul.derated, matmul.efficiency) == (True, pytest.approx(0.8 / 1.12))


def test_all_reduce_is_bus_bandwidth():
    figure = by_key(summarize(profile_of([timed(AllReduce("bf16", GIB, 8), 0.5)])))["all_reduce.8"]
    assert [figure.datasheet, figure.measured] == pytest.approx([450e9, 225e9])


@pytest.mark.parametrize("kind", [AllGather, AllToAll])
def test_a_card_sends_all_but_its_own_share_of_an_exchange(kind):
    row = Measurement(op=kind("bf16", 8 * 10**9, 8), impl="nccl", seconds=0.02, source="probed")
    [figure] = summarize(profile_of([row]))
    assert (figure.key, figure.measured) == (f"{row.op.name}.8", pytest.approx(7e9 / 0.02))


def test_l2_bandwidth_leaves_out_the_launch():
    sizes = [3 * 2**20, 6 * 2**20, 18 * 2**20]
    rows = [
        Measurement(op=L2Read("fp32", size), impl="triton", seconds=2e-6 + size / 7e12, source="probed")
        for size in sizes
    ]
    assert summarize(profile_of(rows))[0].measured == pytest.approx(7e12)
    assert summarize(profile_of(rows[:1])) == []


def test_a_card_borrows_the_essentials_but_no_format_that_it_lacks():
    figures = by_key(card_figures(calibrate("a100-sxm-80")))
    assert (figures["matmul.bf16"].source, figures["matmul.int4"].source) == ("published", "borrowed")
    assert "matmul.fp8" not in figures
