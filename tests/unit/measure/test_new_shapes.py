import pytest

from ampdoctor.measure import stats
from ampdoctor.measure.new_shapes import ShapeCosts
from ampdoctor.probe.wire import ShapeCounts
from ampdoctor.record.results import Block
from ampdoctor.record.setting import Setting


@pytest.mark.parametrize(("once", "twice", "is_open"), [(7, 0, True), (30, 10, False)])
def test_the_number_of_shapes_stays_open_until_some_come_again(once, twice, is_open):
    costs = ShapeCosts(2000)
    costs.count(ShapeCounts(steps=once + 2 * twice, distinct=once + twice, once=once, twice=twice))
    assert costs.of(Setting()).may_be_far_more == is_open


def test_a_step_that_is_mostly_compiling_is_as_uncertain_as_the_compiling():
    costs, blocks = ShapeCosts(10), tuple(Block(1, number, 1, 1.0, steady_ms=1.0) for number in range(3))
    costs.count(ShapeCounts(steps=10, distinct=10, once=10))
    for block, compiling_ms in zip(blocks, (500, 1000, 1500), strict=True):
        costs.note(Setting(), Block(1, block.round, 1, 1.0 + compiling_ms), block, 1, block.round)
    spread = costs.spread_over(blocks, Setting())
    assert stats.mean_ms(spread) == pytest.approx(1001)
    assert stats.interval_ms(spread)[1] > 1500
