"""Remedies and the numerical check, on the real probe in this process."""

import contextlib
import copy
import gc
import json
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import recent
from in_process import DEVICES, PLAN, Alternating, Images, checked, mlp, running, trainer
from torch import nn
from torch.nn import functional

from ampdoctor.probe import private, remedies
from ampdoctor.record.setting import Setting
from ampdoctor.tune.safety import compare_curves, curve_of, judge_numbers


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


class OneLogitOff(remedies.Remedy):
    def wrap(self, model, call):
        return lambda x: call(x) + functional.one_hot(torch.tensor(0), 50_000)


def test_a_fault_in_the_one_output_that_matters_is_rejected_by_the_loss(monkeypatch):
    plant_faulty(monkeypatch, OneLogitOff)
    model = nn.Linear(32, 50_000)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        functional.cross_entropy(model(torch.randn(4, 32)).float(), torch.zeros(4, dtype=torch.long)).backward()
        optimizer.step()

    assert "its losses differ" in checked(step, "bf16", "faulty").reason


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


def test_a_model_that_has_converged_in_half_precision_passes():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU())
    # The loss wants the first unit off, which it is only in bf16.
    model[0].weight.data = torch.tensor([[1 + 2**-10, -1], [1, 1]])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            output = model(torch.ones(1, 2))
        (1 + output.float() @ torch.tensor([1, 1e-3])).backward()
        optimizer.step()

    assert checked(step, "bf16").passed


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


def test_a_loss_that_rests_on_two_logits_is_not_judged_by_their_luck():
    model = nn.Linear(2, 3, bias=False)
    # Rounding the weights happens to leave the two leading logits alone, while bf16 rounds the first from 16.0625.
    model.weight.data = torch.tensor([[16, 2**-4], [12, 0], [4.014, 0]])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        functional.cross_entropy(model(torch.ones(1, 2)).float(), torch.tensor([0])).backward()
        optimizer.step()

    check = checked(step, "bf16")
    assert check.passed, check.reason
    assert check.errors["loss"][0] > 8 * 2**-8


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
@pytest.mark.parametrize("names", [("fp8-linear",), ("fp8-linear", "compile")])
def test_fp8_keeps_its_own_bounds_and_not_those_of_bf16(names):
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    with running(trainer(nn.Sequential(nn.Linear(2048, 2048)), (64, 2048), "cuda"), "bf16", *names) as order:
        assert order("block", settle=0, steps=3)["problem"] is None
        assert judge_numbers(order("check", steps=1, mantissa_bits=3), 3).passed
        assert not judge_numbers(order("check", steps=1, mantissa_bits=7), 7).passed


def test_weights_that_the_script_unfreezes_go_back_to_fp32():
    model = mlp()
    model[0].requires_grad_(False)
    with running(
        trainer(model, (4, 32), optimizer=torch.optim.SGD(model[2].parameters(), 0.1)), "bf16", "half-weights"
    ) as order:
        order("block", settle=0, steps=6)
        assert model[0].weight.dtype == torch.bfloat16
        model.requires_grad_(True)
        order("block", settle=0, steps=6)
        assert model[0].weight.dtype == model[0].weight.grad.dtype == torch.float32


def test_half_weights_suit_a_script_that_forgot_no_grad_and_keep_their_address(monkeypatch):
    monkeypatch.setattr(gc, "get_objects", list)  # another test's optimizer would pass for a sign of training
    model = mlp()
    with running(lambda: model(torch.ones(2, 32)), "bf16", "half-weights", "no-grad") as order:
        order("block", settle=0, steps=6)
        stored = model[0].weight.data
        assert judge_numbers(order("check", steps=1, mantissa_bits=7), 7).passed
        assert (stored.dtype, stored.data_ptr()) == (torch.bfloat16, model[0].weight.data_ptr())


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.LSTMCell(8, 8), (torch.zeros(4, 8), torch.zeros(4, 8))
        self.register_buffer("level", torch.ones(()))

    def forward(self, x):
        self.level = -self.level
        self.state = self.cell(x, self.state)
        return self.level * self.state[0]


def test_the_check_neither_advances_nor_is_misled_by_a_state_that_the_model_carries():
    model, levels = Stateful(), []
    train = trainer(model, (4, 8))

    def step():
        model.state = tuple(each.detach() for each in model.state)
        train()
        levels.append(float(model.level))

    check = checked(step, "ieee")
    assert check.passed
    assert check.errors["outputs"][1] < 1e-3
    assert levels == [(-1) ** (1 + number) for number in range(len(levels))]


def test_an_optimizer_that_the_script_never_steps_need_not_change_the_weights():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    assert checked(lambda: model(torch.ones(2, 32)), "bf16").passed
    assert "no longer changes" in checked(trainer(model, (2, 32), optimizer=optimizer), "bf16").reason


def compared(step, precision="bf16"):
    """The quantities that were compared, for each model in the order of its first call."""
    with running(step, precision) as order:
        reply = order("check", steps=1, mantissa_bits=7)
    assert judge_numbers(reply, 7).passed, reply
    by_model = sorted(reply["comparisons"], key=lambda each: each["model"])
    return [sorted({"outputs", "gradients"} & set(each)) for each in by_model]


def test_the_check_covers_frozen_models_before_and_after_the_one_that_learns():
    backbone, head, judge = mlp().requires_grad_(False), nn.Linear(8, 32), mlp().requires_grad_(False)

    def step():
        judge(head(backbone(torch.randn(16, 32)))).square().mean().backward()

    assert compared(step) == [["outputs"], ["gradients", "outputs"], ["gradients", "outputs"]]


def test_the_check_waits_for_a_generator_whose_first_outputs_are_detached():
    generator, critic = nn.Linear(8, 32), mlp()

    def step():
        for _ in range(3):
            critic(generator(torch.randn(16, 8)).detach()).square().mean().backward()
        critic(generator(torch.randn(16, 8))).square().mean().backward()

    assert compared(step) == 2 * [["gradients", "outputs"]]


def test_a_fault_in_a_steps_second_model_is_rejected(monkeypatch):
    class StaleHead(StaleInput):
        def wrap(self, model, call):
            return super().wrap(model, call) if model is head else call

    body, head = mlp(), nn.Linear(8, 8)
    plant_faulty(monkeypatch, StaleHead)

    def step():
        features = body(torch.randn(16, 32))
        (features + head(features.detach())).square().mean().backward()

    assert "outputs differ" in checked(step, "bf16", "faulty").reason


@pytest.mark.parametrize(
    ("device", "names"),
    [
        ("cpu", ()),
        pytest.param("cpu", ("compile",), marks=[pytest.mark.slow, recent]),
        pytest.param("cuda", ("cuda-graphs",), marks=pytest.mark.gpu),
    ],
)
def test_a_model_that_samples_even_in_eval_mode_passes(device, names):
    class Sampling(nn.Linear):
        def forward(self, x):
            mean, level = super().forward(x), torch.randint(1, 4, (len(x), 1), device=x.device)
            return mean + level * torch.randn_like(mean) * torch.rand(mean.shape, dtype=mean.dtype, device=x.device)

    check = checked(trainer(Sampling(32, 8).eval(), (16, 32), device), "bf16", *names)
    assert check.passed, check
    assert not torch.equal(torch.randn(9), torch.randn(9))


@recent
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("weight", "clips"), [(1e-9, False), (1e-9, True), (1.0, False)])
def test_added_loss_scaling_rises_at_once_for_tiny_gradients_and_skips_no_update(device, weight, clips):
    model = mlp().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-20)

    def step():
        optimizer.zero_grad()
        (weight * model(torch.randn(16, 32, device=device)).square().mean()).backward()
        clips and nn.utils.clip_grad_norm_(model.parameters(), 1e-15)
        optimizer.step()

    with running(step, "fp16") as order:
        assert order("block", settle=0, steps=4)["skipped"] == 0
        check = judge_numbers(order("check", steps=3, mantissa_bits=10), 10)
        assert check.passed, check
        assert order("block", settle=0, steps=60)["skipped"] == 0


@recent
@pytest.mark.parametrize("settle", [0, 1])
@pytest.mark.parametrize("clips", [False, True])
def test_raising_the_loss_scale_waits_until_a_profile_is_over(settle, clips, tmp_path, monkeypatch):
    monkeypatch.setitem(PLAN, "folder", str(tmp_path))
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-20)

    def step():
        optimizer.zero_grad()
        (1e-9 * model(torch.randn(16, 32)).square().mean()).backward()
        clips and nn.utils.clip_grad_norm_(model.parameters(), 1e-15)
        optimizer.step()

    with running(step, "fp16") as order:
        trace = Path(order("profile", settle=settle, steps=2)["trace"])
        names = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
        assert "aten::max" not in names
        assert names.count("aten::_amp_update_scale_") == 1 + settle
        order("block", settle=0, steps=4)
        check = judge_numbers(order("check", steps=3, mantissa_bits=10), 10)
        assert check.passed, check


@pytest.mark.parametrize(
    ("quantity", "errors", "passes"),
    [
        ("gradients", [0, 9, 0], True),
        ("gradients", [9, 9, 0], False),
        ("gradients", [0, None, 0], False),
        ("outputs", [0, 9, 0], False),
    ],
)
def test_only_a_gradient_may_be_off_in_a_single_step(quantity, errors, passes):
    steps = [{quantity: error, "vanished": error == 9} for error in errors]
    assert judge_numbers({"updated": True, "comparisons": steps}, 7).passed == passes
