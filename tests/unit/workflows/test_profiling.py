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


@pytest.mark.parametrize(
    ("name", "is_finite", "operators", "ran_in"),
    [
        ("fp32", True, [("matmul", "fp32", 2), ("matmul", "fp16", 1)], "fp16"),
        ("bf16", False, [("matmul", "bf16", 9), ("matmul", "fp16", 1)], "fp16"),
        ("bf16", True, [("matmul", "bf16", 9), ("matmul", "fp16", 1)], None),
        ("bf16", False, [("matmul", "bf16", 1), ("rnn", "fp16", 9)], None),  # as cuDNN does under bf16 autocast
        ("fp16", False, [("matmul", "fp16", 9)], None),
    ],
)
def test_a_variant_that_was_switched_in_part_names_the_dtype_that_stayed(name, is_finite, operators, ran_in):
    timing = Timing(name, Setting(name), blocks=(Block(0, 0, 1, 10),), finite=is_finite)
    profile = Profile("", True, 10, 10, {}, [Operator("op", kind, dtype=dtype, ms=ms) for kind, dtype, ms in operators])
    (variant, *_) = Variants({name: timing, "fp32": timing}, {name: profile}).for_record(on_cpu=False)
    assert variant.error == (ran_in and f"could not be switched: its operators ran in {ran_in}")
