"""Remedies that replace operators: views stay views, weights keep their precision, and exports hold none of it."""

import copy
import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from conftest import ROOT, recent
from in_process import DEVICES, Images, mlp
from recipes import applied, twins
from torch import nn
from torch.nn import functional

pytestmark = recent
WRITES = {
    "view": lambda h: h.view(len(h), -1)[:, ::2].zero_(),
    "reshape": lambda h: h.reshape(len(h), -1)[:, ::2].zero_(),
    "flatten": lambda h: h.flatten(2).clamp_(0, 1),
    "contiguous": lambda h: h.contiguous().mul_(2),
    "a slice's view": lambda h: h[1:].view(-1).zero_(),
    "data": lambda h: h.data.view(-1)[:7].zero_(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("where", ["in the model", "after it", "on a kept activation"])
def test_a_write_through_a_view_reaches_a_channels_last_tensor(write, where):
    class Net(nn.Conv2d):
        def forward(self, x):
            self.kept = super().forward(x) + 1
            if where == "in the model":
                WRITES[write](self.kept)
            return self.kept if where != "on a kept activation" else self.kept.sum()

    def job():
        model = Net(4, 4, 3)
        with torch.no_grad():
            output = model(torch.randn(2, 4, 6, 6))
            if where != "in the model":
                WRITES[write](output if where == "after it" else model.kept)
        return model.kept + 0

    torch.testing.assert_close(*twins(job, remedies=["channels-last"])[:2])


def test_a_mask_of_its_own_class_keeps_its_meaning():
    from torch.nn.attention.bias import causal_lower_right

    class Attention(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return functional.scaled_dot_product_attention(x, x, x, causal_lower_right(8, 8))

    job = lambda: Attention(5, 5)(torch.randn(1, 2, 8, 5))  # noqa: E731
    torch.testing.assert_close(*twins(job, remedies=["reshape-attention"])[:2])


EXPORTS = {
    "script": lambda model, x: torch.jit.script(model).inlined_graph,
    "trace": lambda model, x: torch.jit.trace(model, x).inlined_graph,
    "export": lambda model, x: torch.export.export(model, (x,)).graph,
    "fx": lambda model, x: torch.fx.symbolic_trace(model).graph,
}


class Exported(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Conv2d(3, 4, 3), nn.Linear(16, 5)

    def forward(self, x):
        return functional.linear(self.head(self.features(x).flatten(1)), self.head.weight.t())


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_holds_the_model_alone(export):
    def job():
        model, x = Exported(), torch.randn(2, 3, 4, 4)
        with torch.no_grad():
            for _ in range(3):
                model(x)
        graph = EXPORTS[export](model, x)
        assert b"ampdoctor" not in pickle.dumps(model)
        return [node.kind() for node in graph.nodes()] if callable(graph.nodes) else [node.name for node in graph.nodes]

    remedies = {"pad-linear": {}, "channels-last": {}, "half-weights": {}, "fp32-modules": {"modules": ["head"]}}
    plain, exported, said = twins(job, "bf16", remedies)
    assert (exported, said) == (plain, "")


CHANGES = {
    "data": lambda weight: weight.data.mul_(1.001),
    "in place": lambda weight: weight.mul_(1.001),
    "foreach": lambda weight: torch._foreach_mul_([weight.data], 1.001),
    "new data": lambda weight: setattr(weight, "data", weight.data * 1.001),
    "numpy": lambda weight: weight.cpu().numpy().__imul__(1.001),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("partners", [[], ["cuda-graphs"]])
@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_weight_that_changes_late_keeps_its_precision_and_is_seen(change, partners, device):
    def job():
        model, x, outputs = mlp().to(device).requires_grad_(False), torch.randn(4, 32, device=device), []
        for step in range(30):
            with torch.autocast(device, torch.bfloat16):
                outputs.append(model(x))
            if step >= 10:
                CHANGES[change](model[0].weight)
        return outputs, copy.deepcopy(model.state_dict())

    plain, stored, _ = twins(job, remedies=["half-weights", *partners], device=device)
    torch.testing.assert_close(plain, stored, rtol=0, atol=0)


@pytest.mark.parametrize(
    "product",
    [
        lambda layer, x: torch.addmm(layer.bias, x, layer.weight),
        lambda layer, x: torch.matmul(layer.weight, x.T),
        lambda layer, x: torch.mm(x, layer.weight),
        lambda layer, x: x @ layer.weight,
    ],
    ids=["addmm", "matmul", "mm", "@"],
)
def test_a_frozen_weight_is_cast_once_in_any_product(product):
    def job():
        model = type("Layer", (nn.Linear,), {"forward": product})(32, 32).requires_grad_(False)
        for _ in range(3):
            with torch.profiler.profile(record_shapes=True) as profile, torch.autocast("cpu", torch.bfloat16):
                output = model(torch.ones(4, 32))
        return output, any(each.name == "aten::_to_copy" and [32, 32] in each.input_shapes for each in profile.events())

    (plain, casts), (stored, still_casts), _ = twins(job, remedies=["half-weights"])
    assert torch.equal(plain, stored) and casts and not still_casts


def test_each_new_model_of_a_loop_gets_its_remedies():
    dtypes = []
    with applied("bf16", {"fp32-modules": {"modules": ["head"]}}):
        for _ in range(40):
            model = Images()
            model.head.register_forward_hook(lambda *args: dtypes.append(args[2].dtype))
            model(torch.ones(2, 3, 8, 8))
            del model
    assert dtypes == 40 * [torch.float32]


def test_a_gradient_that_is_asked_for_late_is_right_without_a_graph():
    def job():
        model = mlp(nn.Dropout())
        outputs = [model(torch.randn(4, 32)) for _ in range(6)]
        sum(output.square().sum() for output in outputs).backward()
        return [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(*twins(job, remedies=["no-grad"])[:2])


def test_a_later_choice_of_attention_backend_is_the_scripts():
    flags, model = [], nn.Linear(2, 2)
    model.register_forward_hook(lambda *_: flags.append(torch.backends.cuda.flash_sdp_enabled()))
    with applied(remedies={"attention-backend": {"flash": False}}):
        model(torch.ones(2))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            model(torch.ones(2))
        model(torch.ones(2))
    assert flags == [False, True, False]


@pytest.mark.gpu
def test_fp8_acts_on_wide_layers():
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    job = lambda: nn.Linear(2048, 2048).cuda()(torch.randn(2048, 2048, device="cuda"))  # noqa: E731
    plain, rounded, _ = twins(job, "bf16", ["fp8-linear"], "cuda")
    assert 0.01 < (rounded - plain).norm() / plain.norm() < 0.1


def test_fp8_acts_on_wide_aligned_layers_alone_under_torchaos_emulation():
    if not (torchao := ROOT / ".venv" / "torchao").exists():
        pytest.skip("needs the torchao that `make test` installs")
    command, env = [sys.executable, ROOT / "tests/contract/fp8_job.py"], os.environ | {"PYTHONPATH": str(torchao)}
    for differences in json.loads(subprocess.check_output(command, env=env)):  # of the remedy, and of its patch
        assert 0.1 > differences["32"] > 0.02 > 0.01 > max(differences["16"], differences["40"])
