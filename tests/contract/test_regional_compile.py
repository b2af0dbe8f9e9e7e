"""Blocks share compiled code only where they compute the same."""

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import twins
from torch import nn

from ampdoctor.probe.torch.tracing import dynamo

pytestmark = recent
REGIONAL = {"compile": {"regional": True}}


class Block(nn.Module):
    def __init__(self, gain=0.5, width=8):
        super().__init__()
        self.up, self.norm, self.down, self.gain = nn.Linear(8, width), nn.BatchNorm1d(width), nn.Linear(width, 8), gain

    def forward(self, x, shift):
        x *= 0.9
        hidden = nn.functional.dropout(self.norm(self.up(x + shift)).tanh(), 0.2)
        return x + self.gain * self.down(hidden)


class Deep(nn.Module):
    def __init__(self, blocks, autocast):
        super().__init__()
        self.stem, self.blocks, self.head = nn.Linear(8, 8), nn.ModuleList(blocks), nn.Linear(8, 1)
        self.autocast = autocast

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.autocast):
            shift, x = x.cos(), self.stem(x)
            for block in self.blocks:
                x = block(x, shift) / 2
            return self.head(x)


def training(blocks, autocast=False, rows=(4,), device="cpu"):
    def job():
        model = Deep([Block(*each) for each in blocks], autocast).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(10):
            optimizer.zero_grad()
            model(torch.randn(rows[step % len(rows)], 8, device=device)).float().square().mean().backward()
            optimizer.step()
        return model.state_dict()

    return job


@pytest.fixture
def compiled(monkeypatch):
    """The functions that would go to Inductor. They run as they are, or fail where `compiled.failing` says."""

    class Compiled(list):
        failing = None

    def fail(*_):
        raise dynamo.compiler_errors()("no C++ compiler")

    def compile_own(function, real=dynamo.compile_own, **options):
        if "options" not in options:
            return real(function, **options)
        found.append(function)
        return fail if len(found) == found.failing else function

    found = Compiled()
    monkeypatch.setattr(dynamo, "compile_own", compile_own)
    return found


# The stem, the blocks, the last block, which has no division of its own, and the head.
@pytest.mark.parametrize(
    ("blocks", "options", "count"),
    [
        ([()] * 12, {}, 4),
        ([()] * 12, {"autocast": True}, 4),
        ([()] * 12, {"rows": (4, 5, 6)}, 8),
        ([(0.5,), (0.25,)] * 6, {}, 5),
        ([(0.5, 8), (0.5, 16)] * 6, {}, 5),
        ([(1 / number,) for number in range(1, 13)], {}, 1),
        ([()] * 2, {}, 1),
    ],
    ids=["alike", "autocast", "varying batches", "two constants", "two widths", "all unlike", "shallow"],
)
def test_blocks_that_are_alike_are_compiled_once(compiled, blocks, options, count):
    plain, regional, said = twins(training(blocks, **options), remedies=REGIONAL)
    torch.testing.assert_close(plain, regional)
    assert (len(compiled), said) == (count, "")


def test_a_region_that_does_not_compile_leaves_the_statistics_of_those_before_it_right(compiled):
    compiled.failing = 3
    plain, regional, said = twins(training([()] * 12), remedies=REGIONAL)
    torch.testing.assert_close(plain, regional)
    assert "no C++ compiler" in said


@pytest.mark.parametrize("device", DEVICES)
def test_the_real_compiler_trains_as_written(device):
    plain, regional, said = twins(
        training([()] * 8, device=device),
        "as-written",
        REGIONAL | {"cuda-graphs": {}} if device == "cuda" else REGIONAL,
        device,
    )
    torch.testing.assert_close(plain, regional, atol=1e-4, rtol=1e-3)
    assert "ampdoctor" not in said
