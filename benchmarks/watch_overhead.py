"""What `ampdoctor watch` adds to a step of one of the models: python benchmarks/watch_overhead.py gpt2 [SECONDS]

Two processes differ by more than that, so the watching goes on and off in one.
"""

import sys
import tempfile
import textwrap
import time

import torch
from rows import overhead_of, report
from shared import HERE

from ampdoctor.probe.torch import hooks
from ampdoctor.probe.torch.watching.snapshots import Snapshots
from ampdoctor.probe.torch.watching.watcher import Watcher

STEPS = 4
name, seconds = sys.argv[1], float((sys.argv[2:] or [40])[0])
set_up, _, body = (HERE / "models" / f"{name}.py").read_text().partition("for _ in range(10**7):\n")
step, names, snapshots = compile(textwrap.dedent(body), name, "exec"), {}, Snapshots()
exec(set_up, names)
hooks.gc = type("OnlyOurs", (), {"get_objects": staticmethod(lambda: [names["optimizer"]])})


def step_seconds():
    for count in (1, STEPS):
        names["loss"].item()
        begin = time.perf_counter()
        for _ in range(count):
            exec(step, names)
    names["loss"].item()
    torch.cuda.synchronize() if torch.cuda.is_available() else None
    return (time.perf_counter() - begin) / STEPS


def watched():
    watcher = Watcher(tempfile.gettempdir())
    watcher._snapshots, watcher._step, watcher._sound_until = snapshots, 10**6, 10**6
    hooks.install(watcher.runner, late=True)
    try:
        return step_seconds()
    finally:
        assert watcher.is_on and watcher._step > 10**6 + STEPS
        watcher.runner.job.patches.close()
        snapshots._copies = [(0, copies) for _, copies in snapshots._copies]


exec(step, names)
for _ in range(2):  # the two copies of the weights are allocated once
    snapshots._next_at = 0.0
    watched()
pairs, deadline = [], time.monotonic() + seconds
while time.monotonic() < deadline or len(pairs) < 2:
    pairs.append((step_seconds(), watched()) if len(pairs) % 2 else (watched(), step_seconds())[::-1])
report({"Model": name, **overhead_of(pairs)})
