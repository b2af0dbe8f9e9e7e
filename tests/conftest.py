import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings
from packaging.version import Version

os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # the C++ compiler takes far longer over vectorised kernels
_UNTIMED = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("seeded", derandomize=True, max_examples=60, database=None, **_UNTIMED)
settings.load_profile("seeded")

# Earlier releases cannot be traced safely, or lack fp16 autocast and FSDP on the CPU. Today's trainers need one too.
IS_RECENT = Version(version("torch")) >= Version("2.7")
recent = pytest.mark.skipif(not IS_RECENT, reason="needs torch 2.7")
ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
MODEL = """\
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
x, y = torch.randn(16, 32), torch.randint(4, (16,))
"""
TRAINING = (
    MODEL
    + """\
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train():
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss
"""
)
# Making an optimizer imports dynamo, which takes as long as importing torch. Tests that need none use this.
GRADIENTS = re.sub(r".*optimizer.*\n", "", TRAINING)
_FORBID = [sys.executable, str(Path(__file__).with_name("forbid.py"))]
# Ways to start ampdoctor so that it finds another kind of machine.
WAYS = {
    "as it is": [],
    "unprivileged": ["unshare", "--map-user=1000", "--map-group=1000"],
    "landlock": [*_FORBID, "namespaces"],
    "no sandbox": [*_FORBID, "namespaces,landlock"],
}
NAMESPACES, KERNEL = list(WAYS)[:2], list(WAYS)[:3]
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1
QUICK = ("--budget", "1", "--no-prove")


def pytest_collection_modifyitems(items):
    import torch

    torch.set_num_threads(1)  # beside another worker, tiny operators spend their time waiting for a second thread

    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def obey_permissions():
    """Root writes anywhere, unless it gives up CAP_DAC_OVERRIDE."""
    ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@dataclass
class Result:
    code: int
    out: str
    err: str
    record: dict | None

    @property
    def rules(self):
        return [finding["rule"] for finding in self.record["findings"]]

    def variant(self, name):
        return next(variant for variant in self.record["variants"] if variant["name"] == name)

    def finding(self, rule):
        return next(finding for finding in self.record["findings"] if finding["rule"] == rule)


class Project:
    """A user's folder, in which the real command runs."""

    def __init__(self, root, on_gpu):
        self.folder, self.home = root / "my próject", root / "home"
        self.folder.mkdir()
        self.prefix = []  # what starts ampdoctor
        self.env = os.environ | {"AMPDOCTOR_HOME": str(self.home), "OMP_NUM_THREADS": "1"}
        # Huge pages spare each start of a script many page faults, which are slow in a virtual machine.
        self.env["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        self.env |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}

    def write(self, *parts, name="train.py"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(map(textwrap.dedent, parts)))
        return path

    def start(self, *args, entry=("-m", "ampdoctor"), **options):
        command = [*self.prefix, sys.executable, "-X", "faulthandler", *entry, *map(str, args)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=self.env, **pipes, **options)

    def finish(self, process, code=0, record=None, timeout=400):
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGABRT)  # faulthandler then prints where it hung
            out, err = process.communicate()
        logs = "".join(log.read_text()[-3000:] for log in self.home.rglob("script.log"))
        assert process.returncode == code, f"{out}\n{err}\n{logs}"
        assert 'ampdoctor/cli/__init__.py", line' not in err, err
        return Result(code, out, err, json.loads(record.read_text()) if record and record.exists() else None)

    def call(self, command, *args, code=0):
        record = self.home.with_name("record.json")
        record.unlink(missing_ok=True)
        saving = ["--json", record] if command in ("run", "tune", "trace", "check", "compare", "demo") else []
        result = self.finish(self.start(command, *saving, *args), code, record)
        assert not self.processes()
        return result

    def run(self, *parts, options=QUICK, code=0):
        self.write(*parts)
        return self.call("run", *options, "train.py", code=code)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            try:
                if process.environ().get("AMPDOCTOR_HOME") == str(self.home) and process.status() != "zombie":
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def files(self):
        return {
            str(path.relative_to(self.folder)): path.is_file() and path.read_bytes() for path in self.folder.rglob("*")
        }


@pytest.fixture
def project(tmp_path, request):
    return Project(tmp_path, request.node.get_closest_marker("gpu") is not None)


@pytest.fixture
def way(project, request):
    project.prefix = WAYS[request.param]
    return request.param


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    """The probe looks less closely at a process that has compiled, which an earlier test may have done."""
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        dynamo.counters.clear()
    if compat := sys.modules.get("ampdoctor.probe.torch.compat"):
        compat._out_of_use = 0


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("AMPDOCTOR_HOME", str(tmp_path / "own-home"))
