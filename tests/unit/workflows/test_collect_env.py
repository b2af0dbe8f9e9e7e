import pytest
from conftest import DATA

from ampdoctor.errors import BadInput
from ampdoctor.workflows.check.collect_env import judge_paste

PASTE = (DATA / "collect_env.txt").read_text()


def judged(tmp_path, text):
    (tmp_path / "env.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return judge_paste(tmp_path / "env.txt")


def defects(record):
    return " ".join(note.text for note in record.notes if note.topic == "known-defect")


@pytest.mark.parametrize(
    "text",
    [
        PASTE,
        PASTE.replace("\n", "\r\n").encode("utf-16"),
        PASTE.replace("\n", " "),
        "Hi all,\n```\n" + "".join(f"> {line}\n" for line in PASTE.splitlines()) + "```",
        PASTE[: PASTE.index("Nvidia driver")],
        PASTE.replace("\nGPU 0:", "GPU 0:").replace("PyTorch version:", "**PyTorch version:**"),
    ],
)
def test_a_paste(tmp_path, text):
    record = judged(tmp_path, text)
    assert record.verdict == "The NVIDIA A100-SXM4-40GB has fast arithmetic for fp16 and bf16. 2 known defects apply."
    assert "v8 API" in defects(record)
    assert "CUDA 11.3" in defects(record)
    assert record.findings == []


@pytest.mark.parametrize(
    ("torch", "cudnn", "affected"),
    [("2.8.0", "9.10.2", False), ("2.9.0", "9.15.1", True), ("2.9.1", "9.10.2", True), ("2.9.1", "9.15.1", False)],
)
def test_defects_follow_versions(tmp_path, torch, cudnn, affected):
    text = (
        PASTE.replace("1.11.0", torch).replace("PyTorch: 11.3", "PyTorch: 12.8")
        + f"[pip3] nvidia-cudnn-cu12=={cudnn}\n"
    )
    assert ("Conv3d" in defects(judged(tmp_path, text))) == affected


def test_pastes_of_other_machines(tmp_path):
    assert (
        judged(tmp_path, PASTE.replace("NVIDIA A100-SXM4-40GB", "Tesla T4")).findings[0].rule == "no-hardware-support"
    )
    assert judged(tmp_path, PASTE.replace("available: True", "available: False")).findings[0].rule == "wrong-device"
    unknown = judged(tmp_path, PASTE.replace("A100-SXM4-40GB", "Z9000"))
    assert "unknown" in unknown.verdict
    assert unknown.findings == []
    with pytest.raises(BadInput, match="not the output of collect_env"):
        judged(tmp_path, "hello")


@pytest.mark.parametrize(
    ("gpus", "verdict"),
    [
        ("GPU 0: NVIDIA A100-SXM4-80GB" + 7 * "\n  MIG 1g.10gb     Device  0:", "A100-SXM4-80GB has fast arithmetic"),
        ("GPU 0: NVIDIA T400 4GB\nGPU 1: NVIDIA A100-SXM4-80GB", "A100-SXM4-80GB has fast arithmetic"),
        ("Could not collect", "does not name its GPU"),
    ],
)
def test_the_gpu_that_would_be_used_is_judged(tmp_path, gpus, verdict):
    text = f"PyTorch version: 2.9.1\nIs CUDA available: True\nGPU models and configuration: {gpus}\n"
    record = judged(tmp_path, f"{text}Nvidia driver version: 570.1\nFlags: fpu avx2")
    assert verdict in record.verdict
    assert not any("fp32" in finding.advice for finding in record.findings)
