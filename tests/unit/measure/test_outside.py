"""The time outside the step, from few pauses."""

import pytest
import torch
from in_process import mlp, running

from ampdoctor.measure.outside import OutsideTime
from ampdoctor.measure.timings import Timing
from ampdoctor.probe import wire
from ampdoctor.record.setting import Setting, use

WRITTEN, BF16 = Timing("fp32", Setting("fp32"), is_as_written=True), Timing("bf16", Setting("bf16"))
CURED = Timing("cured", Setting("bf16").changed(use("cuda-graphs")))


@pytest.mark.parametrize(
    ("steps", "reached", "per_step_ms"),
    [([], 900, None), ([500], 520, 4), ([500], 980, 4), ([500, 1000], 1490, 4), ([5, 6], 3000, 2)],
)
def test_it_does_not_depend_on_where_measuring_stopped(steps, reached, per_step_ms):
    outside = OutsideTime()
    outside.note(1, BF16, [(step, 2.0) for step in steps], reached)
    assert outside.per_step_ms() == per_step_ms


def test_settings_are_compared_within_a_process_and_only_with_enough_pauses():
    outside = OutsideTime()
    for launch, timing, seconds in [(1, WRITTEN, 1.0), (1, BF16, 1.2), (2, BF16, 2.0), (2, CURED, 3.0)]:
        assert outside.ratio(CURED) is None
        outside.note(launch, timing, [(10, 9.0), (20, seconds), (30, seconds)], 40)
    assert [outside.ratio(each) for each in (WRITTEN, BF16, CURED)] == pytest.approx([1.0, 1.2, 1.8])


@pytest.mark.parametrize(
    ("steps", "reached", "ratio"),
    [([100], 104, 0.5), ([50, 100], 104, 1.0), ([50], 60, None)],
    ids=["every 100 steps", "every epoch", "too soon to tell"],
)
def test_under_a_larger_batch_it_is_given_for_the_same_work(steps, reached, ratio):
    outside, larger = OutsideTime(), Timing("larger", Setting("bf16").changed(use("larger-batch")))
    outside.note(1, WRITTEN, [(100, 1.0), (200, 1.0)], 210)
    outside.note(2, larger, [(step, 1.0) for step in steps], reached, work=2)
    assert (outside.ratio(larger), outside.per_step_ms()) == (ratio, 10)


def test_a_pause_between_blocks_is_not_lost(tmp_path):
    model = mlp()
    with running(lambda: (model(torch.ones(2, 32)), torch.save({}, tmp_path / "saved")), "ieee") as order:
        before = order(wire.TimeBlock(2)).pauses
        order(wire.CheckFinite())
        steps = [step for step, _ in before + order(wire.TimeBlock(2, 1)).pauses]
    assert len(steps) >= 6 and steps == list(range(steps[0], steps[0] + len(steps)))
