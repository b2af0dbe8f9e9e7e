"""CUDA graphs: a replay must train as the model does, or leave the call to it."""

import copy
from types import SimpleNamespace

import pytest
import torch
from ampdoctor.probe.graphs import Refused
from ampdoctor.probe.graphs.candidate import Candidate
from ampdoctor.probe.graphs.graph import Graph, _aliased, _learns_elsewhere
from ampdoctor.probe.graphs.watch import Watch
from conftest import recent
from in_process import Alternating, Images, checked, mlp, running, trainer
from torch import nn

from ampdoctor.probe import private
from ampdoctor.probe.applying import _Notices
from ampdoctor.probe.tensors import laid_out_as

TEMPERATURE, OPTIONS = 1.0, SimpleNamespace(noise=SimpleNamespace(level=0.0), step=0)


@pytest.mark.gpu
def test_cuda_graphs_pass_the_check_and_a_stale_one_does_not(monkeypatch):
    assert checked(trainer(mlp(nn.Dropout()), (16, 32), "cuda"), "bf16", "cuda-graphs").passed
    assert "would freeze" in checked(trainer(Alternating(32, 8), (16, 32), "cuda"), "bf16", "cuda-graphs")
    forward = Graph.run_forward
    monkeypatch.setattr(Graph, "run_forward", lambda graph, tensors: forward(graph, []))
    assert not checked(trainer(mlp(), (16, 32), "cuda"), "bf16", "cuda-graphs").passed


@pytest.mark.gpu
def test_cuda_graphs_train_like_eager_with_accumulation_two_calls_and_short_batches():
    start, finals = Images().cuda(), []
    for names in ((), ("cuda-graphs",)):
        model, sizes = copy.deepcopy(start), iter([4] * 30 + [3] + [4] * 99)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step(model=model, sizes=sizes, optimizer=optimizer):
            for calls in (1, 2):
                batches = [torch.randn(next(sizes), 3, 8, 8, device="cuda") for _ in range(calls)]
                sum(model(batch).square().mean() for batch in batches).backward()
            optimizer.step()
            optimizer.zero_grad()

        with running(step, "ieee", *names) as order:
            assert order("block", settle=0, steps=15)["problem"] is None
            finals.append(copy.deepcopy(model.state_dict()))
    torch.testing.assert_close(*finals, atol=1e-4, rtol=1e-3)


class Recurrent(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.LSTM(16, 16, 2, dropout=dropout)

    def forward(self, x):
        return self.layers(x)[0]


@pytest.mark.gpu
def test_cuda_graphs_follow_a_recurrent_layers_weights_and_refuse_its_dropout():
    start, finals = Recurrent(), []
    for names in ((), ("cuda-graphs",)):
        model = copy.deepcopy(start)
        with running(trainer(model, (5, 4, 16), "cuda"), "ieee", *names) as order:
            assert order("block", settle=0, steps=30)["problem"] is None
            finals.append(copy.deepcopy(model.state_dict()))
    torch.testing.assert_close(*finals, atol=1e-4, rtol=1e-3)
    assert checked(trainer(Recurrent(), (5, 4, 16), "cuda"), "bf16", "cuda-graphs").passed
    assert "dropout state" in checked(trainer(Recurrent(0.5), (5, 4, 16), "cuda"), "bf16", "cuda-graphs")


def test_a_recurrent_layer_is_as_it_was_after_its_weights_were_aliased():
    model, x = Recurrent(), torch.randn(5, 4, 16)
    names = set(vars(model.layers))
    with _aliased(model, list(model.parameters())) as aliases:
        assert None not in torch.autograd.grad(model(x).sum(), aliases)
    model(x).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert set(vars(model.layers)) == names


@pytest.mark.gpu
def test_a_compiled_model_under_cuda_graphs():
    assert checked(trainer(mlp(), (16, 32), "cuda"), "bf16", "compile", "cuda-graphs").passed


@pytest.mark.parametrize(("shape", "copies"), [((4, 3, 1, 1), False), ((4, 1, 3, 3), False), ((4, 3, 3, 3), True)])
def test_a_gradient_takes_its_weights_layout_and_is_copied_only_if_it_must_be(shape, copies):
    weight = torch.empty(shape)
    gradient = torch.empty(shape, memory_format=torch.channels_last).normal_()
    result = laid_out_as(weight, gradient)
    assert result.stride() == weight.stride() != gradient.stride()
    assert torch.equal(result, gradient)
    assert (result.data_ptr() != gradient.data_ptr()) == copies


class Layer(nn.Linear):
    """Does `also(layer, input, output)` in its forward pass."""

    def __init__(self, also):
        super().__init__(8, 8)
        self.also, self.history = also, []
        self.register_buffer("average", torch.zeros(8))

    def forward(self, x):
        output = super().forward(x.clone()).tanh()
        self.also(self, x, output)
        return output + self.average, len(self.history)


def plain_loss(output, _):
    return output.sum()


def penalty(output, x):
    return torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().sum()


HAZARDS = {
    "an auxiliary loss": (lambda layer, x, y: setattr(layer, "history", y.square()), plain_loss, "stores tensors"),
    "a new buffer": (lambda layer, x, y: setattr(layer, "average", y.detach()[0]), plain_loss, "stores tensors"),
    "new data": (lambda layer, x, y: setattr(layer.average, "data", y.detach()[0]), plain_loss, "stores tensors"),
    "a growing list": (lambda layer, x, y: layer.history.append(1), plain_loss, "stores tensors"),
    "a written argument": (lambda layer, x, y: x.detach().add_(1), plain_loss, "writes into its arguments"),
    "a gradient penalty": (lambda *_: None, penalty, "gradient of a gradient"),
}


@pytest.mark.parametrize(("also", "loss", "reason"), HAZARDS.values(), ids=HAZARDS)
def test_what_a_replay_would_get_wrong_is_refused_before_the_capture(also, loss, reason):
    model, x = Layer(also), torch.randn(4, 8, requires_grad=True)
    leaves, structure = private.flatten(((x,), {}))
    candidate = Candidate(model, structure, None)
    with pytest.raises(Refused, match=reason):
        [loss(candidate.call(model, leaves)[0], x).backward() for _ in range(3)]


def test_apply_says_once_that_a_graph_is_out_of_use_and_goes_back_to_it(monkeypatch, capsys):
    recorded = SimpleNamespace(awaits_backward=False, replay=lambda _: "replayed")
    monkeypatch.setattr("ampdoctor.probe.graphs.candidate.Graph", lambda *_: recorded)
    model, job = nn.Dropout(0.0), _Notices({}).job
    job.patches.close()
    leaves, structure = private.flatten(((torch.ones(()),), {}))
    candidate, outputs = Candidate(model, structure, job), []
    for model.p in (0.0, 0.0, 0.0, 1.0, 1.0, 0.0):
        outputs.append(candidate.call(model, leaves))
    assert outputs == [1, 1, "replayed", 0, 0, "replayed"]
    assert capsys.readouterr().err.count("its CUDA graph is not used") == 1


def test_a_tensor_that_learns_outside_the_model_is_found():
    model, prompt = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    assert _learns_elsewhere([model(prompt * 2)], list(model.parameters()))
    assert not _learns_elsewhere([model(prompt * 2)], [*model.parameters(), prompt])


def scaled(x):
    return x / TEMPERATURE + OPTIONS.noise.level


def configurable(device="cpu"):
    """A model, and each way in which a script may change what it computes."""
    gain = 1.0

    class Model(nn.Module):
        shift = 0.0

        def __init__(self):
            super().__init__()
            self.layer, self.mask, self.mode, self.weights, self.losses = nn.Linear(8, 8), None, "sum", [1.0], []
            self.register_buffer("offset", torch.zeros(8))
            self.on_host = torch.ones(())

        def forward(self, x):
            x = scaled(self.layer(x)) * self.weight_of(0) + self.shift + self.offset
            return (x if self.mask is None else x * self.mask) * (1 + (self.mode == "mean"))

        def weight_of(self, index):
            return gain * self.weights[index] * self.on_host

    def change_gain():
        nonlocal gain
        gain = 2.0

    model, ones = Model().to(device), torch.ones(8, device=device)
    return model, {
        "global": lambda patch: patch.setitem(globals(), "TEMPERATURE", 2.0),
        "option": lambda patch: patch.setattr(OPTIONS.noise, "level", 0.5),
        "closure": lambda _: change_gain(),
        "class attribute": lambda _: setattr(model, "shift", 1.0),
        "mask": lambda _: setattr(model, "mask", 2 * ones),
        "string": lambda _: setattr(model, "mode", "mean"),
        "list": lambda _: model.weights.insert(0, 3.0),
        "buffer": lambda _: setattr(model, "offset", ones),
        "part": lambda _: setattr(model, "layer", nn.Linear(8, 8, bias=False).to(device)),
        "hook": lambda _: model.layer.register_forward_hook(lambda _, __, output: 2 * output),
    }


CHANGES = list(configurable()[1])


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_the_forward_pass_would_see_is_noticed(monkeypatch, name):
    model, changes = configurable()
    watch = Watch(model)
    # It reads neither of the first two, and the others keep their values.
    monkeypatch.setattr(OPTIONS, "step", 1)
    model.losses.append(0.5)
    monkeypatch.setitem(globals(), "TEMPERATURE", float("1"))
    model.offset.add_(1)
    assert not watch.has_changed()
    changes[name](monkeypatch)
    assert watch.has_changed()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*CHANGES, "number on the host"])
def test_a_replay_gives_way_to_the_model_after_a_change(monkeypatch, name):
    (model, changes), x, outputs, replays = configurable("cuda"), torch.randn(4, 8, device="cuda"), [], []
    monkeypatch.setattr(Graph, "replay", lambda *args, real=Graph.replay: replays.append(1) or real(*args))
    with running(lambda: outputs.append(model(x).detach()), "ieee", "cuda-graphs") as order:
        assert order("block", settle=0, steps=6)["problem"] is None
        assert replays
        before = outputs[-1]
        changes.get(name, lambda _: model.on_host.fill_(2))(monkeypatch)
        order("block", settle=0, steps=2)
    assert not torch.allclose(outputs[-1], before)
    torch.testing.assert_close(outputs[-1], model(x))


@pytest.mark.gpu
def test_a_model_that_uses_an_outside_parameter_is_refused():
    prompt = torch.ones(32, device="cuda", requires_grad=True)

    class Prompted(nn.Linear):
        def forward(self, x):
            return super().forward(x * prompt)

    assert "tensor that learns" in checked(trainer(Prompted(32, 8), (4, 32), "cuda"), "bf16", "cuda-graphs")


@recent
def test_library_models_keep_no_state_that_would_be_refused():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "use_cache": False}
    tokens = torch.ones(2, 4, dtype=torch.long)
    models = [
        (transformers.BertModel(transformers.BertConfig(**sizes)), tokens),
        (transformers.LlamaModel(transformers.LlamaConfig(**sizes)), tokens),
        (nn.TransformerEncoderLayer(8, 2), torch.ones(3, 2, 8)),
        (Recurrent(), torch.ones(3, 2, 16)),
        (Images(), torch.ones(2, 3, 8, 8)),
    ]
    for model, x in models:
        model(x)
        watch = Watch(model)
        model(x)
        assert not watch.has_changed(), model


def test_the_direct_way_to_apply_a_function_records_its_backward_pass():
    class Doubling(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, tensor: 2 * tensor)

    x = torch.ones((), requires_grad=True)
    private.direct_apply(Doubling)(x).backward()
    assert x.grad == 2
