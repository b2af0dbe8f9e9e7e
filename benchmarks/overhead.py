"""What the probe adds to a launch-bound step while it is timing, and what `apply` adds with no remedy.

Two processes of such a step differ by far more than that, so the hooks go on and off in one.
"""

import time
from statistics import median

import torch
from rows import overhead_of, report
from torch import nn

from ampdoctor.probe import wire
from ampdoctor.probe.core import adapter as core
from ampdoctor.probe.core.clocks import Clocks
from ampdoctor.probe.torch import hooks
from ampdoctor.probe.torch.adapter import TorchAdapter
from ampdoctor.probe.torch.applying import apply_recipe, withdraw_recipe

SECONDS, STEPS = 20, 20
device = "cuda" if torch.cuda.is_available() else "cpu"
side = 16 if device == "cuda" else 2
blocks = [nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(6)]
model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 8)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = torch.randn(32, 16, side, side, device=device), torch.randint(8, (32,), device=device)


class EndlessBlock:
    def exchange(self, *_):
        return wire.Request(wire.TimeBlock(10**9), wire.Setting("bf16"))


def step_seconds(steps):
    begin = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    loss.item()
    return (time.perf_counter() - begin) / steps


def plain():
    step_seconds(10)  # the hooks are new, and Python has yet to specialise their code
    return step_seconds(STEPS)


def probed():
    adapter = TorchAdapter(wire.Measuring(), core.Surroundings("", Clocks(), socket=""))
    try:
        result = plain()
        assert adapter.loop.step_count > STEPS
        return result
    finally:
        adapter.switch(wire.Setting())
        adapter.job.patches.close()


def applied():
    apply_recipe(wire.RecipePlan(wire.Setting("bf16", in_recipe=True)))
    try:
        return plain()
    finally:
        withdraw_recipe()


core.connect = lambda *_: EndlessBlock()
hooks.gc = type("OnlyOurs", (), {"get_objects": staticmethod(lambda: [optimizer])})
step_seconds(50)
for name, hooked in (("a small CNN", probed), ("the same under apply", applied)):
    pairs, deadline = [], time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        pairs.append((plain(), hooked()) if len(pairs) % 2 else (hooked(), plain())[::-1])
    report({"Model": name, **overhead_of(pairs), "Added, ms": 1000 * median(ours - theirs for theirs, ours in pairs)})
