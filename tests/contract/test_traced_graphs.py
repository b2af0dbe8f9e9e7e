"""CUDA graphs and the compiler: a traced graph stands in for the model only while it gives the same."""

import enum
import os
import random
from types import ModuleType, SimpleNamespace

import pytest
import torch
from conftest import recent
from in_process import DEVICES, mlp
from recipes import applied, twins
from torch import nn

from ampdoctor.probe.torch import compat
from ampdoctor.remedies.cuda_graphs.graph import Graph

pytestmark = recent
GRAPHS = ["cuda-graphs"]
TEMPERATURE, OPTIONS, LIBRARY = 1.0, SimpleNamespace(noise=SimpleNamespace(level=0.0)), ModuleType("settings")
LIBRARY.gain = 1.0


class Mode(enum.Enum):
    ONE, TWO = 1, 2


class Base:
    inherited = 1.0


class Settings(Base):
    gain, mode, pair, gains, on, table = 1.0, Mode.ONE, (1, 1), [1], False, {"gain": 1}


def from_settings(default=1.0):
    simple = Settings.gain * Settings.inherited * Settings.mode.value * (1 + Settings.on) * SETTINGS.inherited
    return (
        default * simple * Settings.pair[1] * Settings.gains[0] * Settings.table["gain"] * getattr(OPTIONS, "late", 1)
    )


SETTINGS = Settings()


@pytest.fixture
def replays(monkeypatch):
    made = []
    monkeypatch.setattr(Graph, "replay", lambda *args, real=Graph.replay: made.append(1) or real(*args))
    return made


def scaled(x):
    return (
        from_settings() * LIBRARY.gain * float(os.environ.get("TEST_GAIN", 1)) * x / TEMPERATURE + OPTIONS.noise.level
    )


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
            return (x if self.mask is None else x * self.mask) * (1 + (self.mode == "mean") + self.training)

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
        "class of settings": lambda patch: patch.setattr(Settings, "gain", 3.0),
        "inherited setting": lambda patch: patch.setattr(Base, "inherited", 3.0),
        "enum": lambda patch: patch.setattr(Settings, "mode", Mode.TWO),
        "switch": lambda patch: patch.setattr(Settings, "on", True),
        "tuple": lambda patch: patch.setattr(Settings, "pair", (1, 2)),
        "class's list": lambda patch: patch.setattr(Settings, "gains", [2]),
        "class's dict": lambda patch: patch.setitem(Settings.table, "gain", 2),
        "new attribute": lambda patch: patch.setattr(OPTIONS, "late", 2, raising=False),
        "default argument": lambda patch: patch.setattr(from_settings, "__defaults__", (2.0,)),
        "model's class": lambda patch: patch.setattr(Model, "shift", 1.0),
        "settings module": lambda patch: patch.setattr(LIBRARY, "gain", 3.0),
        "environment": lambda patch: patch.setenv("TEST_GAIN", "3"),
        "tensor on the host": lambda _: model.on_host.fill_(2),
        "weight's data": lambda _: setattr(model.layer.weight, "data", 2 * model.layer.weight.data),
        "method": lambda patch: patch.setattr(Model, "weight_of", lambda *_: 7.0),
        "eval mode": lambda _: model.eval(),
        "hook": lambda _: model.layer.register_forward_hook(lambda _, __, output: 2 * output),
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", list(configurable()[1]))
def test_a_replay_gives_way_to_the_model_after_a_change(monkeypatch, replays, name, device):
    (model, changes), x = configurable(device), torch.randn(4, 8, device=device)
    with applied(remedies=GRAPHS, device=device) as said:
        before = [model(x).detach() for _ in range(8)][-1]
        assert replays, said.getvalue()
        changes[name](monkeypatch)
        after = [model(x).detach() for _ in range(6)]
    assert not torch.allclose(after[0], before)
    torch.testing.assert_close(after, 6 * [model(x).detach()])


class Layer(nn.Linear):
    """Does `also(layer, input, output)` in its forward pass."""

    def __init__(self, also):
        super().__init__(8, 8)
        self.also, self.history, self.calls, self.chance = also, [], 0, random.Random(0)
        self.register_buffer("average", torch.zeros(8))

    def forward(self, x):
        output = super().forward(x.clone()).tanh()
        gain = self.also(self, x, output)
        return (output + self.average) * (gain if isinstance(gain, (int, float)) else 1)


def count_calls(layer, *_):
    layer.calls += 1
    return 1 + layer.calls % 2


HABITS = {
    "an auxiliary loss": lambda layer, x, y: setattr(layer, "history", [y.square()]),
    "a new buffer": lambda layer, x, y: setattr(layer, "average", y.detach()[0].clone()),
    "a written buffer": lambda layer, x, y: layer.average.lerp_(y.detach()[0], 0.5),
    "a written argument": lambda layer, x, y: x.add_(0.1),
    "a counter": count_calls,
    "its own generator": lambda layer, x, y: 1 + (layer.chance.random() > 0.5),
    "the host's generator": lambda layer, x, y: 1 + int(torch.rand(()) > 0.5),
    "a synchronisation": lambda layer, x, y: 1 + int(y.sum() > 0),
    "a clamped weight": lambda layer, x, y: layer.bias.data.clamp_(-0.1, 0.1),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("habit", HABITS)
def test_a_model_with_side_effects_trains_as_written(habit, device):
    def job():
        model, x = Layer(HABITS[habit]).to(device), torch.randn(4, 8, device=device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(14):
            optimizer.zero_grad()
            (model(x).square().mean() + sum(each.mean() for each in model.history)).backward()
            optimizer.step()
        return model.state_dict(), x, model.calls

    torch.testing.assert_close(*twins(job, remedies=GRAPHS, device=device)[:2])


@pytest.mark.parametrize("device", DEVICES)
def test_what_the_script_keeps_is_never_overwritten(replays, device):
    def job():
        model, kept = mlp().to(device), []
        for _ in range(12):
            output = model(torch.randn(4, 32, device=device))
            kept += [output.detach(), *torch.autograd.grad(output.square().sum(), list(model.parameters()))]
        return kept

    torch.testing.assert_close(*twins(job, remedies=GRAPHS, device=device)[:2])
    assert replays


HABITS_WITH_GRADIENTS = {
    "drops them": lambda model, kept: model.zero_grad(),
    "adds them up": lambda model, kept: None,
    "zeroes them": lambda model, kept: model.zero_grad(set_to_none=False),
    "keeps a view": lambda model, kept: (kept.append(model[0].weight.grad[1]), model.zero_grad()),
    "empties them": lambda model, kept: (model[0].weight.grad.untyped_storage().resize_(0), model.zero_grad()),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("habit", HABITS_WITH_GRADIENTS)
def test_gradients_are_copied_only_once_the_script_holds_on_to_them(monkeypatch, habit, device):
    if habit == "empties them" and device == "cpu":
        pytest.skip("the stand-in's memory cannot be resized")
    copied = []
    monkeypatch.setattr(
        compat, "scaled_copies", lambda tensors, _: copied.append(tensors) or [*map(torch.clone, tensors)]
    )

    def job():
        model, kept = mlp().to(device), []
        for step in range(14):
            model(torch.randn(4, 32, device=device)).square().sum().backward()
            kept += [weight.grad.clone() for weight in model.parameters()]
            HABITS_WITH_GRADIENTS[habit if step > 8 else "drops them"](model, kept)
        return kept

    torch.testing.assert_close(*twins(job, remedies=GRAPHS, device=device)[:2])
    assert not copied[0]
    assert bool(copied[-1]) == (habit != "drops them")


@pytest.mark.parametrize("device", DEVICES)
def test_weights_that_get_one_and_the_same_gradient_each_get_their_own(replays, device):
    class Twice(nn.Linear):
        def forward(self, x):
            return x @ (self.weight + self.other) + self.offset

    def job():
        model = Twice(4, 4, bias=False, device=device)
        model.other, model.offset = (nn.Parameter(torch.ones(4, 4, device=device)) for _ in range(2))
        for _ in range(9):
            model.zero_grad()
            model(torch.randn(4, 4, device=device)).square().sum().backward()
            model.other.grad.mul_(2)
        return [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(*twins(job, remedies=GRAPHS, device=device)[:2])
    assert replays


@pytest.mark.parametrize("device", DEVICES)
def test_a_weight_that_is_unfrozen_or_lies_outside_the_model_gets_its_gradient(replays, device):
    def job():
        prompt = torch.ones(32, device=device, requires_grad=True)
        model = mlp().to(device)
        model.register_forward_pre_hook(lambda _, inputs: inputs[0] * prompt)
        for step in range(16):
            model[0].requires_grad_(step > 8)
            model(torch.randn(4, 32, device=device)).square().sum().backward()
        return prompt.grad, [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(*twins(job, remedies=GRAPHS, device=device)[:2])
    assert replays


class Views(nn.Linear):
    def forward(self, x):
        output = super().forward(x) * 2
        return output, output[:, :2]


@pytest.mark.parametrize("device", DEVICES)
def test_outputs_that_are_views_stay_views(device):
    def job():
        model = Views(4, 4).to(device)
        with torch.no_grad():
            outputs = [model(torch.randn(2, 4, device=device)) for _ in range(12)]
        return [(part.zero_(), whole)[1] for whole, part in outputs]

    plain, graphed, said = twins(job, remedies=GRAPHS, device=device)
    torch.testing.assert_close(plain, graphed)
    assert said.count("returns a view") == 1


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.first(x).tanh(), self.second(x).tanh()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("remedies", [["compile"], ["compile", "cuda-graphs"]])
def test_an_unused_output_gives_no_gradient_and_a_penalty_the_right_one(remedies, device):
    def job():
        model, unused = TwoHeads().to(device), []
        for step in range(12):
            x = torch.randn(2, 4, device=device, requires_grad=True)
            loss = model(x)[0].square().sum()
            if step > 9:
                loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            loss.backward()
            unused.append(model.second.weight.grad is None)
        return model.first.weight.grad, unused

    plain, traced, said = twins(job, remedies=remedies, device=device)
    torch.testing.assert_close(plain, traced)
    assert "ampdoctor" not in said  # a CUDA build of torch warns of a missing GPU as it compiles


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_recurrent_layer_trains_as_written(dropout):
    def job():
        model = nn.LSTM(16, 16, 2, dropout=dropout).cuda()
        torch.cuda.manual_seed(1)
        for _ in range(10):
            model(torch.ones(5, 4, 16, device="cuda"))[0].sum().backward()
        return [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(*twins(job, remedies=GRAPHS, device="cuda")[:2])


@pytest.mark.parametrize("device", DEVICES)
def test_a_library_model_is_replayed(replays, device):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)

    def job():
        model = transformers.BertForSequenceClassification(config).to(device)
        for _ in range(9):
            tokens = torch.randint(8, (2, 4), device=device)
            model(tokens, labels=tokens[:, 0] % 2).loss.backward()
        return [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(*twins(job, remedies=GRAPHS, device=device)[:2])
    assert replays


@pytest.mark.parametrize("device", DEVICES)
def test_an_autocast_inside_a_compiled_model_follows_the_recipes_precision(device):
    class Prepared(nn.Linear):
        def forward(self, x):
            with torch.autocast(device, torch.bfloat16):
                return super().forward(x).float()

    model, x = Prepared(8, 8).to(device), torch.randn(4, 8, device=device)
    with applied("fp32", ["compile"], device) as said:
        outputs = [model(x) for _ in range(6)]
    torch.testing.assert_close(outputs[-1], nn.Linear.forward(model, x))
    assert said.getvalue() == ""


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_sees_new_weights_after_a_compiled_model_with_blocks_of_its_own(device):
    class Nested(nn.Linear):
        def forward(self, x):
            with torch.autocast(device, torch.bfloat16):
                hidden = super().forward(x)
                with torch.autocast(device, enabled=False):
                    exact = x @ self.weight
                return hidden, exact, x @ self.weight

    model, other, x = Nested(8, 8).to(device), nn.Linear(8, 8, bias=False).to(device), torch.ones(4, 8, device=device)
    with applied(remedies=["compile"], device=device) as said:
        *_, outputs = (model(x) for _ in range(8))
        for gain in (1, 0):
            other.weight.data *= gain
            with torch.autocast(device, torch.bfloat16):
                last = other(x)
    assert [each.dtype for each in outputs] == [torch.bfloat16, torch.float32, torch.bfloat16]
    assert not last.any() and said.getvalue() == ""


@pytest.mark.parametrize("device", DEVICES)
def test_state_that_is_marked_as_static_advances_once_a_call(replays, device):
    def job():
        model, count = mlp().to(device), torch.zeros((), device=device)
        torch._dynamo.mark_static_address(count, guard=True)
        model.register_forward_hook(lambda _, __, output: output * count.add_(1))
        return [model(torch.ones(2, 32, device=device)).detach() for _ in range(8)], count

    torch.testing.assert_close(*twins(job, remedies=GRAPHS, device=device)[:2])
    assert replays


def test_an_error_inside_a_traced_autocast_block_leaves_autocast_off():
    class Lookup(nn.Embedding):
        def forward(self, index):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(index) @ self.weight

    model = Lookup(4, 4)
    with applied(remedies=GRAPHS):
        model(torch.tensor([0])), model(torch.tensor([0]))
        with pytest.raises(IndexError):
            model(torch.tensor([9]))
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype is torch.float32


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("every", "is_replayed"), [(1, True), (8, False)], ids=["in each step", "in rollouts"])
def test_calls_without_gradients_are_replayed_only_if_they_belong_to_the_step(replays, device, every, is_replayed):
    model, x = mlp().to(device), torch.ones(8, 32, device=device)
    with applied(remedies=GRAPHS, device=device):
        for step in range(1, 17):
            model(x).sum().backward()
            before = len(replays)
            with torch.no_grad():
                for _ in range(0 if step % every else every):
                    model(x)
    assert before > 0 and (len(replays) > before) == is_replayed


@pytest.mark.parametrize("device", DEVICES)
def test_torchs_own_transformer_is_replayed_though_it_inspects_its_mask(monkeypatch, device):
    weights = []
    monkeypatch.setattr(
        Graph, "replay", lambda graph, x, real=Graph.replay: weights.append(len(graph._sources)) or real(graph, x)
    )

    def job():
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        model, x = nn.TransformerEncoder(layer, 2).to(device), torch.randn(3, 5, 8, device=device)
        causal = nn.Transformer.generate_square_subsequent_mask(5, device)
        for mask in [causal] * 6 + [causal.T.contiguous()] * 2:
            (model(x, mask=mask) * x).sum().backward()
        return [weight.grad for weight in model.parameters()]

    plain, replayed, said = twins(job, remedies=GRAPHS, device=device)
    torch.testing.assert_close(replayed, plain, atol=1e-4, rtol=1e-4)
    assert max(weights) == len(plain) and not said
