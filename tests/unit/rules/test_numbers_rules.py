import pytest

from ampdoctor.diagnosis.claims import about_training
from ampdoctor.record.numbers import Check, Inspection, Numbers, Overflow, Range
from ampdoctor.record.profile import Operator, Place, Profile
from ampdoctor.record.results import Block, Variant
from ampdoctor.record.run import Record
from ampdoctor.record.script import Script
from ampdoctor.rules import apply_rules
from ampdoctor.rules.evidence import Evidence
from ampdoctor.rules.notes import notes_on


def inspection(error=0.001, **changed):
    overflow = Overflow(Place(op="exp"), **{"largest_input": 20.0, "dtype": "fp16", **changed})
    return Inspection(9, overflow=overflow, errors=[("Net", error)])


@pytest.mark.parametrize(
    ("numbers", "counts"),
    [
        (Numbers(inspection(), moved=1.0), False),
        (Numbers(inspection(), moved=0.0), True),
        (Numbers(inspection(), skips_updates=True), True),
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


@pytest.mark.parametrize(("finite", "rules"), [(True, []), (False, ["scaled-gradients"])])
def test_an_update_with_scaled_gradients_is_blamed_only_for_harm_and_then_for_the_overflow_too(finite, rules):
    numbers = Numbers(Inspection(9, loss_scale=8.0, scaled_update=Place("train.py", 3)))
    evidence = Evidence(
        Profile("", True, 1, 1, {}, []), script=Script(), subject=Variant("fp16", finite=finite), numbers=numbers
    )
    assert [finding.rule for finding in apply_rules(evidence, "numbers")] == rules


@pytest.mark.parametrize(
    ("scaler", "ranges", "fires"),
    [(False, [], True), (True, [], False), (False, [Range(Place(), "fp16", 1.0)], False)],
)
def test_underflow_is_a_guess_to_prove_where_no_operator_was_inspected(scaler, ranges, fires):
    numbers = Numbers(differs=True, moved=0.0, early=Inspection(9, ranges))
    script = Script(trains=True, scaler=scaler, autocast=[("cpu", "fp16", None)])
    profile = Profile("", True, 1, 1, {}, [Operator("mm", "matmul", ms=1, dtype="fp16")])
    findings = apply_rules(Evidence(profile, script=script, subject=Variant("fp16"), numbers=numbers), "numbers")
    assert [(each.rule, each.needs_proof) for each in findings] == [("underflow", True)] * fires


@pytest.mark.parametrize(
    ("in_half", "in_fp32", "said"),
    [
        ([{"broken_losses": 1}], {}, "not finite in 1 of"),
        ([{"passed_over": 2}] * 5, {}, "No update followed 10 of"),
        ([{"passed_over": 2}] * 5, {"passed_over": 1}, None),
        ([{"passed_over": 40}], {}, None),
    ],
)
def test_batches_that_half_precision_lost_are_told_of_even_without_a_cause(in_half, in_fp32, said):
    half = Variant("fp16", blocks=[Block(0, 0, 50, 1.0, **seen) for seen in in_half])
    fp32 = Variant("fp32", blocks=[Block(0, 0, 50, 1.0, **in_fp32)])
    evidence = Evidence(Profile("", True, 1, 1, {}, []), script=Script(), subject=half, variants={"fp32": fp32})
    texts = [note.text for note in notes_on(evidence, []) if note.topic == "lost-batches"]
    assert [said in text for text in texts] == [True] * bool(said)


def test_only_fp32_failing_is_not_said_to_fail_too():
    variants = {"fp32": Variant("fp32", finite=False)}
    evidence = Evidence(Profile("", True, 1, 1, {}, []), script=Script(), subject=Variant("fp16"), variants=variants)
    [text] = [note.text for note in notes_on(evidence, []) if note.topic == "not-finite"]
    assert text.startswith("The fp32 variant's outputs are not finite")
