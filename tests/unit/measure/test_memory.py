import pytest
import torch
from conftest import recent
from torch import nn

from ampdoctor.api import _in_this_process
from ampdoctor.measure.memory import peak_of
from ampdoctor.measure.timings import Timing
from ampdoctor.process.pool import Options, ProcessPool
from ampdoctor.record.setting import RemedyUse, Setting
from ampdoctor.workflows.run import observe


@recent
def test_the_copies_of_an_earlier_remedy_do_not_count_towards_a_peak():
    model, x = nn.Linear(1024, 1024).requires_grad_(False), torch.ones(2, 1024)
    with (
        _in_this_process(lambda: model(x), None) as (target, folder, launcher),
        ProcessPool(target, folder, Options(1), launcher) as pool,
    ):
        timer, plain = observe(pool).timer, Timing("fp32", Setting("fp32"))
        before = peak_of(timer, plain)
        assert peak_of(timer, Timing("copies", Setting("bf16", [RemedyUse("half-weights")]))) > before + 1.9
        assert peak_of(timer, plain) == pytest.approx(before, abs=0.1)
