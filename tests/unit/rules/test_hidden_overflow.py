import pytest

from ampdoctor.diagnosis.claims import about_training
from ampdoctor.record.numbers import Check, Inspection, Numbers, Overflow
from ampdoctor.record.profile import Place
from ampdoctor.record.run import Record


def inspection(error=0.001, **changed):
    overflow = Overflow(Place(op="exp"), **{"largest_input": 20.0, "dtype": "fp16", **changed})
    return Inspection(9, overflow=overflow, errors=[("Net", error)])


@pytest.mark.parametrize(
    ("numbers", "counts"),
    [
        (Numbers(inspection(), moved=1.0), False),
        (Numbers(inspection(), moved=0.0), True),
        (Numbers(inspection(0.5), moved=1.0), True),
        (Numbers(inspection(0.5, backward=True)), False),
        (Numbers(inspection(0.5, dtype="fp32")), False),
        (Numbers(differs=True, early=inspection()), True),
    ],
)
def test_an_infinity_inside_a_step_counts_only_with_harm(numbers, counts):
    assert (numbers.hidden_overflow is not None) == counts


def test_a_twin_run_that_ended_before_the_overflow_vouches_for_nothing():
    record = Record(command="run", numbers=Numbers(inspection(0.5), Check(True)))
    assert about_training(record) == " An operator overflows: see the notes."
