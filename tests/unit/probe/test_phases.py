"""Where a script changes its precision."""

import pytest

from ampdoctor.probe import wire
from ampdoctor.probe.core.clocks import Clocks
from ampdoctor.probe.core.loop import CallPrecision, Loop
from ampdoctor.probe.core.user_timers import Markers, UserTimerLog

DTYPES = {"f": None, "b": "bf16"}


@pytest.mark.parametrize(
    ("steps", "first_calls"),
    [
        ("f f f f b b b b f f", [0, 4, 8]),
        ("fb " * 10, [0, 1]),
        ("f b " * 10, [0, 1]),
        ("fbbbbbbbbb " * 10, [0, 1]),
    ],
)
def test_a_precision_that_comes_back_is_a_phase_unless_it_alternates(steps, first_calls):
    timers = UserTimerLog(Clocks(), Markers())
    loop = Loop(wire.Measuring(), None, timers)
    for loop.step_count, step in enumerate(steps.split()):
        for call in step:
            timers.model_called()
            loop.note_precision(CallPrecision("fp32", DTYPES[call], None, (False, False)))
    assert [phase.first_call for phase in loop.phases((False, False))] == first_calls


@pytest.mark.parametrize(
    ("events", "phases"),
    [
        pytest.param("b< b< fff b< b< fff b< ff", ["bf"], id="validation with gradients"),
        pytest.param("fb< " * 5, ["fb"], id="labels from a call before"),
        pytest.param("bf< " * 5, ["bf"], id="a second call in the loss"),
        pytest.param("b< f<! " * 5, ["bf"], id="two backward passes in a step"),
        pytest.param("b<! b<! f< b<! b<! f<", ["bf"], id="gradients for a plot"),
        pytest.param("f< b<! b<! b<!", ["b"], id="a trial of the backward pass"),
        pytest.param("|ffffff b<! b<!| b<!", ["b"], id="validation first"),
        pytest.param("f<! f<! f<! b<! b<! b<!", ["f", "b"], id="training in both"),
        pytest.param("f b< b< b<", ["b"], id="a trial call"),
        pytest.param("f " + "b< " * 5 + "f< " * 5, ["b", "f"], id="a trial call, and two timings"),
        pytest.param("|ffff| " + "b< " * 5 + "f< " * 5, ["f", "b", "f"], id="a timing of the forward pass"),
    ],
)
def test_calls_without_an_update_of_their_own_are_no_phase_of_training(events, phases):
    """< is a backward pass, ! an update, and | a reading of the clock."""
    timers = UserTimerLog(Clocks(), Markers())
    loop = Loop(wire.Measuring(), None, timers)
    loop.manual = True
    for event in events.replace(" ", ""):
        if event == "<":
            loop.backward_done()
            loop.step_count += 1
        elif event == "!":
            loop.update_done(0, ("SGD", 1))
        elif event == "|":
            timers._note(wire.Reading("job.py", 1, 0.0))
        else:
            timers.model_called()
            loop.note_precision(CallPrecision("fp32", DTYPES[event], None, (False, False)))
    found = [[around for _, around, _ in phase.models] for phase in loop.phases((False, False))]
    assert found == [[DTYPES[call] for call in phase] for phase in phases]
