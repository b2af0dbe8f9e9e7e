"""Wrong calls, failing scripts and interruptions."""

import json
import signal
import subprocess
import sys
import time

import pytest
from conftest import QUICK, TRAINING


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent.py"], "no script 'absent.py'"),
        ([], "Nothing to run"),
        (["--", "no-such-launcher"], "no command"),
        (["-m", "no_such_module"], "No module named"),
        (["--python", "no-such-python", "-m", "x"], "no interpreter"),
        (["--", sys.executable, "-I", "-c", "pass"], "could attach to"),
        (["--html", "absent/page.html", "-m", "x"], "Cannot write"),
    ],
)
def test_wrong_calls(project, args, message):
    assert message in project.call("run", *args, code=2).err


def test_interpreter_without_torch(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    assert "has no torch" in project.run(TRAINING, options=["--python", tmp_path / "bare"], code=2).err


@pytest.mark.parametrize(
    ("script", "code", "message"),
    [
        (TRAINING + "model(torch.ones(3))", 3, "shapes cannot be multiplied"),
        (TRAINING + "for step in range(99):\n    train()\n    1 / (step - 3)", 3, "ZeroDivisionError"),
        ("name = input()", 3, "standard input"),
        ("import os; os.kill(os.getpid(), 9)", 3, "signal 9"),
        ("print('no torch here')", 2, "without importing torch"),
        (TRAINING + "train()", 2, "at least 3 steps"),
    ],
)
def test_failing_scripts(project, script, code, message):
    error = project.run(script, code=code).err
    assert message in error
    assert "/probe/" not in error


def test_a_hang_shows_where(project):
    error = project.run(
        "import time\ndef download(): time.sleep(999)\ndownload()", options=["--timeout", "2"], code=3
    ).err
    assert "line 2 in download" in error


@pytest.mark.parametrize("form", [["tool/main.py"], ["-m", "tool.main"], ["--", sys.executable, "tool/main.py"]])
def test_the_script_sees_what_it_would_under_plain_python(project, form):
    project.write("import builtins; builtins.customised = True", name="site/sitecustomize.py")
    project.env["PYTHONPATH"] = str(project.folder / "site")
    project.write(
        "import sys; print(sys.argv, sys.path, __name__, __file__, __package__, customised, 'torch' in "
        "sys.modules); sys.exit(7)",
        name="tool/main.py",
    )
    arguments = ["--budget", "a b", "--help", "--", "-m"]
    command = form[1:] if form[0] == "--" else [sys.executable, *form]
    plain = subprocess.run([*command, *arguments], cwd=project.folder, env=project.env, capture_output=True, text=True)
    assert plain.returncode == 7
    assert plain.stdout in project.call("run", *form, *arguments, code=3).err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interruption_ends_every_child_and_keeps_the_timings(project, tmp_path, number):
    project.write(
        TRAINING,
        """
        import subprocess, time
        subprocess.Popen(["sleep", "999"], start_new_session=True)
        while not torch.autograd._profiler_enabled(): train()
        print("timing is over"); time.sleep(999)
        """,
    )
    process = project.start("run", *QUICK, "--json", tmp_path / "r.json", "train.py")
    wait_for(lambda: any("timing is over" in log.read_text() for log in project.home.rglob("script.log")))
    for _ in range(3):
        process.send_signal(number)
        time.sleep(0.01)
    result = project.finish(process, 130, tmp_path / "r.json")
    assert result.variant("bf16")["step_ms"] > 0
    assert not project.processes()


def test_the_job_ends_when_ampdoctor_is_killed(project):
    project.write(TRAINING, "for step in range(10**9):\n    train()\n    step == 9 and print('running')")
    process = project.start("run", "train.py")
    wait_for(lambda: any("running" in log.read_text() for log in project.home.rglob("script.log")))
    process.kill()
    process.communicate()
    wait_for(lambda: not project.processes())
    assert not project.processes()


@pytest.mark.parametrize(("fault", "error"), [("os.kill(os.getpid(), 9)", "signal 9"), ("time.sleep(999)", "hung")])
def test_a_variant_that_dies_or_hangs(project, fault, error):
    result = project.run(
        TRAINING,
        f"""
        import os, time
        model[0].register_forward_hook(lambda *args: {fault} if args[2].dtype == torch.float16 else None)
        while True: train()
        """,
        options=["--timeout", "15", *QUICK],
    )
    assert error in result.variant("fp16")["error"]
    assert result.variant("bf16")["step_ms"] > 0


def test_two_runs_at_once_with_an_unwritable_home_and_a_full_disk(project, tmp_path):
    project.write(TRAINING, "while True: train()")
    project.home.write_text("a file, where the folder should be")
    project.env |= {"TMPDIR": str(tmp_path), "NO_COLOR": "1"}
    first = project.start("run", *QUICK, "--json", tmp_path / "r.json", "train.py")
    second = project.start("run", *QUICK, "--json", "/dev/full", "train.py")
    assert "\x1b" not in project.finish(first).out
    full = project.finish(second, 2)
    assert "No space left" in full.err
    assert "fp32" in full.out
    assert json.loads((tmp_path / "r.json").read_text())["format"] == 1
    assert len(list(tmp_path.glob("ampdoctor-*/record.json"))) == 2
