"""Runs a real job as written and under a recipe, and compares the losses that it prints and their pace.

    python benchmarks/applied_job.py RECIPE script.py [its arguments]

The step rate is taken from the times at which the job prints its loss, over the last two thirds of those lines.
"""

import os
import re
import signal
import sys
import time
import tomllib
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from subprocess import PIPE, STDOUT, Popen

from rows import report
from shared import signal_all

from ampdoctor.process.device_lock import DeviceLock

_LOSS = re.compile(r"(?:train loss|'loss':) '?([-+.e\d]+|nan|inf)")
_WINDOW = 5


def wait_for_the_device(job, turn):
    """So a job may start and compile while other runs are timed. Gives the seconds for which it was stopped."""
    began = time.monotonic()
    signal_all(job, signal.SIGSTOP)
    try:
        turn.enter_context(DeviceLock().take())
    finally:
        signal_all(job, signal.SIGCONT)
    return time.monotonic() - began


def printed_losses(command):
    began, lines = time.monotonic(), []
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    with Popen(command, stdout=PIPE, stderr=STDOUT, text=True, env=env) as job, ExitStack() as turn:
        for line in job.stdout:
            if found := _LOSS.search(line):
                began += 0 if lines else wait_for_the_device(job, turn)
                lines.append((time.monotonic(), float(found[1])))
            elif "ampdoctor" in line or "Error" in line:
                print(line, end="")
    if job.returncode or len(lines) < 3 * _WINDOW:
        raise SystemExit(f"{command} exited with {job.returncode} after {len(lines)} losses.")
    steady = lines[len(lines) // 3 :]
    return [loss for _, loss in lines], steady[-1][0] - steady[0][0], time.monotonic() - began


def main():
    recipe, *job = sys.argv[1:]
    plain = printed_losses([sys.executable, *job])
    applied = printed_losses([sys.executable, "-m", "ampdoctor", "apply", recipe, *job])
    means = [
        [fmean(run[0][at : at + _WINDOW]) for at in range(0, len(run[0]) - 4, _WINDOW)] for run in (plain, applied)
    ]
    for name, run, curve in zip(("as written", "applied"), (plain, applied), means, strict=True):
        print(f"{name:>10}: steady part {run[1]:.3f} s, whole job {run[2]:.1f} s, loss", *(f"{x:.4f}" for x in curve))
    gap = max(abs(theirs / ours - 1) for ours, theirs in zip(*means, strict=True))
    report(
        {
            "Job": " ".join(Path(word).stem for word in job if word.endswith(".py")),
            "Claimed, x": tomllib.loads(Path(recipe).read_text()).get("tuned_on", {}).get("speedup"),
            "Steady gain, x": plain[1] / applied[1],
            "Whole job's gain, x": plain[2] / applied[2],
            "Largest gap in the loss, %": 100 * gap,
        }
    )


if __name__ == "__main__":
    main()
