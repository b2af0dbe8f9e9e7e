import copy
import random
from pathlib import Path

import pytest
import torch
from conftest import recent
from torch import nn

import ampdoctor


def test_diagnose_leaves_everything_as_it_was(tmp_path):
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)

    def step():
        optimizer.zero_grad()
        model(random.random() * torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
        scheduler.step()

    def state():
        tensors = [model.state_dict(), optimizer.state_dict()["state"], model[0].weight.grad, torch.get_rng_state()]
        hooks = (
            nn.Module.__call__,
            torch.autograd.backward,
            torch.optim.Adam.step,
            torch.autocast.__enter__,
            torch.compile,
        )
        return copy.deepcopy(tensors), (scheduler.last_epoch, optimizer.param_groups[0]["lr"], random.getstate(), hooks)

    step()
    tensors, rest = state()
    result = ampdoctor.diagnose(step, budget=1)
    torch.testing.assert_close(state()[0], tensors, atol=0, rtol=0)
    assert state()[1] == rest
    assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    assert {variant["name"]: variant.get("ran_in") for variant in result.to_dict()["variants"]}["bf16"] == "bf16"
    result.save(tmp_path / "r.json")
    assert ampdoctor.load(tmp_path / "r.json").step_ms == result.step_ms
    assert str(result).startswith(result.verdict)


def test_a_variant_that_raises_costs_only_itself():
    class Picky(nn.Linear):
        def forward(self, x):
            out = super().forward(x)
            assert out.dtype != torch.bfloat16, "not for me"
            return out

    result = ampdoctor.diagnose(Picky(8, 8), torch.ones(2, 8), budget=1)
    assert "fp32" in result.step_ms
    assert "not for me" in result.to_dict()["variants"][-1]["error"]


def test_errors():
    with pytest.raises(ampdoctor.AmpdoctorError, match="failed as written"):
        ampdoctor.diagnose(nn.Linear(3, 3), torch.ones(5))
    with pytest.raises(ampdoctor.AmpdoctorError, match="step function or a model"):
        ampdoctor.diagnose("train.py")


def test_a_notebook():
    import nbclient  # here, so that this file's GPU tests run where Jupyter is missing
    import nbformat

    cell = """
import torch, ampdoctor
model = torch.nn.Sequential()
model.add_module("<script>alert(1)</script>", torch.nn.Linear(256, 256))
ampdoctor.diagnose(model, torch.ones(64, 256), budget=1)
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    nbclient.NotebookClient(notebook, timeout=200).execute()
    (shown,) = [output.data for output in notebook.cells[0].outputs if output.output_type == "execute_result"]
    assert "&lt;script&gt;alert(1)&lt;/script&gt;" in shown["text/html"]
    assert "<script>" not in shown["text/html"]
    assert "<script>alert(1)</script>" in shown["text/plain"]


@recent
def test_tune_in_this_process_writes_a_recipe_and_puts_everything_back(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(40)])
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(4, 8)
    before = [weight.clone() for weight in model.parameters()]

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    result = ampdoctor.tune(step, budget=12, recipe=tmp_path / "r.toml")
    assert "fused-optimizer" in Path(result.recipe).read_text() and "keeps the numbers" in result.verdict
    assert all(map(torch.equal, before, model.parameters())) and not optimizer.state
