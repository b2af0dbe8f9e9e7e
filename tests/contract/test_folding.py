"""The form in which `compile` gives a first convolution to the compiler."""

import random

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import twins
from torch import nn
from torch.nn import functional

from ampdoctor.remedies.compile import folding

pytestmark = recent


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch):
    monkeypatch.setattr(folding, "DEVICES", ("cpu", "cuda"))


def with_gradients(function, *tensors):
    output = function(*tensors)
    cotangent = torch.randint(-3, 4, output.shape, generator=torch.Generator().manual_seed(0))
    return output, torch.autograd.grad(output, tensors, cotangent.to(output.dtype))


@pytest.mark.parametrize("seed", range(25))
def test_a_folded_convolution_has_the_same_sums(monkeypatch, seed):
    monkeypatch.setattr(folding, "HALF", (torch.float64,))
    draw, given = random.Random(seed), []
    channels, stride, padding = draw.randint(1, 4), draw.randint(2, 4), draw.randint(0, 3)
    shapes = [(2, channels, *draw.choices(range(9, 20), k=2)), (5, channels, *draw.choices(range(stride, 9), k=2)), [5]]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    if seed % 3 and channels > 1:
        tensors[seed % 3 - 1] = tensors[seed % 3 - 1].contiguous(memory_format=torch.channels_last)

    def convolve(input, *rest):
        given.append(input.shape[1])
        return functional.conv2d(input, *rest)

    folded = with_gradients(lambda *each: folding._folded_conv2d(convolve, *each, stride, padding), *tensors)
    torch.testing.assert_close(folded, with_gradients(lambda *each: torch.conv2d(*each, stride, padding), *tensors))
    assert given[0] % 8 == 0
    assert folded[0].is_contiguous() == torch.conv2d(*tensors, stride, padding).is_contiguous()


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_model_has_it_and_trains_as_written(monkeypatch, device):
    compiled = []

    def backend(graph, _):
        compiled.extend(graph.graph.nodes)
        return graph.forward

    if device == "cpu":
        real = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda *args, mode=None, **options: real(*args, **{"backend": backend, **options})
        )

    def job():
        model = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3)).to(device)
        with torch.no_grad():
            model[0].weight.copy_(torch.randint(-1, 2, (8, 3, 7, 7)))
            model[0].bias.zero_()
        for side in (16, 16, 16, 16, 16, 19, 19):  # small whole numbers are exact in bf16
            model.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                output = model(torch.randint(-1, 2, (2, 3, side, side), device=device).float())
            output.sum().backward()
        return output, model[0].weight.grad

    plain, folded, said = twins(job, remedies=["compile"], device=device)
    torch.testing.assert_close(plain, folded)
    assert "steps aside" not in said
    if device == "cpu":
        weights = [node.args[1].meta["example_value"].shape for node in compiled if node.target is torch.conv2d]
        assert weights[0] == (8, 16, 4, 4)
