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
