"""Autocast regions and backward passes inside a model's call, which the script may compile."""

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


def test_each_variant_may_be_traced_as_often_as_the_script():
    torch._dynamo.reset()
    compiled, is_compiled = [], []

    class Net(nn.Linear):
        def forward(self, x, mode):
            return x @ x * (mode == "a") + torch.compiler.is_dynamo_compiling()

    def step():
        compiled.append(compiled.pop() if compiled else torch.compile(Net(2, 2), backend="eager"))
        is_compiled.extend(compiled[0](torch.zeros(2), mode).item() for mode in "ab")

    with torch._dynamo.config.patch(cache_size_limit=2), running(step, "as-written") as carry_out:
        for name in ("as-written", "bf16", "fp16", "as-written", "bf16"):
            carry_out(wire.TimeBlock(3), name)
        assert torch._dynamo.config.cache_size_limit == 6
    assert all(is_compiled)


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


class Learner(nn.Linear):
    """Its call is a whole training step, with two updates."""

    def __init__(self):
        super().__init__(4, 1)
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1)

    def forward(self, x):
        losses = []
        for _ in range(2):
            self.optimizer.zero_grad()
            losses.append((super().forward(x) - 3).square().mean())
            losses[-1].backward()
            self.optimizer.step()
        return torch.stack(losses).detach()


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_call_that_holds_the_backward_pass_trains_as_written(recwarn, compiles, precision):
    def job():
        model, in_backward = Learner(), []
        model.weight.register_hook(lambda _: in_backward.append(torch.is_autocast_enabled("cpu")))
        step = torch.compile(model, backend="aot_eager") if compiles else model
        return torch.cat([step(torch.eye(4)) for _ in range(3)]), any(in_backward[2:])

    plain, applied, said = twins(job, precision)
    torch.testing.assert_close(applied, plain, rtol=0.03, atol=0)
    assert ("rules out a hidden loss scale" in said) == (precision == "fp16")
    assert not [each for each in recwarn if "Dynamo does not know" in str(each.message)]
