"""What one variant leaves behind in the script's own variables can break the next one's first step."""

import pytest
from conftest import recent

from ampdoctor.probe import wire
from ampdoctor.process.configuration import Configuration
from ampdoctor.process.failures import Blame
from ampdoctor.process.pool import LaunchLost, Options, ProcessPool
from ampdoctor.process.target import target_of
from ampdoctor.record.setting import Setting

DECODING = """
import torch
model, cache = torch.nn.Linear(8, 8), []
while True:
    with torch.autocast("cpu", torch.bfloat16):
        cache = [*cache[-1:], model(torch.ones(2, 8)).detach()]
    cache[0] @ cache[-1].T
"""


@recent
@pytest.mark.parametrize(
    ("order", "blame"), [(wire.TimeBlock(3), Blame.ANOTHER_SETTING), (wire.MeasureMemory(), Blame.NOTHING)]
)
def test_a_cache_in_the_last_variants_dtype_is_not_held_against_the_script(project, monkeypatch, order, blame):
    monkeypatch.chdir(project.folder)
    project.write(DECODING)
    bf16, fp32 = (Configuration(name, Setting(name)) for name in ("bf16", "fp32"))
    with ProcessPool(target_of(["train.py"]), project.folder, Options()) as pool:
        pool.observe()
        pool.request(bf16, wire.TimeBlock(3), 60)
        pool.note_warm(bf16)
        pool.note_warm(fp32)
        with pytest.raises(LaunchLost) as lost:
            pool.request(fp32, order, 60)
    assert (lost.value.failure.blame, pool.notes, pool.lifetime) == (blame, {}, None)
