"""Remedies and the numerical check, on the real probe in this process."""

import contextlib
import copy
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
from conftest import recent
from torch import nn
from torch.nn import functional

from ampdoctor.probe import private, remedies
from ampdoctor.probe.graphs import _aliased, _Graph
from ampdoctor.probe.local import LocalLoop
from ampdoctor.probe.tensors import laid_out_as
from ampdoctor.record.setting import Setting
from ampdoctor.tune.safety import compare_curves, curve_of, judge_numbers

PLAN = {"relaxed": False, "cycle": None, "lowest_level": 0, "seed": None, "setting": None}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def trainer(model, shape, device="cpu", scale=1.0, optimizer=None):
    model.to(device)
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        model(scale * torch.randn(shape, device=device)).square().mean().backward()
        optimizer.step()

    return step


@contextlib.contextmanager
def running(step, precision, *names, **options):
    torch.manual_seed(0)
    loop = LocalLoop(step, PLAN)
    setting = {"precision": precision, "remedies": [{"name": name, "options": options} for name in names]}
    try:
        loop.first_step()
        yield lambda do, **order: loop.carry_out({"do": do, "setting": setting, **order})
    finally:
        loop.close()


def checked(step, precision, *names, **options):
    bits = {"bf16": 7, "fp16": 10, "ieee": 23}[precision]
    with running(step, precision, *names, **options) as order:
        problem = order("block", settle=0, steps=6)["problem"]
        return problem or judge_numbers(order("check", steps=3, mantissa_bits=bits), bits)


def mlp(*between):
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), *between, nn.Linear(64, 8))


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), nn.Linear(288, 4)

    def forward(self, x):
        return self.head(self.features(x).view(len(x), -1))


class Attention(nn.Linear):
    def forward(self, x):
        return functional.scaled_dot_product_attention(*super().forward(x).chunk(3, -1), is_causal=True)


class Gather(nn.Linear):
    def forward(self, x):
        return super().forward(x).gather(0, torch.zeros(9, 8, dtype=torch.long, device=x.device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["ieee", "bf16"])
@pytest.mark.parametrize(
    ("name", "options", "make", "shape"),
    [
        ("pad-linear", {}, lambda: nn.Linear(301, 1001), (256, 301)),
        ("channels-last", {}, Images, (4, 3, 8, 8)),
        ("reshape-attention", {}, lambda: Attention(8, 15), (2, 6, 8)),
        ("fp32-operators", {"operators": ["gather"]}, lambda: Gather(8, 8), (4, 8)),
        ("fp32-modules", {"modules": ["0"]}, mlp, (16, 32)),
        pytest.param("fused-optimizer", {}, lambda: mlp(nn.Dropout()), (16, 32), marks=recent),
    ],
)
def test_remedies_keep_the_numbers(name, options, make, shape, precision, device):
    check = checked(trainer(make(), shape, device), precision, name, **options)
    assert check.passed, check
    assert check.errors.keys() == {"outputs", "loss", "gradients"}


@recent
def test_remedies_take_effect_and_leave_no_trace_in_a_pickle():
    model, seen = Images(), {}
    model.features[1].register_forward_pre_hook(lambda _, inputs: seen.update(stride=inputs[0].stride(1)))
    model.head.register_forward_hook(lambda *args: seen.update(head=args[2].dtype))
    optimizer = torch.optim.AdamW(model.parameters())
    step = trainer(model, (4, 3, 8, 8), optimizer=optimizer)
    with running(step, "bf16", "channels-last", "fp32-modules", "fused-optimizer", modules=["head"]) as order:
        order("block", settle=0, steps=1)
        assert seen == {"stride": 1, "head": torch.float32}
        assert optimizer.param_groups[0]["fused"]
        assert all(tensor.is_contiguous() for tensor in model.state_dict().values())
        assert b"ampdoctor" not in pickle.dumps(model.features[0])
    assert not optimizer.param_groups[0]["fused"]


def test_only_weights_that_never_change_are_stored_in_half():
    frozen, teacher = mlp().requires_grad_(False), mlp().requires_grad_(False)

    def step():
        frozen(torch.ones(2, 32)), teacher(torch.ones(2, 32))
        teacher[0].weight.data.mul_(0.99)

    with running(step, "bf16", "half-weights") as order:
        order("block", settle=0, steps=6)
        assert (frozen[0].weight.dtype, teacher[0].weight.dtype) == (torch.bfloat16, torch.float32)
    assert frozen[0].weight.dtype == torch.float32


def test_half_weights_follow_an_autocast_inside_the_model():
    class Prepared(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x).float()

    model = Prepared(8, 8).requires_grad_(False)
    with running(lambda: model(torch.ones(2, 8)), "as-written", "half-weights") as order:
        order("block", settle=0, steps=6)
        assert model.weight.dtype == torch.bfloat16


def test_the_check_survives_a_loss_that_is_scaled_in_place():
    model = nn.Sequential(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        loss = model(torch.ones(8))
        loss *= 2
        loss.backward()
        optimizer.step()

    assert "gradients" in checked(step, "bf16").errors


@recent
def test_added_loss_scaling_gives_clipping_the_true_gradients():
    model, norms = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def step():
        optimizer.zero_grad()
        model(torch.ones(2, 32)).square().mean().backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 1e9)))
        optimizer.step()

    with running(step, "fp16") as order:
        order("block", settle=0, steps=2)
    assert norms[-1] == pytest.approx(norms[0], rel=0.01)


@recent
def test_an_overflowing_fp16_run_is_rejected():
    assert not checked(trainer(mlp(), (16, 32), scale=1e5), "fp16").passed
    assert checked(trainer(mlp(), (16, 32)), "fp16").passed


def test_a_padding_that_changes_the_logits_is_rejected(monkeypatch):
    pad = functional.pad
    monkeypatch.setattr(functional, "pad", lambda tensor, sizes: pad(tensor, sizes, value=0.1))
    assert "outputs differ" in checked(trainer(nn.Linear(301, 1001), (256, 301)), "bf16", "pad-linear").reason


class Alternating(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + self.calls % 2)


class StaleInput(remedies.Remedy):
    def wrap(self, model, call):
        return lambda x: call(vars(self).setdefault("first", x))


class FrozenPython(remedies.Remedy):
    def wrap(self, model, call):
        return lambda x: 2 * functional.linear(x, model.weight, model.bias)


def plant_faulty(monkeypatch, fault):
    monkeypatch.setitem(sys.modules, f"{remedies.__name__}.faulty", SimpleNamespace(ABOUT={}, Implementation=fault))


@pytest.mark.parametrize(
    ("fault", "make", "reason"),
    [(StaleInput, mlp, "its outputs differ"), (FrozenPython, lambda: Alternating(32, 8), "no longer advances")],
)
def test_a_replay_of_stale_input_or_frozen_control_flow_is_rejected(monkeypatch, fault, make, reason):
    plant_faulty(monkeypatch, fault)
    assert reason in checked(trainer(make(), (16, 32)), "bf16", "faulty").reason
    assert checked(trainer(make(), (16, 32)), "bf16").passed


@pytest.mark.gpu
def test_cuda_graphs_pass_the_check_and_a_stale_one_does_not(monkeypatch):
    assert checked(trainer(mlp(nn.Dropout()), (16, 32), "cuda"), "bf16", "cuda-graphs").passed
    assert "would freeze" in checked(trainer(Alternating(32, 8), (16, 32), "cuda"), "bf16", "cuda-graphs")
    forward = _Graph.run_forward
    monkeypatch.setattr(_Graph, "run_forward", lambda graph, tensors: forward(graph, []))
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
def test_a_model_that_was_moved_to_the_gpu_can_be_checked():
    assert checked(trainer(mlp(), (16, 32)), "bf16", "move-to-gpu").passed


class Vanishing(remedies.Remedy):
    def wrap(self, model, call):
        return lambda x: (output := call(x)).detach() + 1e-3 * (output - output.detach())


def test_a_model_that_amplifies_any_rounding_passes_unless_its_gradients_vanish(monkeypatch):
    def chaotic():
        layers = [nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(50)]
        model = nn.Sequential(*layers, nn.Linear(32, 8))
        return trainer(model, (16, 32), optimizer=torch.optim.SGD(model.parameters(), lr=1e-6))

    check = checked(chaotic(), "bf16")
    assert check.passed
    assert check.errors["gradients"][0] > 1
    plant_faulty(monkeypatch, Vanishing)
    assert checked(chaotic(), "ieee", "faulty").reason == "its gradients vanish"


@recent
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_direct_update_equals_torchs_fused_one(monkeypatch, device, kind):
    start, finals, direct, hooked = mlp(nn.LayerNorm(64)).to(device), [], [], []
    monkeypatch.setattr(private, "fused_adam", lambda *args, real=private.fused_adam: direct.append(real(*args)))
    for names in ((), ("fused-optimizer",)):
        model = copy.deepcopy(start)
        model[0].bias.requires_grad = False
        groups = [{"params": model[:2].parameters(), "betas": (0.5, 0.9)}, {"params": model[2:].parameters()}]
        optimizer = kind(groups, weight_decay=0.3, fused=not names)
        train = trainer(model, (16, 32), device, optimizer=optimizer)

        def step(train=train, optimizer=optimizer):
            train()
            optimizer.param_groups[1]["lr"] *= 0.9

        with running(step, "ieee", *names) as order:
            order("block", settle=0, steps=4)
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            order("block", settle=0, steps=4)
            optimizer.register_step_post_hook(lambda *_, names=names: hooked.append(names))
            order("block", settle=0, steps=2)
            finals.append(copy.deepcopy(model.state_dict()))
    torch.testing.assert_close(*finals, atol=1e-6, rtol=1e-5)
    assert len(direct) >= 12
    assert hooked.count(()) == hooked.count(("fused-optimizer",)) > 0


def test_a_model_that_has_learned_its_batch_by_heart_passes():
    model, x, y = mlp(), torch.randn(16, 32), torch.randn(16, 8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def step():
        optimizer.zero_grad()
        functional.mse_loss(model(x), y).backward()
        optimizer.step()

    with running(step, "bf16") as order:
        order("block", settle=0, steps=300)
        assert all(judge_numbers(order("check", steps=1, mantissa_bits=7), 7).passed for _ in range(10))


@pytest.mark.parametrize(("noise", "strays"), [(0.0, True), (100.0, False)])
def test_a_recipe_is_blamed_for_its_curve_only_beyond_chance(noise, strays):
    class InProcess(contextlib.ExitStack):
        """Stands for the bench and its session. bf16 has a loss 30 higher, and another seed adds `noise`."""

        lifetime, options = None, SimpleNamespace(progress=lambda _: None)
        session, turn_for = property(lambda self: self), contextlib.nullcontext

        def launch_for(self, arm, fresh, seed):
            self.close()
            model, offset = nn.Linear(1, 1), 10 + 30 * (arm.setting.precision == "bf16")

            def step():
                (0 * model(torch.ones(1)).sum() + offset + noise * torch.initial_seed()).backward()

            self.order = self.enter_context(running(step, arm.setting.precision))

        def send(self, arm, order, steps):
            return [self.order(**order)]

    with InProcess() as bench:
        curve = compare_curves(bench, Setting("bf16"), 20)
    assert (curve.follows, curve.strays) == (False, strays)


def test_curves():
    falling = [10 / (1 + step) for step in range(100)]
    assert curve_of(falling, [1.01 * loss for loss in falling]).follows
    flat = curve_of(falling, [10.0] * 100)
    assert flat.strays
    flat.chance_gap = flat.largest_gap
    assert (flat.follows, flat.strays) == (False, False)
    assert not curve_of(falling, [*falling[:99], None]).follows


@pytest.mark.gpu
def test_a_compiled_model_under_cuda_graphs():
    assert checked(trainer(mlp(), (16, 32), "cuda"), "bf16", "compile", "cuda-graphs").passed


@pytest.mark.gpu
@pytest.mark.parametrize("names", [("fp8-linear",), ("fp8-linear", "compile")])
def test_fp8_keeps_its_own_bounds_and_not_those_of_bf16(names):
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    with running(trainer(nn.Sequential(nn.Linear(2048, 2048)), (64, 2048), "cuda"), "bf16", *names) as order:
        assert order("block", settle=0, steps=3)["problem"] is None
        assert judge_numbers(order("check", steps=1, mantissa_bits=3), 3).passed
        assert not judge_numbers(order("check", steps=1, mantissa_bits=7), 7).passed


@pytest.mark.parametrize(("shape", "copies"), [((4, 3, 1, 1), False), ((4, 1, 3, 3), False), ((4, 3, 3, 3), True)])
def test_a_gradient_takes_its_weights_layout_and_is_copied_only_if_it_must_be(shape, copies):
    weight = torch.empty(shape)
    gradient = torch.empty(shape, memory_format=torch.channels_last).normal_()
    result = laid_out_as(weight, gradient)
    assert result.stride() == weight.stride() != gradient.stride()
    assert torch.equal(result, gradient)
    assert (result.data_ptr() != gradient.data_ptr()) == copies
