import pytest

from ampdoctor.hardware.devices import capability_of, peak_rates, supports
from ampdoctor.record.profile import Device


@pytest.mark.parametrize(
    ("name", "fp16", "bf16"),
    [
        ("GeForce GTX 1070", False, False),
        ("Tesla P100-PCIE-16GB", False, False),
        ("NVIDIA T550 Laptop GPU", False, False),
        ("NVIDIA GeForce RTX 2050", True, True),
        ("NVIDIA GeForce GTX 1660 Ti", False, False),
        ("GeForce RTX 2080 Ti", True, False),
        ("Quadro RTX 5000", True, False),
        ("Quadro RTX 4000", True, False),
        ("NVIDIA RTX 5000 Ada Generation", True, True),
        ("NVIDIA RTX A4000", True, True),
        ("NVIDIA GeForce RTX 5090", True, True),
    ],
)
def test_cards(name, fp16, bf16):
    device = Device("cuda", name, capability_of(name))
    assert (supports(device, "fp16"), supports(device, "bf16")) == (fp16, bf16)


@pytest.mark.parametrize(
    ("features", "bf16"), [(["avx2"], False), (["avx512f"], False), (["amx_bf16"], True), (["avx512_bf16"], True)]
)
def test_cpus(features, bf16):
    assert supports(Device("cpu", features=features), "bf16") is bf16


@pytest.mark.parametrize(
    ("name", "half", "bandwidth"),
    [
        ("NVIDIA RTX A1000", 27, 0.19),
        ("NVIDIA A100-SXM4-40GB", 312, 1.56),
        ("NVIDIA A100 80GB PCIe", 312, 2.04),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", 312 * 3 / 7, 0.78),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 66, 0.58),
        ("GeForce RTX 2070 Super with Max-Q Design", 28, 0.45),
        ("NVIDIA H800 PCIe", 758, 2.04),
        ("NVIDIA H100 80GB HBM3", 990, 3.36),
        ("AMD Instinct MI300X (gfx942:sramecc+:xnack-)", 1307, 5.3),
    ],
)
def test_each_card_has_its_own_rates(name, half, bandwidth):
    rates = peak_rates(Device("cuda", name))
    assert (rates.half, rates.bandwidth) == pytest.approx((half, bandwidth))


@pytest.mark.parametrize("name", ["NVIDIA A1000X", "NVIDIA GeForce RTX 4090 Ti", "NVIDIA Graphics Device", ""])
def test_an_unknown_card_gets_no_other_cards_rates(name):
    assert peak_rates(Device("cuda", name)) is None
