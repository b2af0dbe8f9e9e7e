"""A first line says only what was checked."""

import pytest
from conftest import DATA

from ampdoctor.diagnosis import claims
from ampdoctor.diagnosis.verdict import live_verdict
from ampdoctor.record.numbers import Check, Numbers
from ampdoctor.record.results import Comparison, Finding, Proof
from ampdoctor.record.run import load
from ampdoctor.record.script import Script
from ampdoctor.record.setting import Change, RemedyUse, SourceEdit


def verdict(comparison, examined=(), findings=()):
    record = load(DATA / "records/conv_bf16.json")
    record.variant(record.subject).versus_fp32 = Comparison(comparison, 1.5, (0.5, 3.0))
    record.examined, record.findings = list(examined), list(findings)
    return live_verdict(record)


@pytest.mark.parametrize(
    ("comparison", "examined", "is_healthy"),
    [
        ("faster", ["speed", "memory", "numbers"], True),
        ("faster", ["speed", "memory"], False),
        ("undecided", ["speed", "memory", "numbers"], False),
    ],
)
def test_healthy_needs_all_three_questions_answered(comparison, examined, is_healthy):
    assert ("healthy" in verdict(comparison, examined)) == is_healthy


@pytest.mark.parametrize("check", [None, Check(True)])
def test_a_proven_cure_comes_before_an_undecided_comparison_and_an_edit_needs_its_twin_run(check):
    proof = Proof(12.0, None, 0.1, Change(edits=[SourceEdit("an edit", [])]), check=check)
    first = verdict("undecided", findings=[Finding("host-sync", 1, [], proof, "", "")])
    assert first.startswith(
        "The cause is host-sync, and its remedy makes the step 12x faster." if check else "Undecided"
    )


def test_a_gain_of_the_step_is_given_for_the_job_too():
    text = claims.for_the_job(Script(outside_ms=300.0, job_steps=144_000), 100.0, 50.0)
    assert "gains about 1.14x, if the 75% of its time" in text and "2.0 hours over its 144,000 steps" in text


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [
        (1.0, " The job gains about 1.14x, since 75% of its time lies outside the step. That saves about 2.0 hours"),
        (1.2, " The job as a whole gains nothing, since 75% of its time lies outside the step, and that gets 1.2x slo"),
        (0.5, "2.0x, since 75% of its time lies outside the step, and that gets 2.0x faster. That saves about 8.0 h"),
    ],
)
def test_the_jobs_gain_holds_what_a_change_does_outside_the_step(ratio, expected):
    text = claims.for_the_job(Script(outside_ms=300.0, job_steps=144_000), 100.0, 50.0, ratio)
    assert expected in text and ("saves" in text) == (ratio <= 1)


def test_the_share_outside_the_step_is_that_of_the_job_as_written():
    record = load(DATA / "records/conv_bf16.json")
    record.subject, record.findings = "fp32", []
    record.variant("as-written").step_ms, record.variant("fp32").step_ms = 10.0, 30.0
    record.variant("fp32").versus_fp32, record.script = Comparison("slower", 0.3, (0.2, 0.4)), Script(outside_ms=10.0)
    assert "50% of the job's time" in live_verdict(record)


def test_a_difference_that_no_rule_explains_comes_before_speed():
    record = load(DATA / "records/conv_bf16.json")
    record.numbers = Numbers(twin=Check(False, reason="its weights move 0x as far"), differs=True)
    assert live_verdict(record).startswith("bf16 does not follow fp32: its weights move 0x as far, and no rule")


def test_a_gain_names_the_precision_in_which_it_was_measured():
    record = load(DATA / "records/conv_bf16.json")
    proof = Proof(3.0, None, record.variant("as-written").step_ms / 2, Change("fp32", [RemedyUse("cuda-graphs")]))
    record.subject, record.findings = "fp16", [Finding("launch-bound", 1, [], proof, "", "")]
    assert "fp32 with its remedy makes the step 2.0x faster than as written" in live_verdict(record)
