"""Measures the measurement: how often a variant is called different from itself, and a 10% slowdown is found.

python benchmarks/error_rates.py [--trials 100] [--seconds 3] [--busy]
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from rows import report

from ampdoctor.measure import stats
from ampdoctor.measure.timings import Timing
from ampdoctor.process.pool import Options, ProcessPool
from ampdoctor.process.target import target_of
from ampdoctor.record.setting import RemedyUse, Setting
from ampdoctor.workflows.run import observe

# debug-off changes nothing here but this flag, on which the script plants its slowdown.
SCRIPT = """
import time, torch
from torch import nn
device = "cuda" if torch.cuda.is_available() else "cpu"
width = 2048 if device == "cuda" else 256
model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
x = torch.randn(width, width, device=device)
torch.backends.cudnn.deterministic = True
while True:
    begin = time.perf_counter()
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
    until = begin + 1.1 * (time.perf_counter() - begin)
    while not torch.backends.cudnn.deterministic and time.perf_counter() < until:
        pass
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=3.0, help="the budget of one comparison")
    parser.add_argument("--busy", action="store_true", help="keep every core busy in bursts meanwhile")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "train.py").write_text(SCRIPT)
        load = "import random, time\nwhile True: sum(range(random.randrange(10**7))); time.sleep(random.random() / 10)"
        # Linux shares the cores out between sessions, so loads that share one would hardly touch the script.
        for _ in range(2 * os.cpu_count() * options.busy):
            stack.callback(subprocess.Popen([sys.executable, "-c", load], start_new_session=True).kill)
        pool = stack.enter_context(ProcessPool(target_of([str(folder / "train.py")]), folder, Options()))
        timer = observe(pool).timer
        others = {"itself": [], "a planted 10% slowdown": [RemedyUse("debug-off")]}
        for name in ["itself"] if options.busy else others:
            verdicts = Counter()
            for _ in range(options.trials):
                first, second = Timing("a", Setting("fp32")), Timing("b", Setting("fp32", others[name]))
                first, second = timer.compare([first, second], first, options.seconds).timings
                verdicts[stats.compare(first.blocks, second.blocks).verdict] += 1
            counts = {verdict.title(): verdicts[verdict] for verdict in ("faster", "slower", "same", "undecided")}
            report({"Compared with": name + ", on a busy machine" * options.busy, **counts})


if __name__ == "__main__":
    main()
