"""A card as it is installed: its link, its ECC mode, a slice of it, or one that only its owner can describe."""

import pytest

from roofcast.catalog.files import MIB
from roofcast.roofline import api

LONG_PROMPT = {"model": "Llama-3.3-70B-Instruct", "tp": 4, "input_len": 8000}


def plan(gpu, model="Qwen3-8B", **options):
    return api.solve(api.Job.of(model, **options), gpu).plan


def test_a_bridge_brings_a_pcie_card_near_its_sxm_twin_and_each_slower_link_costs_more():
    waits = [plan("h200-nvl", link=link, **LONG_PROMPT).ttft_ms.mean for link in ("bridge", "pcie5", "pcie4", "pcie3")]
    assert waits == sorted(set(waits))
    assert 1 < waits[0] / plan("h200-sxm", **LONG_PROMPT).ttft_ms.mean < 1.3


def test_a_link_is_no_faster_than_the_cards_own():
    assert plan("l40s", tp=2, link="pcie5").tpot_ms == plan("l40s", tp=2).tpot_ms
    with pytest.raises(api.InputError, match="has no NVLink"):
        plan("l40s", tp=2, link="nvlink")


def test_ecc_costs_a_gddr_card_memory_and_speed_and_an_hbm_card_nothing():
    on, off = (plan("l40s", ecc=mode) for mode in ("on", "off"))
    assert (off.memory.total_bytes - on.memory.total_bytes) / MIB == pytest.approx(49_140 - 46_068, rel=0.01)
    assert 1.1 < on.tpot_ms.mean / off.tpot_ms.mean < 1 / 0.86  # not all of a step waits on memory
    assert plan("h100-sxm", ecc="off").tpot_ms == plan("h100-sxm").tpot_ms


def test_a_slice_has_its_share_and_no_peers():
    half, whole = plan("NVIDIA A100-SXM4-80GB MIG 3g.40gb"), plan("a100-sxm-80")
    assert half.tpot_ms.mean / whole.tpot_ms.mean == pytest.approx(2, rel=0.15)
    with pytest.raises(api.InputError, match="one slice"):
        plan("a100-sxm-80-mig-3g.40gb", tp=2)


def test_a_card_from_a_file_is_planned_by_its_own_figures(tmp_path):
    (card := tmp_path / "big.toml").write_text('like = "rtx-4090"\nname = "4090 48G"\nmemory_mib = 49140\n')
    big, usual = plan(str(card)), plan("rtx-4090")
    assert (big.layout.gpu_name, big.calibration.source, big.tpot_ms) == ("4090 48G", "borrowed", usual.tpot_ms)
    assert big.memory.kv_pool_tokens > 3 * usual.memory.kv_pool_tokens


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('like = "l4"\nbandwith_gbps = 300', "Did you mean 'bandwidth_gbps'"),
        ('like = "l4"\nmemory_mib = 24', "memory_mib"),
        ('name = "bare"', "compute_capability"),
    ],
)
def test_a_faulty_description_names_the_key(tmp_path, text, cause):
    (card := tmp_path / "card.toml").write_text(text)
    with pytest.raises(api.InputError, match=cause):
        plan(str(card))


def test_a_gb10_is_one_to_a_machine():
    result = api.plan("Llama-3.3-70B-Instruct", "gb10")
    assert (result.layout.tp, result.layout.pp, result.fleet.nodes) == (1, 2, 2)
    assert "--nnodes 2" in result.launch.command
