"""The probe's core serves a framework that it has never heard of."""

import shutil

from conftest import QUICK, ROOT

ENTRY = """
import json, os
from .. import wire
from ..core.adapter import Adapter, pass_steps
from ..core.device import Device, describe_cpu
from ..core.loop import CallPrecision
from ..core.user_timers import Markers
import toy

class ToyAdapter(Adapter):
    def __init__(self, measuring, surroundings):
        super().__init__("toy", measuring, surroundings, Markers())
        self.setting, run = wire.Setting(), toy.run
        def watched(dtype):
            if self.loop.model_called(1, ("toy", 1), False, False):
                self.boundary()
            self.loop.call_begins()
            self.user_timers.model_called()
            run(dtype if self.setting.precision == "as-written" else self.setting.precision)
            self.loop.note_precision(CallPrecision("fp32", None, None, (False, False)))
        toy.run = watched
    def device(self): return Device()
    def switch(self, setting): self.setting = setting
    def script(self): return wire.Script(models=["toy"])
    def environment(self): return wire.Environment(describe_cpu(1), describe_cpu(1), False, "", {}, {}, {})
    def time_block(self, order):
        yield from pass_steps(order.settle)
        return (yield from self.timer.time_block(order.steps))
    def check_finite(self, order):
        yield
        return wire.Finiteness(True)
    def profile(self, order):
        yield from pass_steps(order.length)
        return wire.Trace(os.devnull, False, 0)
    def find_holders(self, order):
        yield from pass_steps(order.length)
        return wire.Holders([])
    def find_obstacles(self, order):
        yield from ()
        return wire.Obstacles()
    def follow_twin(self, order): raise NotImplementedError
    def forget(self, order): raise NotImplementedError

attach = ToyAdapter
"""


def test_one_folder_adds_a_framework(project, tmp_path):
    package = shutil.copytree(ROOT / "src/ampdoctor", tmp_path / "copy/ampdoctor")
    (package / "probe/toy").mkdir()
    (package / "probe/toy/entry.py").write_text(ENTRY)
    start = package / "probe/start.py"
    start.write_text(start.read_text().replace("FRAMEWORKS = (", 'FRAMEWORKS = ("toy", '))
    project.env["PYTHONPATH"] = str(package.parent)
    project.write("import time\ndef run(dtype): time.sleep(0.002 if dtype == 'bf16' else 0.02)", name="toy.py")
    result = project.run("import sys, toy\nwhile 'torch' not in sys.modules: toy.run('fp32')", options=QUICK)
    assert result.variant("bf16")["versus_fp32"]["speedup"] > 2
