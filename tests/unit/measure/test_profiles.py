"""A profile is taken again where its steps were unlike the timed ones."""

from types import SimpleNamespace

import pytest

from ampdoctor.measure.profiles import _record_usual_steps
from ampdoctor.probe import wire


@pytest.mark.parametrize(
    ("step_s", "shapes_vary", "kept"), [(0.001, False, "second"), (0.02, False, "first"), (0.001, True, "first")]
)
def test_compiling_that_the_timed_steps_cannot_have_held_is_not_profiled(tmp_path, step_s, shapes_vary, kept):
    traces = iter([wire.Trace(str(tmp_path / "first"), False, 0, 0.06), wire.Trace(str(tmp_path / "second"), False, 0)])
    timer = SimpleNamespace(ask=lambda *_: SimpleNamespace(replies=[next(traces)], error=None))
    answer = _record_usual_steps(timer, SimpleNamespace(step_s=step_s), wire.Profile(3), shapes_vary)
    assert answer.replies[0].path == str(tmp_path / kept)
