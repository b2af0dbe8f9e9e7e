"""The memory ledger and the inspection of values, on steps whose right answers are known."""

import pytest
import torch
from conftest import recent
from in_process import DEVICES, running, trainer
from torch import nn

from ampdoctor.probe import memory_rows, wire

pytestmark = recent
MB = 2**20


def ledger(step, precision):
    with running(step, precision) as order:
        order(wire.TimeBlock(2))
        return order(wire.MeasureMemory()).use


@pytest.mark.parametrize("device", DEVICES)
def test_the_ledger_is_exact_for_weights_gradients_and_state_and_sums_to_its_peak(device):
    model = nn.Sequential(*[nn.Linear(512, 512, bias=False) for _ in range(4)])
    use = ledger(trainer(model, (2, 512), device), "bf16")
    # Other tests may have left weights of their own in this process.
    assert (use.rows[memory_rows.GRADIENTS], use.rows[memory_rows.OPTIMIZER_STATE]) == (4, pytest.approx(8, abs=0.01))
    assert use.rows[memory_rows.WEIGHTS] >= 4 and sum(use.rows.values()) == pytest.approx(use.peak_mb)
    assert max(use.curve) == pytest.approx(use.peak_mb - use.rows[memory_rows.WORKSPACE])


@pytest.mark.parametrize(("precision", "copies_mb"), [("fp32", 0), ("bf16", 4)])
def test_autocasts_copies_are_told_from_activations(precision, copies_mb):
    model, x = nn.Sequential(*[nn.Linear(512, 512, bias=False) for _ in range(8)]), torch.ones(4, 512)
    use = ledger(torch.no_grad()(lambda: model(x)), precision)
    assert use.rows.get(memory_rows.CAST_COPIES, 0) == copies_mb
    assert not copies_mb or {each.place.module for each in use.held if each.row == memory_rows.CAST_COPIES} == set(
        "01234567"
    )


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_is_blamed_on_the_operator_that_makes_it_and_not_on_a_mask(device):
    class Scores(nn.Linear):
        def forward(self, x):
            weights = super().forward(x).masked_fill(x > 1e9, -torch.inf).softmax(-1)
            return (weights + 300) @ (x.T * 300)

    model = nn.Sequential(Scores(4, 4), nn.LayerNorm(4)).to(device)
    with running(lambda: model(torch.ones(4, 4, device=device)), "fp16") as order:
        first = order(wire.CheckFinite(deep=True)).first
    assert (first.place.op, first.place.module, first.dtype) == ("mm", "0", "fp16")
    assert first.island.lines == [(__file__, first.place.line)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("operator", "blamed"), [(torch.sqrt, "sqrt"), (torch.linalg.vector_norm, None)])
def test_a_derivative_is_blamed_only_if_its_infinity_reaches_a_weight(device, operator, blamed):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)

    def step():
        hidden = model(torch.ones(2, 4, device=device))
        gap = hidden - hidden.detach()
        operator(gap).sum().backward()

    with running(step, "as-written") as order:
        first = order(wire.Inspect(derivatives=True)).overflow
    assert (first and first.derivative_of) == blamed
    lines = [(__file__, step.__code__.co_firstlineno + offset) for offset in (2, 3)]
    assert not first or (first.leading_lines, first.leading_modules, first.at_zero) == (lines, ["1"], True)


def test_repeating_a_call_leaves_the_model_as_one_call_does():
    def after(errors):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
        with running(trainer(model, (16, 8)), "bf16") as order:
            found = order(wire.Inspect(errors=errors, deep=errors))
            return found, {name: value.clone() for name, value in model.state_dict().items()}

    (found, repeated), (_, plain) = after(True), after(False)
    torch.testing.assert_close(repeated, plain, rtol=0, atol=0)
    assert found.island is None and 0 < max(error for _, error in found.errors) < 0.05


def test_a_default_dtype_counts_as_the_cast_of_the_weights():
    def step():
        torch.set_default_dtype(torch.bfloat16)
        torch.set_default_dtype(torch.float32)

    with running(step, "as-written") as order:
        assert order(wire.Observe(0)).script.casts_at == [(__file__, step.__code__.co_firstlineno + 1)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("updates", "caches", "after_update", "is_stale"),
    [(4, True, int, True), (1, True, int, False), (4, False, int, False), (4, True, torch.clear_autocast_cache, False)],
    ids=["stale", "a block for each update", "no cache", "cleared by the script"],
)
def test_only_a_cache_that_outlives_an_update_is_stale(device, updates, caches, after_update, is_stale):
    update = trainer(nn.Linear(8, 8), (4, 8), device)

    def step():
        with torch.autocast(device, torch.bfloat16, cache_enabled=caches):
            for _ in range(updates):
                update(), after_update()

    with running(step, "as-written") as order:
        site = order(wire.Observe(4)).script.stale_casts_at
    assert site == ((__file__, step.__code__.co_firstlineno + 1) if is_stale else None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("through_scaler", [False, True])
def test_an_update_with_scaled_gradients_is_found(device, fused, through_scaler):
    model, scaler = nn.Linear(8, 8).to(device), torch.amp.GradScaler(device, 16)
    optimizer = torch.optim.SGD(model.parameters(), fused=fused)

    def step():
        with torch.autocast(device, torch.float16):
            scaler.scale(model(torch.ones(2, 8, device=device)).float().mean()).backward()
        (scaler.step(optimizer), scaler.update()) if through_scaler else optimizer.step()

    with running(step, "as-written") as order:
        place = order(wire.Inspect()).scaled_update
    assert (place and place.line) == (None if through_scaler else step.__code__.co_firstlineno + 3)


@pytest.mark.parametrize(
    ("loss", "operator", "at_zero"),
    [
        (lambda zeros: zeros / (zeros + 1e-12), "div", True),
        (lambda zeros: zeros * (zeros + 1e-10).log(), "log", True),
        (lambda zeros: (zeros + 300) / (zeros + 1e-3), "div", False),
        (lambda zeros: (zeros + 1e-12).pow(-1.5), "pow", True),
        (lambda zeros: torch.cat([zeros, zeros + 300]).pow(2), "pow", False),
    ],
)
def test_an_epsilon_that_is_zero_is_told_from_a_value_that_is_too_large(loss, operator, at_zero):
    with running(lambda: loss(torch.zeros(4).half()), "as-written") as order:
        first = order(wire.Inspect()).overflow
    assert (first.place.op, first.at_zero) == (operator, at_zero)


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_loss_that_is_not_scaled_and_a_scaler_that_is_made_anew_are_found(is_sound):
    model, scalers = nn.Linear(8, 8), [torch.amp.GradScaler("cpu", 16)]

    def step():
        scalers[0] = scaler = scalers[0] if is_sound else torch.amp.GradScaler("cpu", 16)
        first, second = model(torch.ones(2, 8)).sum(1)
        scaler.scale(first).backward(retain_graph=True)
        (scaler.scale(second) if is_sound else second).backward()

    with running(step, "as-written") as order:
        site, place = order(wire.Observe(3)).script.scaler_remade_at, order(wire.Inspect()).unscaled_backward
    line = step.__code__.co_firstlineno
    assert (site and site[1], place and place.line) == ((None, None) if is_sound else (line + 3, line + 4))


@pytest.mark.parametrize(("size", "is_finite"), [(1.0, True), (1e5, False)])
def test_batch_statistics_that_one_overflow_has_spoilt_are_noticed(size, is_finite):
    model, sizes = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), iter([1.0, size, 1.0, 1.0])
    with running(lambda: model(next(sizes) * torch.randn(4, 8)).sum().backward(), "fp16") as order:
        assert order(wire.TimeBlock(2)).weights_finite == is_finite


@pytest.mark.parametrize("together", [False, True])
def test_a_moving_average_in_half_precision_survives_the_fp32_variant(together):
    model = nn.Linear(8, 8).bfloat16()
    averages = [torch.zeros_like(weight) for weight in model.parameters()]

    def step():
        model(torch.ones(2, 8).bfloat16()).sum().backward()
        weights = [weight.detach() for weight in model.parameters()]
        torch._foreach_lerp_(averages, weights, 0.5) if together else averages[0].lerp_(weights[0], weight=0.5)

    with running(step, "fp32") as order:
        order(wire.TimeBlock(8))
        assert (model.weight.dtype, averages[0].dtype) == (torch.float32, torch.bfloat16)
        torch.testing.assert_close(averages[0].float(), model.weight, rtol=0.02, atol=0)


@pytest.mark.parametrize("script_compiles", ["never", "before", "meanwhile", "afterwards"])
def test_memory_is_measured_again_once_a_remedys_compiled_code_is_out_of_use(script_compiles):
    def compile_if(moment):
        if moment == script_compiles:
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

    torch.compiler.reset()
    compiled = wire.Setting("fp32", [wire.RemedyUse("compile", {})])
    with running(trainer(nn.Linear(4, 4), (2, 4)), "fp32") as order:
        compile_if("before")
        for _ in range(2):
            order(wire.TimeBlock(3), compiled)
            assert order(wire.MeasureMemory(), compiled).use is None
            compile_if("meanwhile")
            order(wire.TimeBlock(1))
            compile_if("afterwards")
            assert (order(wire.MeasureMemory()).use is not None) == (script_compiles == "never")
