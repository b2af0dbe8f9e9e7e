"""A recipe's precision: the script sees true gradients, and keeps its weights, its hooks and its fp32 regions."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import recent
from in_process import DEVICES, mlp, running, trainer
from recipes import applied, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampdoctor.probe import wire
from ampdoctor.probe.core.policy import policy_for
from ampdoctor.probe.torch import tf32

pytestmark = recent


def assert_near(plain, other, tolerance):
    plain, other = (torch.cat([each.flatten().double() for each in side]) for side in (plain, other))
    assert plain.norm() > 0 and (plain - other).norm() <= tolerance * plain.norm()


class Sized(torch.optim.SGD):
    def step(self, closure=None, factor=1.0):
        loss = closure() if closure else None
        for weight in self.param_groups[0]["params"]:
            weight.data -= 0.01 * factor * weight.grad
        return loss


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient.clamp(-0.01, 0.01))


def watch_accumulator(model, seen):
    model.node = model[0].weight.view_as(model[0].weight).grad_fn.next_functions[0][0]
    model.node.register_hook(lambda *_: seen.append(model[0].weight.grad.clone()))


def watch_activation(model, seen):
    model[0].register_forward_hook(lambda *args: args[2].register_hook(lambda g: seen.append(g.float())) and None)


WATCHERS = {
    "a weight's hook": lambda model, seen: model[0].weight.register_hook(lambda g: seen.append(g.clone())),
    "after accumulation": lambda model, seen: model[0].weight.register_post_accumulate_grad_hook(
        lambda weight: seen.append(weight.grad.clone())
    ),
    "the accumulator": watch_accumulator,
    "an activation": watch_activation,
    "a module": lambda model, seen: model[2].register_full_backward_hook(lambda _, g, __: seen.append(g[0].float())),
    "a node": lambda model, seen: model[0].register_forward_hook(
        lambda *args: args[2].grad_fn.register_prehook(lambda g: seen.append(g[0].float())) and None
    ),
    "a function": lambda model, seen: model[0].register_forward_hook(lambda *args: Clipped.apply(args[2])),
}


@pytest.mark.parametrize("watcher", WATCHERS)
def test_no_hook_sees_a_scaled_gradient(watcher):
    def job():
        model, seen = mlp(), []
        WATCHERS[watcher](model, seen)
        for _ in range(5):
            model(torch.randn(16, 32)).square().sum().backward()
        return [*seen, model[0].weight.grad]

    assert_near(*twins(job, "fp16")[:2], 0.01)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weight", [1e-12, 1.0, 1e6])
@pytest.mark.parametrize("how", ["options", "closure", "grad"])
def test_gradients_of_any_size_survive_fp16_from_the_first_step(how, weight, device):
    def job():
        model, gradients = mlp().to(device), []
        optimizer = Sized(model.parameters())

        def loss():
            return weight * model(torch.randn(16, 32, device=device)).square().mean()

        for _ in range(8):
            optimizer.zero_grad()
            if how == "grad":
                gradients += torch.autograd.grad(loss(), list(model.parameters()))
                continue
            if how == "options":
                loss().backward()
            optimizer.step((lambda: loss().backward()) if how == "closure" else None, factor=1 / weight)
            gradients += [each.grad for each in model.parameters()]
        return gradients

    plain, scaled, said = twins(job, "fp16", device=device)
    assert_near(plain, scaled, 0.01)
    assert said == ""


def test_fp16_steps_aside_before_values_that_it_cannot_hold_reach_the_weights():
    model = mlp()
    step = trainer(model, (16, 32), scale=1e6)
    with applied("fp16") as said:
        for _ in range(5):
            step()
        assert model(torch.full((1, 32), 1e6)).isfinite().all()
    assert said.getvalue().count("fp16 steps aside") == 1


def test_the_added_scale_outlasts_any_run_of_broken_batches():
    model, sizes = mlp(), iter([torch.nan] * 200 + [1.0] * 4)

    def step():
        model.zero_grad()
        (model(torch.randn(16, 32)).square().mean() * next(sizes)).backward()

    with running(step, "fp16") as order:
        order(wire.TimeBlock(203))
        assert 0 < model[0].weight.grad.norm() < 10


def test_the_scripts_scaler_still_skips_a_bad_batch_under_bf16():
    model = mlp()
    with applied("bf16"):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        scaler.scale(model(torch.full((1, 32), torch.nan)).sum()).backward()
        scaler.step(optimizer)
    assert model[0].weight.isfinite().all()


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 1)
        self.head.bias.data.fill_(1000)

    def forward(self, x):
        hidden = self.body(x)
        with torch.autocast("cpu", enabled=False):
            return self.head(hidden) + (hidden.sum(1, keepdim=True) + 1000)


@pytest.mark.parametrize("where", ["inside the model", "around a model"])
def test_a_region_with_autocast_off_stays_in_fp32(where):
    model, x = Offset(), torch.randn(32, 8)
    with applied("bf16") as said:
        if where == "inside the model":
            output = model(x)
        else:
            hidden = model.body(x)
            with torch.autocast("cpu", enabled=False):
                output = model.head(hidden)
    assert (len(output.unique()), said.getvalue()) == (32, "")


class WithLoss(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return logits, logits.float().square().sum()


@pytest.mark.parametrize("how", ["retain_grad", "hook", "grad"])
def test_the_gradient_of_an_output_that_feeds_the_models_own_loss(how):
    def job():
        (logits, loss), seen = WithLoss(8, 8)(torch.randn(4, 8)), []
        if how == "grad":
            return torch.autograd.grad(loss, logits)
        logits.retain_grad() if how == "retain_grad" else logits.register_hook(seen.append)
        (loss + logits.sum()).backward()
        return seen or [logits.grad]

    assert_near(*twins(job, "bf16")[:2], 0.02)


class Recomputed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.block, self.reentrant = nn.Linear(32, 32), mlp(nn.BatchNorm1d(64)), reentrant

    def forward(self, x):
        return checkpoint(self.block, self.first(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_cast_weights_keep_their_dtype_and_statistics_and_survive_checkpointing(reentrant):
    def job():
        model, dtypes = Recomputed(reentrant).bfloat16(), []
        model.first.register_forward_hook(lambda *args: dtypes.append(args[2].dtype))
        for _ in range(3):
            model(torch.randn(16, 32).bfloat16()).float().square().mean().backward()
        assert {value.dtype for value in model.state_dict().values()} == {torch.bfloat16, torch.int64}
        return [model.block[2].running_mean, model.first.weight.grad], dtypes[-1]

    (plain, _), (copied, dtype), said = twins(job, "fp32")
    assert_near(plain, copied, 0.05)
    assert (dtype, said) == (torch.float32, "")


def test_a_variant_keeps_hooks_on_the_accumulators_of_cast_weights():
    model, seen, dtypes = mlp().bfloat16(), [], []
    watch_accumulator(model, seen)
    model[0].register_forward_hook(lambda *args: dtypes.append(args[2].dtype))
    with running(lambda: model(torch.ones(2, 32).bfloat16()).sum().backward(), "fp32") as order:
        order(wire.TimeBlock(4))
    assert (len(seen), dtypes[-1]) == (5, torch.float32)


def test_a_call_that_fails_under_the_recipe_alone_ends_the_recipe_and_not_the_job():
    class ToNumPy(nn.Linear):
        def forward(self, x):
            return super().forward(x).detach().numpy()

    model = ToNumPy(2, 2)
    with applied("bf16") as said:
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(3))
        assert said.getvalue() == ""
        assert [model(torch.ones(2)).dtype for _ in range(2)] == 2 * ["float32"]
    assert said.getvalue().count("bf16 steps aside") == 1


def test_medium_matmul_precision_comes_back_as_it_was():
    torch.set_float32_matmul_precision("medium")
    try:
        switch, before = tf32.Switch(), copy.copy(tf32.read())
        for precision in ("ieee", "as-written"):
            switch.hold(policy_for(precision, False))
        assert (torch.get_float32_matmul_precision(), tf32.read()) == ("medium", before)
        switch.hold_cpu(policy_for("fp32", False))
        assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        switch.hold_cpu(policy_for("as-written", False))
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


class CastsItsInput(nn.Linear):
    def forward(self, x):
        x = x.to(torch.bfloat16)
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


def test_a_model_that_casts_its_input_for_its_own_autocast_follows_from_the_first_call():
    with applied("fp32") as said, torch.no_grad():
        model = CastsItsInput(4, 4)
        assert [model(torch.ones(2, 4)).dtype for _ in range(2)] == [torch.float32] * 2
    assert said.getvalue() == ""


@pytest.mark.parametrize(("thread", "expected"), [("MainThread", [False, True]), ("other_0", [True, False])])
def test_only_the_recipes_thread_changes_precision(thread, expected):
    model, x = mlp(), torch.randn(4, 32)
    plain = model(x)
    with applied("bf16", thread=thread), ThreadPoolExecutor(1, "other") as pool:
        rounds = [[pool.submit(model, x).result(), model(x)] for _ in range(2)]
    assert [[not output.equal(plain) for output in outputs] for outputs in rounds] == [expected] * 2


@pytest.mark.parametrize("remedies", [[], ["fused-optimizer"], ["channels-last"]])
def test_a_training_jobs_rollouts_get_no_autocast_and_its_teacher_does(remedies):
    student, teacher, x, seen = nn.Linear(8, 8), nn.Linear(8, 8), torch.ones(2, 8), {}
    for model in (student, teacher):
        model.register_forward_hook(lambda model, *_: seen.update({model: torch.is_autocast_cpu_enabled()}))
    with applied("bf16", remedies):
        for _ in range(6):
            with torch.no_grad():
                target = teacher(x)
            (student(x) - target).sum().backward()
        assert seen == {student: True, teacher: True}
        with torch.no_grad():
            assert torch.equal(student(x), nn.functional.linear(x, student.weight, student.bias))


@pytest.mark.parametrize(("later", "dtype"), [([False], torch.bfloat16), ([False, True], torch.float32)])
def test_a_variant_holds_after_the_script_flips_autocast_unless_one_step_has_it_both_ways(later, dtype):
    model, computed_in, steps = nn.Linear(8, 8), {}, iter([[True]] * 8 + [later] * 20)
    model.register_forward_hook(lambda _, __, output: computed_in.update({amp[0]: output.dtype}))
    amp = [True]

    def step():
        losses = []
        for amp[0] in next(steps):
            with torch.autocast("cpu", enabled=amp[0]):
                losses.append(model(torch.ones(2, 8)).sum())
        sum(losses).backward()

    with running(step, "bf16") as order:
        order(wire.TimeBlock(16))
    assert computed_in[False] is dtype


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="this torch has no unset state")
@pytest.mark.parametrize("before", ["none", "ieee"])
def test_tf32_goes_back_to_unset_which_the_compilers_cache_tells_from_off(before):
    with applied(None):
        torch.backends.cuda.matmul.fp32_precision, switch, seen = before, tf32.Switch(), []
        for precision in ("tf32", "ieee", "tf32", "as-written"):
            switch.hold(policy_for(precision, False))
            seen.append(torch.backends.cuda.matmul.fp32_precision)
        assert (seen, torch.backends.cuda.matmul.allow_tf32) == (["tf32", before] * 2, False)
