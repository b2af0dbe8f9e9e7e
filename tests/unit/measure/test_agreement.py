import math

import pytest

from ampdoctor.measure.twin import agreement
from ampdoctor.measure.twin.agreement import CURVE, LOOSE, TIGHT, UPDATES
from ampdoctor.measure.twin.differences import size_of_movement
from ampdoctor.measure.twin.runs import Rank, TwinRun
from ampdoctor.probe.wire import Movement, TwinStep
from ampdoctor.record.numbers import Check
from ampdoctor.tuning.curve import curve_of


def run_of(moved, losses=(1.0,)):
    tensors = {name: Movement(list(vector), True, "fp32") for name, vector in moved.items()}
    return TwinRun([Rank([TwinStep([], [], [], [loss]) for loss in losses], tensors)])


def short_run(candidate, control, bounds):
    reference = run_of({"weight": (1, 0), "bias": (0, 0.01)})
    return agreement.short_run(Check(True, steps=1), reference, run_of(candidate), bounds, lambda: run_of(control))


@pytest.mark.parametrize("bounds", [TIGHT, LOOSE])
def test_no_control_run_raises_a_bound_until_it_cannot_fail(bounds):
    turned = {"weight": (0.5, 0.8), "bias": (0, 0.01)}
    check = short_run(turned, turned, bounds)
    assert UPDATES in check.not_checked
    assert all(bound <= bounds.cap for _, bound in check.errors.values())
    assert not short_run(turned, {"weight": (1, 0), "bias": (0, 0.01)}, bounds).passed


@pytest.mark.parametrize(("control_bias", "passes"), [((0, 0.01), False), ((0.01, 0), True)])
@pytest.mark.parametrize("bounds", [TIGHT, LOOSE])
def test_one_small_tensor_counts_unless_its_gradient_is_noise(bounds, control_bias, passes):
    assert (
        short_run({"weight": (1, 0), "bias": (0, 0)}, {"weight": (1, 0), "bias": control_bias}, bounds).passed == passes
    )


@pytest.mark.parametrize("moved", [(1e-4, 0), (8, 0), (None, 0)])
def test_weights_that_move_too_little_or_too_far_fail_however_chaotic_the_job(moved):
    assert not short_run({"weight": moved, "bias": (0, 0.01)}, {"weight": (0, 1), "bias": (0.01, 0)}, LOOSE).passed


def test_a_run_that_loses_every_update_is_not_judged_by_its_gradients():
    stuck = run_of({"weight": (300, 0)})
    stuck.ranks[0].tensors["weight"].is_gradient = True
    assert size_of_movement(run_of({"weight": (0.01, 0)}), stuck) == 0
    assert size_of_movement(stuck, stuck) == 1


def stepped(steps, gradients, size):
    """A run of one large tensor and one other, which made these steps from these gradients."""
    tensors = {
        "large": Movement([1.0], True, "fp32", gradients=[1.0], size=10**6),
        "other": Movement(steps, True, "fp32", gradients=gradients, size=size),
    }
    return TwinRun([Rank([TwinStep(losses=[1.0])], tensors)])


SIGNS, GRADIENTS = [1.0] * 64, [1e-3, *[1.0] * 63]


@pytest.mark.parametrize(
    ("steps", "gradients", "size", "passes"),
    [
        ([-1.0, *SIGNS[1:]], [-1e-3, *GRADIENTS[1:]], 64, True),
        ([-1.0, *SIGNS[1:]], [-1.0, *GRADIENTS[1:]], 64, False),
        ([-1.0, *SIGNS[1:]], GRADIENTS, 64, False),
        ([1.3] * 64, [-1e-3, *GRADIENTS[1:]], 64, False),
        ([-1.0] * 16 + SIGNS[16:], [-1e-3, *GRADIENTS[1:]], 64, False),
        ([0.0] * 64, GRADIENTS, 1, False),
    ],
    ids=["one tiny gradient turns", "a wrong gradient", "a wrong update", "larger steps", "too many turn", "no update"],
)
def test_steps_that_rounding_turns_around_are_judged_by_their_gradients(steps, gradients, size, passes):
    reference, candidate = stepped(SIGNS, GRADIENTS, size), stepped(steps, gradients, size)
    check = agreement.short_run(Check(True, steps=1), reference, candidate, TIGHT, lambda: reference)
    assert (check.passed, "gradients" in check.errors) == (passes, passes)


FALLING = [10 * math.exp(-step / 20) + 0.5 for step in range(100)]


@pytest.mark.parametrize(
    ("ours", "theirs", "control", "outcome"),
    [
        (FALLING, [1.02 * loss for loss in FALLING], FALLING, "follows"),
        (FALLING, [max(1.5, loss) for loss in FALLING], FALLING, "fails"),
        (FALLING, [1.2 * loss for loss in FALLING], [1.1 * loss for loss in FALLING], "follows"),
        (FALLING, [2 * loss for loss in FALLING], [2 * loss for loss in FALLING], "not checked"),
        (100 * [1.0], 100 * [1.0], 100 * [1.0], "not checked"),
        (FALLING[:20], FALLING[:20], FALLING[:20], "not checked"),
    ],
)
def test_the_loss_curve(ours, theirs, control, outcome):
    check = agreement.loss_curve(Check(True), run_of({}, ours), run_of({}, theirs), lambda: run_of({}, control))
    assert ("fails" if not check.passed else "not checked" if CURVE in check.not_checked else "follows") == outcome


def test_the_curve_that_the_user_asks_for():
    assert curve_of(FALLING, [1.01 * loss for loss in FALLING]).follows
    flat = curve_of(FALLING, [10.0] * 100)
    assert flat.strays
    flat.chance_gap = flat.largest_gap
    assert (flat.follows, flat.strays) == (False, False)
    assert not curve_of(FALLING, [*FALLING[:99], None]).follows


@pytest.mark.parametrize(("bounds", "passes"), [(LOOSE, True), (TIGHT, False)])
def test_a_decoding_loop_is_compared_until_its_first_other_token_only_under_another_precision(bounds, passes):
    reference, candidate = (
        TwinRun([Rank([TwinStep(outputs=[[0.0, 1.0]], read=1), TwinStep(outputs=[[1.0, token]], read=token)])])
        for token in (2, 9)
    )
    assert agreement.short_run(Check(True, steps=2), reference, candidate, bounds, lambda: None).passed == passes


@pytest.mark.parametrize(
    ("state", "token", "bounds", "passes"),
    [(1.1, 1, LOOSE, True), (1.1, 1, TIGHT, False), (-1.0, 1, LOOSE, False), (1.1, 2, LOOSE, False)],
)
def test_a_recurrent_state_may_drift_under_another_precision_and_the_data_may_not(state, token, bounds, passes):
    reference, candidate = (
        TwinRun([Rank([TwinStep(inputs=[[1.0]]), TwinStep(inputs=[[fed_back]], read=read)])])
        for fed_back, read in ((1.0, 1), (state, token))
    )
    assert agreement.same_job(reference, candidate, 2, bounds, lambda: reference).passed == passes


def test_one_detection_more_is_no_evidence_against_a_precision_and_none_for_it():
    reference, candidate = (TwinRun([Rank([TwinStep(outputs=[[0.0, 1.0]], sizes=[size])])]) for size in (400, 404))
    loose, tight = (
        agreement.short_run(Check(True, steps=1), reference, candidate, bounds, lambda: None)
        for bounds in (LOOSE, TIGHT)
    )
    assert (loose.passed, loose.errors, list(loose.not_checked), tight.passed) == (True, {}, ["outputs"], False)
