import itertools

import pytest

from ampdoctor.probe.core.steps import BACKWARD, BOUNDARY, FOREIGN, UPDATE, StepFinder
from ampdoctor.probe.wire import Cycle


def boundaries(events, optimizers=0, cycle=None):
    return fed(StepFinder(itertools.count(0, 0.001).__next__, cycle), events, optimizers)


def fed(steps, events, optimizers):
    """Lower-case letters are model calls, v one in validation, B a backward pass, and digits optimizers."""
    steps.optimizers = optimizers
    marked = ""
    for event in events:
        if event.islower():
            marked += {BOUNDARY: "|", FOREIGN: "!"}.get(steps.model_called(event, event != "v"), "")
        else:
            steps.closed(BACKWARD if event == "B" else UPDATE, event)
        marked += event
    return marked


@pytest.mark.parametrize(
    ("before", "step", "optimizers"),
    [
        ("", "mB1", 1),
        ("", "mBmBmBmB1", 1),
        ("v" * 40, "mB1", 1),
        ("", "dBgdB1dB2", 2),
        ("", "dB1dB1dB1gdB2", 2),
        ("", "mmmmmmmmmmB1", 1),
        ("", "mB", 0),
        ("", "m", 0),
        ("", "abc", 0),
        ("p", "ab", 0),
    ],
)
def test_the_step_is_the_whole_cycle(before, step, optimizers):
    assert boundaries(before + step * 12, optimizers).endswith(f"|{step}" * 3)


def test_validation_is_foreign_and_lengths_may_vary():
    assert boundaries("mB1mmB1mB1vvmmmB1mB1", 1) == "mB1mmB1|mB1!v!v|mmmB1|mB1"


def test_training_after_inference_is_noticed():
    steps = StepFinder(lambda: 0.0)
    for _ in range(10):
        steps.model_called("m", False)
    steps.closed(UPDATE, "1")
    assert steps.outgrown == UPDATE


@pytest.mark.parametrize(("events", "marked"), [("ccmB1mB1", "!c!c|mB1|mB1"), ("nB1nB1", "!nB1|nB1")])
def test_in_a_later_launch_a_constructors_calls_begin_no_step(events, marked):
    assert boundaries(events, cycle=Cycle(UPDATE, ["1"], ["m"], 1)) == marked


@pytest.mark.parametrize(
    ("step", "odd_step", "count"),
    [
        ("mB1", "mmB1", 1),
        ("mB1", "mBmB1", 1),
        ("mB1", "m1", 1),
        ("mB12", "mB12", 0),
        ("mB1", "vvmB1", 0),
        ("mmB1", "mmmmB1", 2),
        ("mBmB1", "mmBmB1", 1),
        ("mBmB1", "mBmBmB1", 0),
        ("dBgdB1dB2", "dBgdB1dB2", 0),
        ("mB", "mmB", 1),
    ],
)
def test_batches_from_which_no_update_follows_are_counted(step, odd_step, count):
    steps = StepFinder(lambda: 0.0)
    fed(steps, step * 4 + odd_step + step * 2, optimizers=sum(map(str.isdigit, step)))
    assert steps.passed_over == count


@pytest.mark.parametrize(("optimizer", "last"), [("1", BOUNDARY), ("2", FOREIGN)])
def test_a_model_that_is_left_in_eval_mode_still_makes_steps_with_the_steps_own_optimizer(optimizer, last):
    steps = StepFinder(itertools.count(0, 0.001).__next__)
    fed(steps, "mB1" * 4 + "vv", 1)
    for _ in range(2):
        event = steps.model_called("0:01", False)
        fed(steps, f"B{optimizer}", 1)
    assert event == last and steps.model_called("v", False) == FOREIGN


@pytest.mark.parametrize(("later", "moves_on"), [("mB2", True), ("mB", True), ("mB" * 60 + "1", False), ("vv", False)])
def test_steps_go_on_ending_once_the_script_has_left_its_optimizer(later, moves_on):
    steps = StepFinder(itertools.count(0, 0.001).__next__)
    fed(steps, "mB1" * 4, 1)
    fed(steps, later * 300, 1)
    assert steps.has_moved_on == moves_on
    assert ("|" in fed(steps, later, 1)) == (later != "vv")
