from types import SimpleNamespace

import pytest

from ampdoctor.measure.timings import Timing
from ampdoctor.measure.variants import Variants
from ampdoctor.record.environment import Environment
from ampdoctor.record.profile import Device, Operator, Profile
from ampdoctor.record.results import Block
from ampdoctor.record.script import Script
from ampdoctor.record.setting import Setting
from ampdoctor.workflows import run
from ampdoctor.workflows.examination import Examination


@pytest.mark.parametrize(("losses_ms", "is_reported"), [([0.1], True), ([6, 0.1], True), ([6, 6], False)])
def test_a_variant_is_called_unswitched_only_if_a_second_profile_agrees(monkeypatch, losses_ms, is_reported):
    takes = iter(losses_ms)

    def profile_ranks(*_):
        return [Profile("", False, 10, 10, {}, [Operator("mse_loss", "other", dtype="fp16", ms=next(takes))])], None

    monkeypatch.setattr(run, "profile_ranks", profile_ranks)
    monkeypatch.setattr(run, "fitted", lambda profile, *_: profile)
    fp32 = Timing("fp32", Setting("fp32"), blocks=(Block(0, 0, 1, 10.0),))
    examined = Examination(SimpleNamespace(), Device("cpu"), Environment(), Script(), Variants({"fp32": fp32}))
    (variant,) = run.profile(examined, fp32, 1).variants.for_record(on_cpu=True)
    assert (variant.error is None) == is_reported
