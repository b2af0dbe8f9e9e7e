"""The twin run, on real scripts. A fault is planted by an environment variable, which stands for a remedy."""

import pytest
from conftest import recent

from ampdoctor.measure.twin.agreement import CURVE, UPDATES
from ampdoctor.measure.twin.judge import Judge
from ampdoctor.process.pool import Options, ProcessPool
from ampdoctor.process.target import target_of
from ampdoctor.record.setting import RemedyUse, Setting

pytestmark = recent
# It seeds nothing, and has no torch.optim optimizer, whose import takes seconds at each start.
JOB = """
import os, random, time, numpy as np, torch
from torch import nn
fault = os.environ.get("FAULT")
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
class Samples(torch.utils.data.Dataset):
    def __len__(self): return 4000
    def __getitem__(self, index): return {sample}
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 2))
model[3].bias.data.fill_({offset})
average = {{name: weight.detach().clone() for name, weight in model.named_parameters()}}
wrapped = nn.parallel.DistributedDataParallel(model) if "RANK" in os.environ else model
for epoch in range(10**6):
    for x in torch.utils.data.DataLoader(Samples(), 16, shuffle=True):
        if fault == "later epochs" and epoch:
            x = x.flip(0)
        wrapped.require_backward_grad_sync = fault != "ranks"
        model.zero_grad()
        (wrapped(x) - {offset} - x[:, :2].sin()).square().mean().backward()
        for name, weight in model.named_parameters():
            if not (fault == "one small tensor" and name == "3.bias"):
                weight.data -= 0.1 * weight.grad * (1.02 if fault == "step size" else 1)
            average[name].lerp_(weight.detach(), 0.0 if fault == "average" else 0.1)
"""


@pytest.fixture
def judge_of(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def judged(text, words=("train.py",)):
        project.write(text)
        with ProcessPool(target_of(list(words)), project.folder, Options()) as pool:
            pool.observe()
        return Judge(pool, 0.01, 1.0, is_broken=False, has_scaler=False)

    return judged


def job(sample="torch.randn(8)", offset=0):
    return JOB.format(sample=sample, offset=offset)


def planted(fault, *remedies):
    return Setting(remedies=[RemedyUse(name) for name in remedies], env={"FAULT": fault}, in_recipe=True)


def test_faults_outside_the_models_call_are_found_and_sound_recipes_pass(judge_of):
    judge = judge_of(job())
    sound = judge.recipe(Setting("bf16", [RemedyUse("loader-workers", {"workers": 2})], in_recipe=True))
    assert (sound.passed, sound.equal, sound.not_checked) == (True, ["batches"], {})
    assert sound.errors.keys() == {"losses", UPDATES, "other state", CURVE}
    assert "inputs differ from step 9" in judge.recipe(planted("later epochs", "loader-workers")).reason
    assert "model.3.bias" in judge.recipe(planted("one small tensor")).reason
    assert "average." in judge.recipe(planted("average")).reason
    assert "weight updates differ" in judge.recipe(planted("step size")).reason


def test_a_precision_that_cannot_hold_the_targets_is_rejected(judge_of):
    check = judge_of(job(offset=300)).precision(Setting("bf16", in_recipe=True))
    assert not check.passed
    assert "not checked" not in check.reason


def test_compiled_weights_in_half_precision_are_checked_in_fp32(judge_of):
    """This compiler is quick, and rounds differently in half precision as the real one does."""
    script = """
import torch, torch._inductor.compile_fx as inductor
def compiled(graph, *_, **__):
    return lambda *inputs: [y * 1.01 if y.dtype is torch.bfloat16 else y for y in graph(*inputs)]
inductor.compile_fx = compiled
model = torch.nn.Linear(8, 8).bfloat16()
while True:
    model(torch.randn(4, 8).bfloat16()).square().mean().backward()
"""
    check = judge_of(script).recipe(Setting(remedies=[RemedyUse("compile")], in_recipe=True))
    assert check.passed and UPDATES in check.errors, check


def test_a_variable_that_an_edit_adds_does_not_rename_the_weights(judge_of):
    script = """
import os, types, torch
parts = types.SimpleNamespace(net=torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(parts.net.parameters(), 0.01)
if "FAULT" in os.environ:
    net = parts.net
while True:
    parts.net(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
"""
    check = judge_of(script).recipe(planted("none"))
    assert check.passed and UPDATES in check.errors, check


def test_ranks_that_part_are_found(judge_of):
    judge = judge_of(job(), ["--", "torchrun", "--standalone", "--nproc-per-node=2", "train.py"])
    assert "ranks no longer agree" in judge.recipe(planted("ranks")).reason


def test_batches_that_cannot_be_seeded_are_recorded_and_replayed(judge_of):
    judge = judge_of(job("torch.tensor(list(os.urandom(8))) / 128 - 1"))
    check = judge.recipe(Setting("bf16", in_recipe=True))
    assert (check.passed, list(check.not_checked)) == (True, ["batches"])


def test_outputs_are_judged_against_their_spread(judge_of):
    script = "import sys, torch\nmodel = torch.nn.Linear(8, 1)\nmodel.bias.data.fill_(1000)\n"
    judge = judge_of(script + "while True: model(torch.randn(64, 8))")
    assert "outputs differ" in judge.precision(Setting("bf16", in_recipe=True)).reason


def test_a_neighbouring_class_is_another_class(judge_of):
    script = """
import os, torch
class Classifier(torch.nn.Linear):
    def forward(self, x): return super().forward(x).argmax(-1) + ("FAULT" in os.environ)
model = Classifier(8, 100_000)
while True: model(torch.randn(4, 8))
"""
    assert "outputs differ by 1.4" in judge_of(script).recipe(planted("off by one")).reason
