"""Wrong calls, failing scripts, and folders that cannot be written."""

import json
import subprocess
import sys

import pytest
from conftest import GRADIENTS, IS_RECENT, MODEL, QUICK, recent


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent.py"], "no script 'absent.py'"),
        ([], "Nothing to run"),
        (["--", "no-such-launcher"], "no command"),
        (["-m", "no_such_module"], "No module named"),
        (["--python", "no-such-python", "-m", "x"], "no interpreter"),
        (["--", sys.executable, "-S", "-c", "pass"], "could attach to"),
        (["--html", "absent/page.html", "-m", "x"], "Cannot write"),
    ],
)
def test_wrong_calls(project, args, message):
    assert message in project.call("run", *args, code=2).err


def test_interpreter_without_torch(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    assert "has no torch" in project.run(GRADIENTS, options=["--python", tmp_path / "bare"], code=2).err


@pytest.mark.parametrize(
    ("script", "code", "message"),
    [
        (GRADIENTS + "model(torch.ones(3))", 3, "shapes cannot be multiplied"),
        (GRADIENTS + "for step in range(99):\n    train()\n    1 / (step - 3)", 3, "ZeroDivisionError"),
        ("name = input()", 3, "standard input"),
        ("import os; os.kill(os.getpid(), 9)", 3, "signal 9"),
        ("print('no torch here')", 2, "give that to `ampdoctor trace`"),
        (GRADIENTS + "train()", 2, "at least 3 steps"),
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


@pytest.mark.parametrize(
    ("fault", "error"),
    [("os.kill(os.getpid(), 9)", "signal 9"), ("any(iter(int, 1))", "stopped, since a step took over")],
)
@recent
def test_a_variant_that_dies_or_hangs(project, fault, error):
    result = project.run(
        GRADIENTS,
        f"""
        import os, time
        model[0].register_forward_hook(lambda *args: {fault} if args[2].dtype == torch.float16 else None)
        while True: train()
        """,
    )
    assert error in result.variant("fp16")["error"]
    assert result.variant("bf16")["step_ms"] > 0


# After a CUDA error every later call in that process fails too, whatever its precision.
STICKY_ERROR = """
failed = []
def fail(module, inputs, output):
    failed.extend([1] * (output.dtype == torch.float16))
    if failed: raise RuntimeError("CUDA error: device-side assert triggered")
"""
REAL_CUDA_ERROR = """
model.cuda(); x = x.cuda()
def fail(module, inputs, output):
    x[torch.tensor([10**6 * (output.dtype == torch.float16)], device="cuda")].sum().item()
"""


@pytest.mark.parametrize(
    "fault",
    [pytest.param(STICKY_ERROR, id="imitated"), pytest.param(REAL_CUDA_ERROR, id="real", marks=pytest.mark.gpu)],
)
@recent
def test_a_cuda_error_in_one_variant_of_a_script_that_catches_errors(project, fault):
    result = project.run(
        MODEL,
        fault,
        """
        model[0].register_forward_hook(fail)
        while True:
            try: model(x)
            except RuntimeError: pass
        """,
    )
    assert "CUDA error" in result.variant("fp16")["error"]
    assert [result.variant(name)["ran_in"] for name in ("fp32", "bf16")] == ["fp32", "bf16"]


@pytest.mark.parametrize("fault", ["raise MemoryError", pytest.param("time.sleep(999)")])
def test_a_script_that_fails_midway_in_any_precision_keeps_what_was_measured(project, fault):
    result = project.run(
        GRADIENTS,
        f"""
        import os, time
        dtypes = []
        model[0].register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
        # A fault just after a switch would be put down to what the other precision left behind.
        while len(dtypes) < 30 or dtypes[-1] != dtypes[-2]:
            train(); time.sleep(0.01)
        {fault}
        """,
        options=["--timeout", "12", *QUICK],
    )
    assert all(result.variant(name)["step_ms"] > 0 for name in ("fp32", "bf16", *["fp16"] * IS_RECENT))
    # A hang may fall within a timed block or within the profile.
    assert any(note["topic"] == "crash" or "profiled: it hung" in note["text"] for note in result.record["notes"])
    assert project.call("report").out.startswith(result.record["verdict"])


def test_a_trace_that_cannot_be_written_costs_only_the_causes(project):
    result = project.run(
        GRADIENTS, "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\nwhile True: train()"
    )
    assert result.variant("bf16")["step_ms"] > 0
    assert "bf16 could not be profiled" in result.out
    assert "no cause was looked for" in result.record["verdict"]


def test_two_runs_at_once_with_an_unwritable_home_and_a_full_disk(project, tmp_path):
    project.write(GRADIENTS, "while True: train()")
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
