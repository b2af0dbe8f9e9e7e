"""No process of the job outlives ampdoctor, and the probe reaches the job through its wrappers."""

import sys

import pytest
from conftest import KERNEL, MODEL, wait_for

DAEMON = """
import os, time
if not os.fork():
    os.setsid()
    os.fork() and os._exit(0)
    os.execve("/bin/sleep", ["sleep", "300"], {"AMPDOCTOR_HOME": os.environ["AMPDOCTOR_HOME"]})
open("written", "w").close()
print("started", flush=True)
time.sleep(300)
"""


@pytest.mark.parametrize("way", KERNEL, indirect=True)
def test_nothing_stays_after_a_sigkill(project, way):
    project.write(DAEMON)
    doctor = project.start("run", "train.py")
    wait_for(lambda: any("started" in log.read_text() for log in project.home.glob("runs/*/script.log")))
    wait_for(lambda: any(process.name() == "sleep" for process in project.processes()))
    doctor.kill()
    doctor.communicate()
    wait_for(lambda: not project.processes())
    assert {path.name for path in project.home.glob("runs/*/*")} == {"progress.log", "script.log"}


WRAPPERS = {
    "sh": "PYTHONPATH=. python train.py",
    "bash": f"export PATH={sys.prefix}/bin:$PATH PYTHONPATH=.; python train.py",
}
PRINTS_DTYPE = "model[0].register_forward_hook(lambda *args: print(args[2].dtype)); model(x)"


@pytest.fixture
def job(project):
    project.env["PATH"] = f"{sys.prefix}/bin:{project.env['PATH']}"
    project.write('format = 1\nprecision = "bf16"\n', name="r.toml")
    project.write(MODEL, PRINTS_DTYPE)


@pytest.mark.parametrize("shell", WRAPPERS)
def test_apply_reaches_a_job_whose_wrapper_sets_pythonpath(project, job, shell):
    result = project.finish(project.start("apply", "r.toml", "--", shell, "-c", WRAPPERS[shell]))
    assert (result.out, result.err) == ("torch.bfloat16\n", "")


def test_apply_says_so_where_it_cannot_reach_the_job(project, job):
    result = project.finish(
        project.start("apply", "r.toml", "--", "sh", "-c", f"PYTHONPATH=. {sys.executable} train.py")
    )
    assert (result.out, "ran WITHOUT its recipe" in result.err) == ("torch.float32\n", True)


@pytest.mark.parametrize(
    ("way", "line"),
    [("landlock", WRAPPERS["sh"]), ("unprivileged", f"PYTHONPATH=. {sys.executable} -I train.py")],
    indirect=["way"],
    ids=["by name", "by its full path"],
)
def test_measuring_reaches_a_job_whose_wrapper_sets_pythonpath(project, job, way, line):
    project.write("import sys; print('probe', '_ampdoctor' in sys.modules); sys.exit(9)")
    assert "probe True" in project.call("run", "--", "sh", "-c", line, code=3).err
