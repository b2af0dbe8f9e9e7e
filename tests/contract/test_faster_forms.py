"""The forms in which `compile` gives convolutions, pooling and ReLUs to the compiler."""

import random

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import twins
from torch import nn
from torch.nn import functional

from ampdoctor.probe.torch.tracing import dynamo
from ampdoctor.remedies.compile.forms import depthwise, flipping, folding, nodes, pooling

pytestmark = recent


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch):
    monkeypatch.setattr(nodes, "DEVICES", ("cpu", "cuda"))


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


@pytest.fixture
def compiled(monkeypatch, device):
    """The nodes that the compiler is given. On the CPU they then run as they are."""
    given, real = [], torch.compile

    def backend(graph, _):
        given.extend(graph.graph.nodes)
        return graph.forward

    if device == "cpu":
        monkeypatch.setattr(
            torch, "compile", lambda *args, options=None, **rest: real(*args, **{"backend": backend, **rest})
        )
    return given


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_model_has_it_and_trains_as_written(compiled, device):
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


@pytest.mark.parametrize("shape", [(2, 3, 2, 2), (1, 2, 6, 10), (1, 1, 400, 200)])
def test_pooling_by_phases_has_the_same_gradient(shape):
    ties = torch.randint(3, shape, generator=torch.Generator().manual_seed(0)).double().requires_grad_()
    own = with_gradients(lambda x: functional.max_pool2d(x, 3, 2, 1), ties)
    torch.testing.assert_close(with_gradients(pooling._pooled, ties), own)


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_network_has_the_other_forms_and_trains_as_written(monkeypatch, compiled, device):
    monkeypatch.setattr(pooling, "FEWEST_VALUES", 0)
    monkeypatch.setattr(depthwise, "_CLEAR_GAIN", 0)
    if device == "cpu":
        monkeypatch.setattr(depthwise, "_is_stride_slower", lambda *_: True)

    def job():
        pools = nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2)  # only the first one suits
        layers = nn.Conv2d(8, 8, 5, 2, 2, groups=8), nn.BatchNorm2d(8), nn.ReLU(inplace=True), *pools, nn.Flatten()
        model = nn.Sequential(nn.Conv2d(8, 8, 1), *layers).to(device)
        for _ in range(6):
            model.zero_grad()
            output = model(torch.randn(2, 8, 28, 27, device=device))
            output.square().mean().backward()
        return output, [weight.grad for weight in model.parameters()]

    plain, changed, said = twins(job, remedies=["compile"], device=device)
    torch.testing.assert_close(plain, changed, atol=1e-4, rtol=1e-4)
    assert "steps aside" not in said
    if device == "cpu":
        names = [getattr(node.target, "__name__", "") for node in compiled]
        assert [names.count(name) for name in ("threshold", "autograd_function_apply", "max_pool2d")] == [1, 1, 2]
        assert [node.args[3] for node in compiled if node.target is torch.conv2d][1] == 1


@pytest.mark.parametrize("seed", range(12))
def test_a_gradient_by_flipped_weights_has_the_same_sums(seed):
    pytest.importorskip("torch._inductor.inductor_prims")
    draw = random.Random(seed)
    reach = draw.randint(1, 7)
    padding, shapes = draw.randrange(reach), [(2, 3, *draw.choices(range(7, 12), k=2)), (3, 1, reach, reach), [3]]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    flipped = with_gradients(lambda *each: flipping._convolved(*each, padding, torch.float64), *tensors)
    torch.testing.assert_close(flipped, with_gradients(lambda *each: torch.conv2d(*each, 1, padding, 1, 3), *tensors))


@pytest.mark.parametrize("device", DEVICES)
def test_only_a_plain_depthwise_convolution_gets_it_and_the_model_trains_as_written(monkeypatch, compiled, device):
    monkeypatch.setattr(flipping, "_CLEAR_GAIN", 0)
    if device == "cpu":
        monkeypatch.setattr(flipping, "_is_flipping_faster", lambda *_: True)

    def job():
        others = [{"dilation": 2}, {"padding": 3}, {"padding": (0, 1)}, {"padding": "same"}, {"groups": 4}]
        layers = [nn.Conv2d(8, 8, 3, **{"groups": 8, **options}) for options in [{"padding": 1}, *others]]
        layers += [nn.Conv2d(8, 8, (1, 3), groups=8), nn.Conv2d(8, 16, 3, groups=8)]
        stem, layers = nn.Conv2d(8, 8, 1).to(device), nn.ModuleList(layers).to(device)
        layers.forward = lambda x: [layer(x) for layer in layers]
        model = nn.Sequential(stem, layers).to(memory_format=torch.channels_last)
        for weight in model.parameters():
            weight.data.copy_(torch.randint(-1, 2, weight.shape))
        for _ in range(6):
            model.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                outputs = model(torch.randint(-1, 2, (1, 8, 5, 5), device=device).float())
            sum((each * torch.randint_like(each, -1, 2)).sum() for each in outputs).backward()
        return outputs, [weight.grad for weight in model.parameters()]

    plain, changed, said = twins(job, remedies=["compile"], device=device)
    torch.testing.assert_close(plain, changed)
    assert "steps aside" not in said
    if device == "cpu":
        assert [getattr(node.target, "__name__", "") for node in compiled].count("autograd_function_apply") == 1


class Residual(nn.Sequential):
    def forward(self, x):
        return (super().forward(x) + x).relu()


@pytest.mark.parametrize("device", DEVICES)
def test_a_network_with_batch_norms_moves_less_memory_than_under_torch_compile(monkeypatch, device):
    from torch._inductor import config, graph

    def noting_bytes(lowering, build=graph.GraphLowering.compile_to_module):
        module = build(lowering)
        fused = [node for node in lowering.scheduler.nodes if not node.is_extern()]
        moved[-1] += sum(node.get_read_write_buffers_sizes() for node in fused)
        return module

    def job():
        layers = [nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)]
        model = nn.Sequential(nn.BatchNorm2d(8), nn.Hardswish(), Residual(*layers)).to(device)
        call = model if moved else torch.compile(model)
        moved.append(0)
        for _ in range(5):
            model.zero_grad()
            call(torch.randn(4, 8, 16, 16, device=device)).square().mean().backward()
        return [weight.grad for weight in model.parameters()], list(model.buffers())

    moved = []
    monkeypatch.setattr(graph.GraphLowering, "compile_to_module", noting_bytes)
    with config.patch(fx_graph_cache=False):
        theirs, ours, said = twins(job, remedies=["compile"], device=device)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert said == ""
    assert 0 < moved[1] < 0.95 * moved[0]


@pytest.mark.parametrize("device", ["cpu"])
def test_a_graph_whose_kernels_cannot_be_combined_is_compiled_as_usual(monkeypatch, compiled, device):
    def fail(*_):
        raise dynamo.compiler_errors()("combining")

    monkeypatch.setattr(dynamo, "with_kernels_combined", lambda *_: fail)
    model = nn.Linear(2, 2)
    *_, said = twins(lambda: [model(torch.ones(2)) for _ in range(9)], remedies=["compile"])
    assert compiled and said == ""


def test_the_compilers_own_error_is_named(monkeypatch):
    def fail(*_, **__):
        raise OSError("the disk is full")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fail)
    model = nn.Linear(2, 2)
    *_, said = twins(lambda: [model(torch.ones(2)) for _ in range(9)], remedies=["compile"])
    assert "the compiler failed: OSError: the disk is full" in said
