import pytest
from conftest import DATA

from ampdoctor.errors import GateFailed
from ampdoctor.record.run import load
from ampdoctor.workflows.compare import compare_records
from ampdoctor.workflows.gates import enforce


def test_compare_finds_the_variable_and_both_kernels():
    record = compare_records(
        *(load(DATA / "records" / name) for name in ("conv_bf16.unset.json", "conv_bf16.json")), ("a", "b")
    )
    assert "Likeliest cause: TORCH_CUDNN_V8_API_DISABLED, unset against 1" in record.verdict
    assert record.operators[0].kernel == "im2col_kernel"
    assert "bf16" in record.operators[0].baseline_kernel


def test_gates():
    fast, slow = (load(DATA / "records" / name) for name in ("conv_bf16.unset.json", "conv_bf16.json"))
    enforce(fast, 1.05, slow)
    with pytest.raises(GateFailed, match=r"under the 1\.3x required"):
        enforce(slow, 1.3, None)
    with pytest.raises(GateFailed, match="Regression"):
        enforce(slow, None, fast)
    noisy = load(DATA / "records/conv_bf16.json")
    for block in noisy.variant("as-written").blocks:
        block.step_ms *= 1.06
    enforce(noisy, None, slow)
