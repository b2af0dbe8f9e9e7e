import pytest

from ampdoctor.hardware.devices import Rates
from ampdoctor.record.profile import Operator, Profile
from ampdoctor.record.results import Tuning
from ampdoctor.record.run import Record
from ampdoctor.record.setting import Setting
from ampdoctor.report.tuning import tuning_blocks
from ampdoctor.tuning.usage import usage_of

RATES = Rates(50, 100, 200, 1)
PRODUCT = Operator("aten::mm", "matmul", shapes=[[5000, 5000], [5000, 5000]], calls=4, ms=30)


@pytest.mark.parametrize(("has_half", "said"), [(True, "20% of this device's peak in half"), (False, "80% of")])
def test_the_share_of_the_peak_is_taken_over_the_recipes_whole_step(has_half, said):
    usage = usage_of(Profile("", True, 50, 40, {}, [PRODUCT]), 25, RATES, has_half)
    usage.ledger = {"casts": 0.1, "optimizer": 5, "matmul": 19.9}
    record = Record(command="tune", recipe=Tuning(2, None, Setting(), 25, 50, usage=usage))
    text = str(list(tuning_blocks(record)))
    assert "40 TFLOP/s" in text and said in text and "matmul 80%, optimizer 20%." in text


def test_no_share_is_given_where_some_arithmetic_is_unknown():
    unshaped = Operator("triton_tem_fused", "matmul", calls=1, ms=5)
    assert usage_of(Profile("", True, 50, 40, {}, [PRODUCT, unshaped]), 25, RATES, True) is None
