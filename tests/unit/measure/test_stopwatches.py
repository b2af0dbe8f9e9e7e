"""The script's own timers, from readings as the probe records them on a GPU."""

import pytest

from ampdoctor.measure.stopwatches import stopwatches_of
from ampdoctor.probe.wire import Reading
from ampdoctor.record.profile import Operator, Profile
from ampdoctor.record.results import Variant
from ampdoctor.record.script import Phase, Script
from ampdoctor.rules.evidence import Evidence
from ampdoctor.rules.timers import missing_sync, missing_warmup

SOURCE = """\
begin = time.perf_counter()
end = time.perf_counter()
print(end - begin, time.time())
"""


def finding(tmp_path, stop_synced, start_synced, steps_seen=1000, line=2, odd_step=None):
    path = tmp_path / "train.py"
    path.write_text(SOURCE)
    readings = []
    for step in range(6):
        begin, waits = step * 0.01, stop_synced != (step == odd_step)
        readings += [
            Reading(str(path), 1, begin, True, step, step, done=begin, unsynced=not start_synced),
            Reading(
                str(path),
                line,
                begin + (0.009 if waits else 0.001),
                True,
                step + 1,
                step + 1,
                done=begin + 0.009,
                unsynced=not waits,
            ),
        ]
    phases = [Phase(0, (False, True), [("fp32", "fp16", None)])]
    script = Script(stopwatches=stopwatches_of(readings, readings, phases, 1), steps_seen=steps_seen)
    profile = Profile("kineto", True, 10, 9, {}, [Operator("aten::mm", "matmul", launches=100)])
    claim = missing_sync.check(Evidence(profile, script=script))
    return claim and claim.finding


def test_both_figures_are_shown(tmp_path):
    found = finding(tmp_path, stop_synced=False, start_synced=True)
    assert "shows 1.00 ms, and the true figure is 9.00 ms" in found.summary
    assert (found.severity, found.where[0].line, found.cost_ms) == ("wrong", 2, pytest.approx(8))


def test_a_synchronised_timer_and_a_timestamp_are_left_alone(tmp_path):
    assert finding(tmp_path, stop_synced=True, start_synced=True) is None
    assert finding(tmp_path, stop_synced=False, start_synced=True, line=3) is None


@pytest.mark.parametrize("stop_synced", [False, True])
def test_one_odd_span_does_not_decide(tmp_path, stop_synced):
    assert (finding(tmp_path, stop_synced, start_synced=True, odd_step=4) is None) == stop_synced


def test_back_to_back_spans_are_wrong_only_in_a_short_run(tmp_path):
    assert finding(tmp_path, stop_synced=False, start_synced=False) is None
    assert finding(tmp_path, stop_synced=False, start_synced=False, steps_seen=10) is not None


START, STOP = "t = time.time()", "print(time.time() - t)"
FP32 = Phase(0, (False, True), [("fp32", None, None)])


def lacks_warm_up(readings, longest, phases):
    script = Script(phases=phases, stopwatches=stopwatches_of(readings, longest, phases, 1))
    evidence = Evidence(Profile("", True, 10, 9, {}, []), script=script, variants={"fp32": Variant("fp32", 10)})
    return missing_warmup.check(evidence) is not None


@pytest.mark.parametrize(
    ("lines", "is_benchmark"),
    [
        ([START, "for i in steps:", "  train()", STOP], True),
        (["for amp in modes:", f"  {START}", "  for i in steps: train()", f"  {STOP}"], True),
        ([START, "for i in steps:", "  train()", "  if i % 200 == 199:", f"    {STOP}", f"    {START}"], False),
        ([START, "while True:", "  train()", f"  if is_due(): {STOP}"], False),
    ],
)
def test_a_progress_log_that_was_seen_once_needs_no_warm_up(tmp_path, lines, is_benchmark):
    path = tmp_path / "train.py"
    path.write_text("\n".join(lines))
    start, stop = (next(n for n, line in enumerate(lines, 1) if text in line) for text in (START, STOP))
    readings = [
        Reading(str(path), line, seconds, True, calls, calls)
        for line, seconds, calls in [(start, 0, 0), (0, 0, 0), (0, 1, 2), (stop, 3, 200)]
    ]
    assert lacks_warm_up(readings, readings, [FP32]) == is_benchmark


@pytest.mark.parametrize(
    ("restarted", "later_phases", "is_benchmark"),
    [
        (False, [], True),
        (True, [], False),
        (True, [Phase(200, (False, True), [("fp32", "bf16", None)])], True),
        (True, [Phase(200, (True, True), [("fp32", None, None)])], True),
        (True, [Phase(250, (False, True), [("fp32", "bf16", None)])], False),
    ],
)
def test_an_epochs_clock_that_is_running_again_needs_no_warm_up(tmp_path, restarted, later_phases, is_benchmark):
    path = tmp_path / "train.py"
    path.write_text(f"def epoch():\n  {START}\n  train()\n  {STOP}")
    *readings, restart = (
        Reading(str(path), line, seconds, True, calls, calls)
        for line, seconds, calls in [(2, 0, 0), (0, 0, 0), (0, 1, 2), (4, 3, 200), (2, 3, 200)]
    )
    longest = [*readings, restart] if restarted else readings
    assert lacks_warm_up(readings, longest, [FP32, *later_phases]) == is_benchmark
