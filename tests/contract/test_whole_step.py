"""The whole step as one graph: it acts on ordinary loops, and every loop ends as it does when it runs as written."""

import ast
import pickle
import subprocess
import sys
from pathlib import Path
from textwrap import indent
from types import ModuleType

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import applied

from ampdoctor.remedies.fused_optimizer.recorded import RecordedUpdate
from ampdoctor.remedies.whole_step import marks, reach
from ampdoctor.remedies.whole_step.piece import LastPiece
from ampdoctor.remedies.whole_step.stretches import stretches_in

pytestmark = recent
WHOLE = ["cuda-graphs", "whole-step"]
SCRIPT = """\
import copy, os, random, torch
from torch import nn
from torch.nn import functional as F
with torch.device(device):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))
    other, teacher, data = nn.Linear(3, 1), copy.deepcopy(model).eval(), torch.randn(20, 4, 6)
weights, criterion, kept, gain = [*model.parameters(), *other.parameters()], nn.CrossEntropyLoss(), [], 1.0
optimizer = torch.optim.AdamW(weights, 0.01, eps=1e-3)
schedule, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8), torch.amp.GradScaler(device)
for step, x in enumerate(data):
    y = x[:, :3].argmax(1)
{}
    kept.append(loss.detach())
"""
FORWARD = "output = model(x)\nloss = criterion(output, y) * gain\n"
USUAL = f"optimizer.zero_grad()\n{FORWARD}loss.backward()\noptimizer.step()\n"
LOOPS = {
    "the usual order": USUAL,
    "a late zero_grad": f"x = x.view(4, 6)\n{FORWARD}optimizer.zero_grad()\nloss.backward()\noptimizer.step()",
    "autocast": USUAL.replace(FORWARD, f"with torch.autocast(device, torch.bfloat16):\n{indent(FORWARD, ' ')}"),
    "one statement": "model.zero_grad()\n(model(x) * x[:, :3]).sum().backward()\noptimizer.step()\nloss = x.sum()",
    "accumulation": f"{FORWARD}(loss / 2).backward()\nif step % 2: optimizer.step(); optimizer.zero_grad()",
    "a scaler": USUAL.replace("loss.back", "scaler.scale(loss).back").replace(
        "optimizer.step()", "scaler.step(optimizer)\nscaler.update()"
    ),
    "clipping and a schedule": USUAL.replace("optimizer.step", "nn.utils.clip_grad_norm_(weights, 0.1)\noptimizer.step")
    + "schedule.step()",
    "a teacher": USUAL.replace(
        "loss.back", "with torch.no_grad():\n taught = teacher(x)\nloss += F.mse_loss(output, taught)\nloss.back"
    ),
    "an input with a history": "hidden = other(x[:, :3])\nkept.append(hidden.detach())\n"
    + USUAL.replace("model(x)", "model(x * hidden)"),
    "kept results": USUAL + "kept += [output.detach(), model[0].weight.grad]",
    "a function that logs the loss": f"def log(): kept.append(loss.detach())\n{USUAL}log()",
    "results in an object": "if not step: state, table = type('State', (), {})(), {}\n"
    + "table['output'] = model(x)\nstate.loss = criterion(table['output'], y)\nmodel.zero_grad()\n"
    + "state.loss.backward()\noptimizer.step()\nkept.append(table['output'].detach())\nloss = state.loss",
    "a function": f"def train(x, y):\n{indent(USUAL, ' ')} return loss\nloss = train(x, y)",
}
CHANGES = {
    "a number": "gain = 3.0",
    "the loss's option": "criterion.label_smoothing = 0.3",
    "another loss": "criterion = lambda output, y: output.square().mean()",
    "a frozen layer": "model[0].requires_grad_(False)",
    "eval mode": "model.eval()",
    "new data in a weight": "model[0].weight.data = 2 * model[0].weight.data",
    "a weight's hook": "weights[0].register_hook(lambda gradient: -gradient)",
    "a hook after accumulation": "weights[0].register_post_accumulate_grad_hook(lambda w: kept.append(w.grad.clone()))",
    "an accumulator's hook": "node = weights[0].view(-1).grad_fn.next_functions[0][0]; "
    "node.register_hook(lambda *_: kept.append(x))",
    "a module's hook": "model[0].register_forward_hook(lambda _, __, output: 2 * output)",
    "a module's backward hook": "model[4].register_full_backward_hook(lambda _, given, __: (2 * given[0],))",
    "a smaller batch": "x, y = x[:3], y[:3]",
    "another backward": "patch.setattr(torch.Tensor, 'backward', lambda loss: torch.autograd.backward(-loss))",
    "a variable": "patch.setenv('TEST_GAIN', '3')",
    "another beta": "optimizer.param_groups[0]['betas'] = 0.5, 0.6",
    "a skipped weight": "optimizer.register_step_pre_hook(lambda *_: setattr(weights[0], 'grad', None))",
    "a state on the host": "optimizer.state_dict()",
    "a loaded state": "optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))",
    "a new moment": "optimizer.state[weights[0]]['exp_avg'] = torch.ones_like(weights[0])",
}
PLAIN = "more than plain assignments"
REFUSED = {
    "a result with a later use": (
        "could still use",
        USUAL.replace("loss = ", "side = other(x[:, :3])\nloss = ") + "side.sum().backward()",
    ),
    "a result that saves nothing": (
        "could still use",
        USUAL.replace("loss = ", "plus = other.bias + 1\nloss = plus.sum() + ")
        + "plus.sum().backward()\nkept.append(other.bias.grad.clone())",
    ),
    "a view": (
        "returns a view",
        USUAL.replace("loss = ", "row = output[0]\nloss = ") + "kept.append(row.detach().zero_() + output)",
    ),
    "a synchronisation": ("cannot be traced", USUAL.replace("* gain", "* sorted(output.tolist()[0])[0]")),
    "a scheduled number": ("keeps changing", "gain = 1 + step / 7\n" + USUAL),
    "a retained gradient": (
        PLAIN,
        USUAL.replace("loss.back", "output.retain_grad()\nloss.back") + "kept.append(output.grad)",
    ),
    "a function that reads a result": (
        PLAIN,
        "def penalty(): return output.square().mean()\n" + USUAL.replace("* gain", "+ penalty()"),
    ),
    "a hook that sets a variable": (
        PLAIN,
        "def note(_, __, given):\n global hidden; hidden = given\nif not step: model[0].register_forward_hook(note)\n"
        + USUAL.replace("* gain", "+ hidden.square().mean()"),
    ),
}
HOOKED = "if step == 8: model[0].register_forward_hook(helper.hook)\n" + USUAL
REACHED = {
    "an attribute": (HOOKED, "import job\ndef hook(*given): job.gain = given[2].square().mean()"),
    "a kept module": (HOOKED, "import sys\nmain = sys.modules['job']\ndef hook(*given): main.gain = given[2].std()"),
    "a computed name": (
        HOOKED,
        "import sys\nname = 'job'\nmain = sys.modules[name]\ndef hook(*given): main.gain = given[2].std()",
    ),
    "a caller's scope": (
        "if not step: helper.attach()\n" + HOOKED,
        "import sys\ndef attach(): global scope; scope = sys._getframe(1).f_globals\n"
        "def hook(*given): scope['gain'] = given[2].std()",
    ),
    "a kept scope": (
        "scope = globals()\ndef hook(*given): scope['gain'] = given[2].std()\n" + HOOKED.replace("helper.", ""),
        "",
    ),
    "a result that is read": (
        USUAL.replace("* gain", "+ helper.penalty()"),
        "import job as main\ndef penalty(): return main.output.square().mean()",
    ),
}


@pytest.fixture
def passes(monkeypatch):
    """The backward passes that needed no autograd graph."""
    made = []
    monkeypatch.setattr(LastPiece, "backward", lambda piece, real=LastPiece.backward: made.append(1) or real(piece))
    return made


def ended(loop, device, remedies=(), precision="as-written", dropout=0.0, helper=""):
    sources = {"helper": helper, "job": SCRIPT.format(indent(loop, "    "))}
    torch.manual_seed(0)
    with applied(precision, remedies, device) as said, pytest.MonkeyPatch.context() as patch:
        for name in sources:
            patch.setitem(sys.modules, name, ModuleType(name))
        for name, source in sources.items():
            names = vars(sys.modules[name])
            names.update(device=device, dropout=dropout, patch=patch, helper=sys.modules["helper"])
            exec(compile((remedies and marks.marked(source, f"{name}.py")) or source, f"{name}.py", "exec"), names)
    names["optimizer"].zero_grad()  # other tests count the gradients in this process
    names["optimizer"].state.clear()
    return [names["kept"], names["model"].state_dict(), names["other"].state_dict()], said.getvalue()


def assert_alike(loop, device, remedies=WHOLE, tolerance=1e-4, **options):
    (plain, _), (whole, said) = (ended(loop, device, each, **options) for each in ((), remedies))
    torch.testing.assert_close(whole, plain, atol=tolerance, rtol=tolerance)
    return said


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loop", LOOPS)
def test_an_ordinary_loop_is_replayed_and_trains_as_written(passes, loop, device):
    assert assert_alike(LOOPS[loop], device, dropout=0.2) == ""
    assert len(passes) >= 15


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_job_takes_effect_at_once(passes, change, device):
    loop = USUAL.replace("* gain", "* gain * float(os.environ.get('TEST_GAIN', 1))")
    assert_alike(f"if step == 8: {CHANGES[change]}\n{loop}", device, [*WHOLE, "fused-optimizer"])
    assert len(passes) >= 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", REFUSED)
def test_it_steps_aside_before_the_first_wrong_step(passes, case, device):
    reason, loop = REFUSED[case]
    assert reason in assert_alike(loop, device)
    assert not passes


@pytest.mark.parametrize("case", REACHED)
def test_it_steps_aside_for_variables_that_are_reached_through_the_module(case):
    loop, helper = REACHED[case]
    assert "through their module" in assert_alike(loop, "cpu", helper=helper)


def test_the_benchmarks_stopwatch_does_not_make_it_step_aside(monkeypatch):
    monkeypatch.setattr(reach, "_reaches", {})
    for file in (Path(__file__).parents[2] / "benchmarks" / name for name in ("plain.py", "models/mlp.py")):
        reach.note(ast.parse(source := file.read_text()), str(file))
    (stretch,) = stretches_in(source, str(file))[1]
    assert reach.obstacle(stretch, compile(source, str(file), "exec"), "__main__") is None


def test_a_module_may_use_the_jobs_other_variables_and_log_its_loss(passes):
    helper = "import job\njob.gain = 2\ndef log(): job.kept.append(job.loss.detach()); job.logged = job.gain"
    helper += "\nfor name in ['math']: __import__(name)"
    loop = "options = {name: globals()[name] for name in ['gain']}\n" + USUAL + "helper.log()"
    assert assert_alike(loop, "cpu", helper=helper) == ""
    assert len(passes) >= 15


@pytest.mark.parametrize("device", DEVICES)
def test_autograd_is_left_out_where_no_weight_has_a_hook(monkeypatch, device):
    runs = []
    monkeypatch.setattr(
        torch.autograd, "backward", lambda *args, real=torch.autograd.backward, **kw: runs.append(real(*args, **kw))
    )
    ended(USUAL, device, WHOLE)
    assert len(runs) <= 5


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_compiled_with_the_loss(passes, device):
    assert "ampdoctor" not in assert_alike(LOOPS["kept results"], device, [*WHOLE, "compile"], 1e-3)
    assert len(passes) >= 15


@pytest.mark.parametrize("device", DEVICES)
def test_the_recipes_autocast_goes_around_the_model_alone(passes, device):
    loop = USUAL.replace("* gain", "* (x @ x.T).mean()") + "kept.append(output.detach())"
    assert assert_alike(loop, device, precision="bf16") == ""
    assert len(passes) >= 15


def test_marked_code_runs_where_ampdoctor_is_not():
    assert pickle.loads(pickle.dumps(marks.STEPS)) is False


JOB = '''"""The job's own words."""
from __future__ import annotations
import sys, torch, steps, torch._inductor.compile_fx as inductor
inductor.compile_fx = lambda graph, *_, **__: graph  # the real one takes long
model = torch.nn.Linear(2, 2)
for _ in range(6):
    loss = model(torch.ones(2)).sum()
    loss.backward()
print(__doc__, __name__, sys.argv[1:], loss.grad_fn is None, [steps.train(model) for _ in range(6)][-1], flush=True)
steps.train(None)
'''
STEPS = """import torch
def train(model):
    loss = model(torch.ones(2)).sum()
    loss.backward()
    return loss.grad_fn is None
"""


def test_apply_marks_the_script_and_its_modules_and_keeps_their_lines(tmp_path):
    recipe = "format = 1\nprecision = 'as-written'\n[remedies.compile]\n[remedies.whole-step]\n"
    for name, text in {"job.py": JOB, "steps.py": STEPS, "recipe.toml": recipe}.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "ampdoctor", "apply", "recipe.toml", "job.py", "--flag"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout.strip() == "The job's own words. __main__ ['--flag'] True True", done.stderr
    assert 'job.py", line 10' in done.stderr and 'steps.py", line 3, in train' in done.stderr
    assert not list(tmp_path.rglob("*.pyc"))


@pytest.mark.parametrize("device", DEVICES)
def test_the_update_is_replayed_under_a_schedule(monkeypatch, device):
    made = []
    monkeypatch.setattr(RecordedUpdate, "replay", lambda *args, real=RecordedUpdate.replay: made.append(real(*args)))
    assert_alike(LOOPS["clipping and a schedule"], device, [*WHOLE, "fused-optimizer"])
    assert len(made) >= 13
