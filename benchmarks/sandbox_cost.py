"""What the sandbox adds to a start, and to the step of each job that is named.

    python benchmarks/sandbox_cost.py ["script.py" | "-- torchrun ..."] ...

Each job is diagnosed with the sandbox and with --no-sandbox, and the two times of its step as written are compared.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from rows import report
from shared import AMPDOCTOR

from ampdoctor.process.sandbox.sandbox import Sandbox

_STARTS = 21


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def start_cost(folder):
    """From the order to start a program that does nothing, until its sandbox is ready for the next."""
    sandbox = Sandbox(folder, ["/bin/true"], with_network=False, is_wanted=True)
    choosing = seconds(sandbox.open)

    def start():
        with sandbox.start(["/bin/true"], dict(os.environ), sandbox.exchange, {}, sys.stderr.buffer) as job:
            assert job.wait() == 0
        sandbox.finish_launch(0, ())

    inside = median(seconds(start) for _ in range(_STARTS))
    outside = median(seconds(lambda: subprocess.run(["/bin/true"], check=True)) for _ in range(_STARTS))
    sandbox.close()
    report({"Sandbox": sandbox.protection, "Added to a start, s": inside - outside, "Choosing it, s": choosing})


def step_of(job, folder, *options):
    path = folder / "record.json"
    command = [*AMPDOCTOR, "run", "--budget=4", "--no-prove", "--json", path, *options, *shlex.split(job)]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    record = json.loads(path.read_text())
    return next(variant["step_ms"] for variant in record["variants"] if variant["name"] == "as-written")


def main():
    with tempfile.TemporaryDirectory() as name:
        start_cost(Path(name))
        for job in sys.argv[1:]:
            inside, outside = step_of(job, Path(name)), step_of(job, Path(name), "--no-sandbox")
            report({"Job": job, "Inside, ms": inside, "Outside, ms": outside, "Added, %": 100 * (inside / outside - 1)})


if __name__ == "__main__":
    main()
