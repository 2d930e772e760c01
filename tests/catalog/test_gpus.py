import pytest

from roofcast.catalog.errors import InputError
from roofcast.catalog.files import GIB
from roofcast.catalog.gpus import find_gpu, load_gpus, match_device


def test_every_card_is_found_by_each_of_its_names():
    assert len(load_gpus()) == 44
    for gpu in load_gpus().values():
        assert {find_gpu(name).id for name in (gpu.id, gpu.id.upper(), gpu.name, *gpu.names)} == {gpu.id}


def test_memory_is_what_cuda_offers_not_what_the_box_says():
    assert find_gpu("h100-sxm").memory_bytes == pytest.approx(85.0e9, rel=0.001)
    assert all(0.88 < gpu.memory_bytes / (gpu.marketing_gb * GIB) < 1.01 for gpu in load_gpus().values())


@pytest.mark.parametrize(
    ("name", "gib", "expected"),
    [
        ("NVIDIA L4", 22, "l4"),
        ("NVIDIA L40", 44.5, "l40"),
        ("NVIDIA L40S", 47.4, "l40s"),  # ECC off
        ("NVIDIA GeForce RTX 5060 Ti", 15.4, "rtx-5060-ti-16"),
        ("NVIDIA GeForce RTX 5060 Ti", 7.5, None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 16, None),
        ("NVIDIA H100 80GB HBM3", 9.6, None),  # a MIG slice
    ],
)
def test_a_device_matches_by_exact_name_and_memory(name, gib, expected):
    gpu = match_device(name, int(gib * GIB))
    assert (gpu and gpu.id) == expected


@pytest.mark.parametrize(("name", "hint"), [("h100", "'h100-sxm' or 'h100-pcie'"), ("l40z", "Did you mean 'l40")])
def test_an_unknown_name_gets_a_suggestion(name, hint):
    with pytest.raises(InputError, match=hint):
        find_gpu(name)


def test_a_format_without_a_unit_computes_at_16_bits():
    assert find_gpu("a100-sxm-80").peak("fp8") == find_gpu("a100-sxm-80").peak("int4") == 312e12
    assert find_gpu("h100-sxm").peak("nvfp4") == 989.4e12
    assert find_gpu("b200").peak("nvfp4") == 9000e12


def test_an_optional_bridge_is_not_counted_on():
    assert find_gpu("h100-sxm").link_bandwidth == 450e9
    assert find_gpu("h100-pcie").link_bandwidth == pytest.approx(63e9, rel=0.01)
