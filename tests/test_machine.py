"""check, compare, repro and the gates."""

import json
import subprocess
import sys

import pytest
from conftest import DATA, GRADIENTS, QUICK

from ampdoctor.diagnosis.difference import compare_records
from ampdoctor.diagnosis.files import diagnose_files
from ampdoctor.diagnosis.gates import enforce
from ampdoctor.errors import BadInput, GateFailed
from ampdoctor.hardware import capability_of, supports
from ampdoctor.machine.collect_env import judge_paste
from ampdoctor.machine.repro import repro_of
from ampdoctor.record.profile import Device
from ampdoctor.record.run import load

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


def test_check_measures_this_machine_and_keeps_its_rates(project):
    record = project.call("check").record
    assert {rate["operation"] for rate in record["rates"] if rate["dtype"] == "bf16"} == {
        *("matmul", "conv2d", "conv3d", "depthwise", "attention", "rnn", "scatter")
    }
    (cached,) = (project.home / "rates").iterdir()
    assert json.loads(cached.read_text())["fp32"] == pytest.approx(record["rates"][0]["rate"] / 1000)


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


@pytest.mark.slow
def test_run_compares_a_variable_and_records_no_secret(project):
    project.env["SECRET_TOKEN"] = "hunter2"
    project.write(
        GRADIENTS,
        "import os, time\nwhile True:\n    train()\n    time.sleep(0.02 * ('MIOPEN_FIND_MODE' in os.environ))",
    )
    result = project.call("run", "--budget", "5", "--env", "MIOPEN_FIND_MODE=FAST", "train.py")
    assert [change["name"] for change in result.record["difference"]["environment"]] == ["MIOPEN_FIND_MODE"]
    assert result.record["difference"]["variants"][0]["comparison"]["verdict"] == "slower"
    assert not any("hunter2" in path.read_text() for path in project.home.rglob("record.json"))


def test_a_failed_gate_exits_with_1(project):
    assert (
        "--fail-under"
        in project.run(GRADIENTS, "while True: train()", options=["--fail-under", "50", *QUICK], code=1).err
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("conv_bf16", "[20, 16, 500, 1000]"),
        ("small_gpt", "50257"),
        ("graph_messages", "scatter_add(0, index, source)"),
        ("speech_convs", "convolution_backward"),
        ("upsampling_in_half", "upsample_bilinear2d_backward"),
        ("wide_decoder", "stored in half"),
        ("resnet50_fp32", "channels_last"),
    ],
)
def test_repro_scripts_are_short_and_their_operator_runs(name, words):
    import torch

    source = repro_of(diagnose_files([DATA / "h100" / f"{name}.{form}.json.gz" for form in ("fp32", "half")])).source
    assert words in source
    assert len(source.splitlines()) <= 50
    scope = {}
    exec(source.replace("device = 'cuda'", "device = 'cpu'").partition("\nsynchronize =")[0], scope)
    with torch._subclasses.FakeTensorMode():
        assert scope["make"](torch.bfloat16)() is not None


def test_repro_refuses_what_no_operator_shows(project):
    assert "single operator" in project.call("repro", DATA / "h100/batches_on_the_host.half.json.gz", code=2).err
    assert project.files() == {}


def test_a_comparison_follows_a_script_from_evaluation_into_training_and_can_pass_a_gate(project):
    project.write(
        GRADIENTS,
        """
        import time
        with torch.no_grad():
            for _ in range(300): model(x)
        while True:
            train(); time.sleep(0.01)
        """,
    )
    result = project.call("run", *QUICK, "--env", "UNUSED=1", "--fail-under", "0", "train.py")
    timing = result.record["difference"]["variants"][0]
    assert min(timing["first_ms"], timing["second_ms"]) >= 10


def test_a_model_on_the_second_gpu_is_timed_there(project):
    script = project.write(
        """
        import torch
        from ampdoctor.probe import job, timing

        class OnSecondGpu(torch.nn.Parameter):
            device = torch.device("cuda:1")

        for name in ("synchronize", "memory_allocated", "reset_peak_memory_stats", "max_memory_allocated"):
            setattr(torch.cuda, name, lambda index=0, name=name: print(name, index) or 0)
        model = torch.nn.Linear(2, 2, bias=False)
        model.weight = OnSecondGpu(model.weight.data)
        running = job.Job(job.Listener(), measuring=True)
        for _ in range(2):
            running.call_model(model, lambda x: x, (torch.ones(2),), {})
        list(timing.Meter(running).time_block(2))
        """
    )
    output = subprocess.run([sys.executable, script], check=True, capture_output=True, text=True).stdout
    assert set(output.splitlines()) == {
        "synchronize 1",
        "memory_allocated 1",
        "reset_peak_memory_stats 1",
        "max_memory_allocated 1",
    }
