"""Which timed blocks count, and how long they are."""

from types import SimpleNamespace

import pytest
import torch
from in_process import mlp, running

from ampdoctor.measure.arms import Arm
from ampdoctor.measure.bench import Bench
from ampdoctor.record.profile import Device
from ampdoctor.record.setting import Setting, use


def repeated(*blocks):
    """Each block is one step, given by its precision and batch size."""
    model, batch = mlp(), SimpleNamespace(size=blocks[0][1])
    with running(lambda: model(torch.ones(batch.size, 32)), "ieee") as order:
        for precision, batch.size in blocks:
            yield order("block", settle=0, steps=1, setting={"precision": precision, "remedies": []})["disturbed"]


def test_each_variant_warms_up_once_on_a_short_last_batch():
    blocks = [(precision, size) for size in (8, 3, 3, 8) for precision in ("ieee", "bf16")]
    assert list(repeated(*blocks)) == [False, False, True, True, False, False, False, False]


def test_new_shapes_count_where_they_keep_coming():
    assert list(repeated(*[("bf16", size) for size in range(1, 9)]))[4:] == [False] * 4


@pytest.mark.parametrize("brief", [False, True])
def test_added_workers_are_timed_over_whole_bursts(brief):
    arm = Arm("workers", Setting().changed(use("loader-workers", workers=12)), step_s=0.05)
    assert Bench(None, Device("cuda", ""), 0)._steps_for(arm, brief)[0] == 12


@pytest.mark.parametrize(("waited_s", "steps"), [(0.0, 1), (0.3, 4)])
def test_a_variants_first_block_spans_a_burst_if_another_waited_for_the_workers(waited_s, steps):
    reply = dict.fromkeys(("peak_bytes", "skipped", "new_shapes", "disturbed", "profiling", "problem"), 0)
    reply |= {"seconds": 0.5, "loader_seconds": waited_s, "bytes_in_use": [0, 0], "queued": [0, 0], "weights_finite": 1}
    bench = Bench(SimpleNamespace(request=lambda *_: [reply], launches=1, launch=None), Device("cuda", ""), 4)
    bench._block(Arm("fp32", Setting("fp32")), 1, 0)
    assert bench._steps_for(Arm("bf16", Setting("bf16"), step_s=0.5))[0] == steps
