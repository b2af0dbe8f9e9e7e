"""Environment variables that the script, or what starts it, sets for itself."""

import sys

import pytest
from conftest import DATA, MODEL

from ampdoctor.diagnosis.judge import judge
from ampdoctor.edits.settings import Editor
from ampdoctor.measure import stats
from ampdoctor.measure.timings import Timing
from ampdoctor.process.pool import Options, ProcessPool
from ampdoctor.process.target import target_of
from ampdoctor.record.run import load
from ampdoctor.record.script import Script
from ampdoctor.record.setting import Change, Setting
from ampdoctor.remedies.spec import Workload
from ampdoctor.workflows.run import observe

NAME = "CUDA_LAUNCH_BLOCKING"
HEAD = f"import ctypes, os, time; NAME = {NAME!r}\n"
NATIVE = "is_set = bool(ctypes.CDLL(None).getenv(NAME.encode()))\n"


def test_a_remedy_unsets_what_the_script_sets(project):
    loop = "while True:\n    model(x)\n    time.sleep(0.05 * is_set)\n"
    script = project.write(HEAD, "os.environ[NAME] = os.environ['MY_TOKEN'] = '1'\n", NATIVE, MODEL, loop)
    with ProcessPool(target_of([str(script)]), project.folder.parent, Options(budget=2)) as pool:
        examined = observe(pool)
        written, unset = Timing("written", Setting("fp32")), Timing("unset", Setting("fp32", env={NAME: None}))
        written, unset = examined.timer.compare([written, unset], written, 1).timings
    assert examined.script.sets_variables == {NAME: (str(script), 2)}
    assert stats.mean_ms(unset.blocks) < 50 <= stats.mean_ms(written.blocks)


@pytest.mark.parametrize(
    ("line", "launcher"),
    [
        ("os.environ[NAME] = '1'; os.environ[NAME]", []),
        ("os.environ.setdefault(NAME, '1')", []),
        ("os.putenv(NAME, '1')", []),
        ("", ["env", f"{NAME}=1"]),
    ],
)
def test_a_recipe_keeps_its_variables_unset(project, line, launcher):
    project.write(f'format = 1\nprecision = "bf16"\nunset = ["{NAME}"]\n', name="r.toml")
    other = "os.environ['OTHER'] = '1'\nprint(is_set, bool(ctypes.CDLL(None).getenv(b'OTHER')))"
    project.write(HEAD, f"{line}\n", NATIVE, other)
    assert project.call("apply", "r.toml", "--", *launcher, sys.executable, "train.py").out == "False True\n"


@pytest.mark.parametrize("name", [NAME, "TORCH_CUDNN_V8_API_DISABLED"])
def test_the_advice_names_the_line_that_sets_the_variable(name):
    record = load(DATA / "records/conv_bf16.json")
    record.environment.variables[name] = "1"
    record.script.sets_variables = {name: ("/project/train.py", 3)}
    judge(record)
    assert any(f"stop setting {name} at train.py:3" in finding.advice for finding in record.findings)


def test_a_patch_leaves_out_a_variable_that_the_script_sets_again():
    editor = Editor(b"import torch\n", Script(sets_variables={NAME: ("train.py", 3)}), Workload(), "cuda")
    assert not editor.add(Change(env={NAME: None}))
    assert editor.edited() == b"import torch\n"
