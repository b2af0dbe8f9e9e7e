import pytest

from ampdoctor.hardware.devices import capability_of, supports
from ampdoctor.record.profile import Device


@pytest.mark.parametrize(
    ("name", "fp16", "bf16"),
    [
        ("GeForce GTX 1070", False, False),
        ("Tesla P100-PCIE-16GB", True, False),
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
