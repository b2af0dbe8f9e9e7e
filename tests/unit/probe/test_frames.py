import sys
import weakref

import pytest

from ampdoctor.probe.core.frames import end_tracing, locals_of

pytestmark = pytest.mark.skipif(sys.gettrace() is not None, reason="a debugger or coverage needs the snapshot")


class Logits:
    pass


def test_a_look_at_a_functions_variables_keeps_none_alive():
    logits = Logits()
    reference = weakref.ref(logits)
    assert type(locals_of(sys._getframe())["logits"]) is Logits
    assert reference() is logits
    logits = None
    assert reference() is None


def test_the_locals_that_a_script_keeps_stay_whole():
    def configure(rate):
        settings = locals()
        locals_of(sys._getframe())
        return settings

    assert configure(0.1)["rate"] == 0.1


def test_tracing_lines_keeps_none_alive():
    logits, previous = Logits(), sys.gettrace()
    reference = weakref.ref(logits)
    sys.settrace(lambda *_: None)
    sys._getframe().f_trace = lambda frame, *_: frame.f_locals and None
    assert reference() is logits
    end_tracing(previous)
    logits = None
    assert reference() is None
