"""check, compare, repro and the gates."""

import json

import pytest
from conftest import GRADIENTS, QUICK


def test_check_measures_this_machine_and_keeps_its_rates(project):
    record = project.call("check").record
    assert {rate["operation"] for rate in record["rates"] if rate["dtype"] == "bf16"} == {
        *("matmul", "conv2d", "conv3d", "depthwise", "attention", "rnn", "scatter")
    }
    (cached,) = (project.home / "rates").iterdir()
    assert json.loads(cached.read_text())["fp32"] == pytest.approx(record["rates"][0]["rate"] / 1000)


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
