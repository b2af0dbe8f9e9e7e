"""Autocast regions inside a model that the script compiles."""

import pytest
import torch
from conftest import recent
from in_process import running
from recipes import twins
from torch import nn

from ampdoctor.probe import wire

pytestmark = recent


class Inside(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.finfo(super().forward(x).dtype).eps + x


class Decorated(nn.Linear):
    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, x):
        return torch.finfo(super().forward(x).dtype).eps + x


class Broken(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            torch._dynamo.graph_break()
            return torch.finfo(super().forward(x).dtype).eps + x


@pytest.mark.parametrize("kind", [Inside, Decorated, Broken])
def test_each_variant_gets_its_own_code(kind):
    torch._dynamo.reset()
    seen, compiled = [], []

    def step():
        compiled.append(compiled.pop() if compiled else torch.compile(kind(2, 2), backend="aot_eager"))
        with torch.no_grad():
            seen.append(compiled[0](torch.zeros(2))[0].item())

    with running(step, "as-written") as carry_out:
        for name, dtype in [("as-written", "bfloat16"), ("fp32", "float32"), ("fp16", "float16"), ("bf16", "bfloat16")]:
            carry_out(wire.TimeBlock(3), name)
            assert seen[-1] == torch.finfo(getattr(torch, dtype)).eps


class Island(nn.Linear):
    def forward(self, x, casts):
        hidden = super().forward(x)
        with torch.autocast("cpu", enabled=False):
            weights = (hidden[0].float() if casts else hidden[0]).softmax(0)
        return torch.tensor([torch.finfo(each.dtype).bits for each in (hidden, weights)])


@pytest.mark.parametrize(("casts", "bits"), [(True, [16, 32]), (False, [32, 32])])
def test_a_region_with_autocast_off_stays_in_fp32(casts, bits):
    def job():
        model = torch.compile(Island(2, 2), backend="aot_eager")
        return [model(torch.ones(1, 2), casts).tolist() for _ in range(3)]

    _, applied, said = twins(job, "bf16")
    assert applied == [bits] * 3
    assert ("Cast them with .float()" in said) != casts
