"""Two runs on one device take turns."""

import os
import time
from types import SimpleNamespace

import pytest
from conftest import GRADIENTS, QUICK

from ampdoctor.measure.stepper import Stepper
from ampdoctor.measure.timings import Timing
from ampdoctor.process.device_lock import DeviceLock
from ampdoctor.process.workspace import home
from ampdoctor.record.profile import Device
from ampdoctor.record.script import Script
from ampdoctor.record.setting import Setting, use


@pytest.fixture(autouse=True)
def existing_home(own_home):
    home().mkdir()


def has_to_wait():
    turns = DeviceLock(longest_wait_s=0.01)
    with turns.take():
        return turns.gave_up


def test_a_turn_holds_up_the_same_device_only_and_not_for_ever(monkeypatch):
    with DeviceLock().take():
        assert has_to_wait()
        with monkeypatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", "5")
            assert not has_to_wait()
    assert not has_to_wait()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_worker_does_not_keep_the_turn():
    reader, writer = os.pipe()
    with DeviceLock().take():
        if not (child := os.fork()):
            os.read(reader, 1)
            os._exit(0)
    waits = has_to_wait()
    os.write(writer, b".")
    os.waitpid(child, 0)
    assert not waits


def test_a_run_takes_no_steps_during_another_runs_turn(project, monkeypatch, tmp_path):
    project.env["AMPDOCTOR_HOME"] = str(home())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.write(GRADIENTS, "while True: print('step'); train()")

    def steps():
        return sum(log.read_text().count("step") for log in home().glob("runs/*/script.log"))

    with DeviceLock().take():
        process = project.start("run", *QUICK, "train.py")
        while not steps() and process.poll() is None:
            time.sleep(0.1)
        time.sleep(2)
        before = steps()
    project.finish(process)
    assert before < 10 < steps()


@pytest.mark.parametrize(("mode", "holds_the_turn"), [("default", False), ("max-autotune-no-cudagraphs", True)])
def test_compiling_holds_the_turn_only_if_it_times_kernels(mode, holds_the_turn):
    stepper = Stepper(SimpleNamespace(lock=DeviceLock()), Device("cuda"), Script())
    with stepper.lock_for(Timing("", Setting().changed(use("compile", mode=mode)))):
        assert has_to_wait() == holds_the_turn
