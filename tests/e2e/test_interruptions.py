"""Ctrl-C, SIGTERM and SIGKILL, at any moment."""

import signal
import time
from types import SimpleNamespace

import pytest
from conftest import GRADIENTS, MODEL, QUICK, wait_for

from ampdoctor import interrupts
from ampdoctor.probe import wire
from ampdoctor.process import launch
from ampdoctor.process.device_lock import DeviceLock
from ampdoctor.process.sandbox.sandbox import Sandbox
from ampdoctor.process.target import target_of
from ampdoctor.record.setting import Setting

# Runs ampdoctor, and signals it from within at the first `moment` once the function `after` has been called.
SIGNALLED = """
import signal, sys
from ampdoctor.cli import main

def send(*_): signal.raise_signal(signal.SIGTERM)
class Finalizer: __del__ = send

armed = False
def watch(frame, event, called):
    global armed
    name = frame.f_code.co_name
    armed = armed or name == {after!r}
    if armed and ({moment}):
        sys.setprofile(None)
        {how}()
sys.setprofile(watch)
main()
"""
WITH_A_DAEMON = """
import subprocess, time
subprocess.Popen(["sleep", "999"], start_new_session=True)
while True:
    train()
    time.sleep(0.15 * torch.autograd._profiler_enabled())  # long enough for ampdoctor to poll the process
"""


def signalled(project, *args, after, moment="True", how="send"):
    record = project.home.with_name("r.json")
    entry = ["-c", SIGNALLED.format(after=after, moment=moment, how=how)]
    result = project.finish(project.start(*args, "--json", record, "train.py", entry=entry), 130, record, timeout=90)
    assert not project.processes()
    assert "Traceback" not in result.err
    return result


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interruption_ends_every_child_and_keeps_the_timings(project, tmp_path, number):
    project.write(
        GRADIENTS,
        """
        import subprocess, time
        subprocess.Popen(["sleep", "999"], start_new_session=True)
        while not torch.autograd._profiler_enabled(): train()
        print("timing is over"); time.sleep(999)
        """,
    )
    process = project.start("run", *QUICK, "--json", tmp_path / "r.json", "train.py")
    wait_for(lambda: any("timing is over" in log.read_text() for log in project.home.glob("runs/*/script.log")))
    for _ in range(3):
        process.send_signal(number)
        time.sleep(0.01)
    result = project.finish(process, 130, tmp_path / "r.json", timeout=60)
    assert result.variant("bf16")["step_ms"] > 0
    assert not project.processes()


def test_the_job_ends_when_ampdoctor_is_killed(project):
    project.write(GRADIENTS, "for step in range(10**9):\n    train()\n    step == 9 and print('running')")
    process = project.start("run", "train.py")
    wait_for(lambda: any("running" in log.read_text() for log in project.home.glob("runs/*/script.log")))
    process.kill()
    process.communicate()
    wait_for(lambda: not project.processes())
    assert not project.processes()


@pytest.mark.parametrize(
    "when",
    [
        pytest.param(
            {"after": "profile_ranks", "moment": "event == 'c_return' and 'poll' in name and 'acquire' in str(called)"},
            id="while Popen holds its lock",
        ),
        pytest.param({"after": "profile_ranks", "how": "Finalizer"}, id="where Python drops exceptions"),
        pytest.param({"after": "_end_job"}, id="while the job is being ended"),
        pytest.param({"after": "save"}, id="while the record is being saved"),
    ],
)
def test_a_signal_at_an_awkward_moment(project, when):
    project.write(GRADIENTS, WITH_A_DAEMON)
    assert signalled(project, "run", *QUICK, **when).variant("bf16")["step_ms"] > 0


def test_a_signal_as_the_script_starts(project):
    project.write("import time; time.sleep(999)")
    result = signalled(project, "run", after="_execute_child", moment="event == 'return' and name == '_execute_child'")
    assert result.record["interrupted"]


def test_a_signal_while_waiting_for_another_run(project, monkeypatch):
    monkeypatch.setenv("AMPDOCTOR_HOME", str(project.home))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.home.mkdir()
    project.write(GRADIENTS, "while True: train()")
    with DeviceLock().take():
        assert signalled(project, "run", after="_try_lock").record["interrupted"]


@pytest.mark.parametrize(("deferred", "raised"), [(False, [0, 11]), (True, [11])])
def test_repeated_signals_are_obeyed_only_after_a_grace(monkeypatch, deferred, raised):
    monkeypatch.setattr(interrupts, "_is_deferred", deferred)
    monkeypatch.setattr(interrupts, "_asked_at", None)
    seen = []
    for now in (0, 1, 9, 11):
        monkeypatch.setattr(interrupts, "time", SimpleNamespace(monotonic=lambda now=now: now))
        try:
            interrupts._on_signal()
        except KeyboardInterrupt:
            seen.append(now)
    assert seen == raised


def test_a_process_that_outlives_sigkill_is_given_up_on(tmp_path, monkeypatch):
    target = target_of(["--", "sleep", "20"], None)
    sandbox = Sandbox(tmp_path, target.command, with_network=False, is_wanted=True)
    started = launch.Launch(target, tmp_path, launch.Room(), sandbox, wire.Measuring(), Setting())
    supervisor = started._process
    supervisor.send_signal(signal.SIGSTOP)  # as if it waited for a process that is stuck in a driver
    monkeypatch.setattr(launch, "_EXITING_S", 0.1)
    started.close()
    assert supervisor.poll() is None
    assert not started.folder.exists()
    supervisor.send_signal(signal.SIGCONT)
    sandbox.close()
    assert supervisor.wait() is not None


def test_a_signal_while_the_patch_is_tried_keeps_the_recipe_and_the_record(project):
    project.write(
        MODEL,
        """
        import time
        model[0].register_forward_hook(lambda *args: time.sleep(0.01 * (args[2].dtype != torch.float32)))
        while True:
            with torch.autocast("cpu", torch.bfloat16):
                model(x)
        """,
    )
    result = signalled(project, "tune", "--budget", "6", "--patch", "fix.diff", after="write_patch")
    assert result.record["recipe"]["speedup"] > 1
    assert "interrupted" in result.record["recipe"]["patch"]
    assert sorted(project.files()) == ["ampdoctor.toml", "train.py"]
