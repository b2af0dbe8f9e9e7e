import sys
import types
from contextlib import nullcontext

import pytest
import torch
from conftest import recent

from ampdoctor.edits.draft import NoEdit
from ampdoctor.edits.hunks import edited_files
from ampdoctor.edits.rewrites import REWRITES
from ampdoctor.record.results import Rewrite

SCRIPT = """\
import torch
from apex import amp
model = torch.nn.Linear(8, 8)
first = model.weight.detach().clone()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
for _ in range(20):
    optimizer.zero_grad()
    output = model(torch.ones(4, 8))
    loss = output.float().square().mean()
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    torch.nn.utils.clip_grad_norm_(CLIPPED, 0.1)
    optimizer.step()
"""


def native(tmp_path, source):
    path = tmp_path / "train.py"
    path.write_text(source)
    edit = REWRITES["native-amp"](Rewrite("native-amp", [(str(path), 9), (str(path), 6)], device="cpu"))
    return edited_files([edit])[str(path)].decode()


def ran(source):
    torch.manual_seed(0)
    exec(source, scope := {})
    return scope["model"].weight.detach() - scope["first"], scope["output"].dtype


@recent
@pytest.mark.parametrize("clipped", ["model.parameters()", "amp.master_params(optimizer)"])
def test_the_native_script_runs_in_fp16_and_clips_unscaled_gradients(tmp_path, monkeypatch, clipped):
    source = SCRIPT.replace("CLIPPED", clipped)
    moved, dtype = ran(native(tmp_path, source))
    switched_off = types.SimpleNamespace(
        initialize=lambda *given, **_: given,
        scale_loss=lambda loss, _: nullcontext(loss),
        master_params=lambda optimizer: optimizer.param_groups[0]["params"],
    )
    monkeypatch.setitem(sys.modules, "apex", types.SimpleNamespace(amp=switched_off))
    assert dtype == torch.float16
    assert float((moved - ran(source)[0]).norm() / moved.norm()) < 0.11  # the scaler may skip an update or two


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("optimizer.step()", "optimizer.step(), amp.state_dict()", "amp.state_dict"),
        ("scaled.backward()", "scaled.backward(); print(scaled)", "more than the backward pass"),
        ("model, optimizer = amp", "net, optimizer = amp", "other names"),
    ],
)
def test_what_it_cannot_move_is_refused(tmp_path, old, new, reason):
    with pytest.raises(NoEdit, match=reason):
        native(tmp_path, SCRIPT.replace(old, new))
