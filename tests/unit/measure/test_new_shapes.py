import pytest

from ampdoctor.measure.new_shapes import ShapeCosts
from ampdoctor.probe.wire import ShapeCounts
from ampdoctor.record.setting import Setting


@pytest.mark.parametrize(("once", "twice", "is_open"), [(7, 0, True), (30, 10, False)])
def test_the_number_of_shapes_stays_open_until_some_come_again(once, twice, is_open):
    costs = ShapeCosts(2000)
    costs.count(ShapeCounts(steps=once + 2 * twice, distinct=once + twice, once=once, twice=twice))
    assert costs.of(Setting()).may_be_far_more == is_open
