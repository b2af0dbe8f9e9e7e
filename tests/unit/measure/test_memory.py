from types import SimpleNamespace

import pytest
import torch
from conftest import recent
from torch import nn

from ampdoctor.api import _in_this_process
from ampdoctor.measure import cures
from ampdoctor.measure.memory import peak_of
from ampdoctor.measure.timings import Timing
from ampdoctor.process.pool import Options, ProcessPool
from ampdoctor.record.memory import MemoryUse
from ampdoctor.record.numbers import Check
from ampdoctor.record.profile import Place
from ampdoctor.record.results import Finding, Proof, Variant
from ampdoctor.record.run import Record
from ampdoctor.record.setting import Change, Hunk, RemedyUse, Setting, SourceEdit
from ampdoctor.report import document
from ampdoctor.workflows.run import observe


@recent
@pytest.mark.parametrize("is_mapped", [False, True])
def test_the_copies_of_an_earlier_remedy_do_not_count_towards_a_peak(is_mapped):
    model, x = nn.Linear(1024, 1024).requires_grad_(False), torch.ones(2, 1024)
    if is_mapped:  # as a checkpoint's weights are on the CPU
        model.weight.data = torch.frombuffer(bytearray(4 << 20), dtype=torch.float32).view(1024, 1024)
    with (
        _in_this_process(lambda: model(x), None) as (target, folder, launcher),
        ProcessPool(target, folder, Options(1), launcher) as pool,
    ):
        timer, plain = observe(pool).timer, Timing("fp32", Setting("fp32"))
        before = peak_of(timer, plain)
        assert peak_of(timer, Timing("copies", Setting("bf16", [RemedyUse("half-weights")]))) > before + 1.9
        assert peak_of(timer, plain) == pytest.approx(before, abs=0.1)


@pytest.mark.parametrize(("line", "peak_mb", "saved_mb"), [(7, 40, 60), (8, 40, None), (7, 95, None)])
def test_the_edit_that_speeds_a_line_up_is_tried_for_its_memory_too(monkeypatch, line, peak_mb, saved_mb):
    change = Change(edits=[SourceEdit("fused attention", [Hunk("train.py", 7, ["a"], ["b"])])])
    proof = Proof(3.0, None, 1.0, change, "fused attention", Check(True))
    slow = Finding("unfused-attention", 2, [Place("train.py", 7)], proof, "", "Fuse it.", status="proven")
    large = Finding("fp32-activations", 0, [Place("train.py", line)], None, "", "Use chunks.", kind="memory")
    record = Record(command="run", subject="bf16", variants=[Variant("bf16", memory=MemoryUse(100, {}, [], []))])
    monkeypatch.setattr(cures, "memory_after_trials", lambda *_: MemoryUse(peak_mb, {}, [], []))
    tried = cures.Cures(SimpleNamespace(batches_vary=False), None, Timing("bf16", Setting("bf16")), record)
    *_, record.findings = [slow, large], *tried.prove([slow, large])
    assert (record.findings[1].cost_mb, record.findings[1].advice) == (
        saved_mb,
        "Fuse it." if saved_mb else "Use chunks.",
    )
    assert [bool(document._item(record, 1, each).diff) for each in record.findings] == [True, False]
