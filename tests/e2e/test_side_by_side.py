import os
import sys

import psutil
import pytest
from conftest import GRADIENTS

from ampdoctor.probe import wire
from ampdoctor.process import spares
from ampdoctor.process.configuration import Configuration
from ampdoctor.process.pool import Options, ProcessPool
from ampdoctor.process.room import Room
from ampdoctor.process.target import Target
from ampdoctor.record.setting import Setting

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")

# Two copies that shared their files or ports would fail.
ALONE = """\
import os, socket, time
port = socket.create_server(("127.0.0.1", 29777))
os.close(os.open("train.lock", os.O_CREAT | os.O_EXCL))
if not os.path.exists("prepared.bin"):
    print("preparing")
    open("prepared.bin", "w").close()
print("began")
"""
LOOP = "for _ in range(10**6):\n    train()\n"


def logs_of(project):
    return {path.name: path.read_text() for path in project.home.rglob("*.log")}


def test_twin_runs_start_together_each_with_its_own_files_and_ports(project):
    result = project.run(ALONE, GRADIENTS, LOOP, options=("--budget", "1"))
    logs = logs_of(project)
    assert logs.keys() == {"script.log", "progress.log"}
    assert "times side by side" in logs["progress.log"] and "for a twin run" not in logs["progress.log"]
    assert logs["script.log"].count("preparing") == 1 and logs["script.log"].count("began") >= 3
    assert result.record["numbers"]["twin"]["passed"]
    assert [path.name for path in project.folder.iterdir()] == ["train.py"]


def test_a_job_with_the_network_is_started_once_at_a_time(project):
    result = project.run(ALONE, GRADIENTS, LOOP, options=("--budget", "1", "--network"))
    assert "side by side" not in logs_of(project)["progress.log"] and result.record["numbers"]["twin"]["passed"]


def test_a_start_that_fails_beside_others_is_made_again_alone(project):
    refuses = 'import os\nassert "beside-" not in open("/proc/self/mountinfo").read()\n'
    result = project.run(refuses, GRADIENTS, LOOP, options=("--budget", "1"))
    progress = logs_of(project)["progress.log"]
    assert "side by side" in progress and "for a twin run" in progress and result.record["numbers"]["twin"]["passed"]


def test_a_process_that_waits_for_its_turn_is_stopped_and_one_that_hangs_is_dropped(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(spares, "_LEAST_WAIT_S", 5)
    monkeypatch.setattr(Room, "copies", lambda _: 3)
    first, second, third = (Configuration(name, Setting(args=[name])) for name in ("first", "second", "hangs"))
    hanging = 'import sys, time\ntime.sleep(10**4 * ("hangs" in sys.argv))\n'

    def stopped():
        return [each.cmdline()[-1] for each in psutil.Process().children(True) if each.status() == "stopped"]

    target = Target([sys.executable, str(project.write(hanging, GRADIENTS, LOOP))], [])
    with ProcessPool(target, project.home.parent, Options(timeout=10**4)) as pool:
        pool.observe()
        pool.expect([first, second, third])
        pool.request(first, wire.Observe(1), 60)
        assert "second" in stopped() and "first" not in stopped()
        assert pool.request(second, wire.TimeBlock(2), 60)[0].seconds > 0 and not stopped()
