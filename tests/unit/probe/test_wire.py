"""The protocol between ampdoctor and the probe."""

import dataclasses
import json
import subprocess
import sys
import typing

import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

from ampdoctor.probe import codec, wire

ORDERS = wire.Order.__subclasses__()
st.register_type_strategy(float, st.floats(allow_nan=False))
st.register_type_strategy(wire.RemedyUse, st.builds(wire.RemedyUse, options=st.just({"workers": 2, "modules": ["a"]})))


def values_of(kind):
    return st.builds(kind, **{each.name: st.from_type(each.type) for each in dataclasses.fields(kind)})


@pytest.mark.parametrize("order", ORDERS)
@given(data=st.data())
def test_an_order_and_its_reply_arrive_as_they_left(order, data):
    request = wire.Request(data.draw(values_of(order)), data.draw(st.none() | values_of(wire.Setting)))
    assert codec.decode(codec.encode(request)) == request
    reply = data.draw(values_of(order.reply))
    arrived = codec.decode(codec.encode(wire.Replied([reply], wire.Progress())))
    assert codec.convert(arrived.replies[0], order.reply) == reply


@pytest.mark.parametrize("order", ORDERS)
def test_an_order_is_decoded_as_the_type_that_mypy_is_told(order):
    assert typing.get_args(order.__orig_bases__[0]) == (order.reply,)


def test_another_version_is_refused():
    with pytest.raises(codec.OtherVersion):
        codec.decode(json.dumps([wire.VERSION + 1, "Follows", {}]))


def test_a_job_whose_ampdoctor_was_upgraded_runs_on_and_says_so(project):
    project.env["PYTHONPATH"] = str(ROOT / "src/ampdoctor/probe/boot")
    project.env["AMPDOCTOR_PLAN"] = json.dumps([wire.VERSION + 1, "RecipePlan", {}])
    result = subprocess.run([sys.executable, "-c", "print(1)"], env=project.env, capture_output=True, text=True)
    assert (result.stdout, "WITHOUT ampdoctor" in result.stderr) == ("1\n", True)
