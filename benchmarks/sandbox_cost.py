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
    print(
        f"With {sandbox.protection}, a start takes {inside - outside:.3f} s longer, and choosing took {choosing:.3f} s."
    )


def step_of(job, folder, *options):
    path = folder / "record.json"
    command = [*AMPDOCTOR, "run", "--budget=4", "--no-prove", "--json", path, *options, *shlex.split(job)]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    record = json.loads(path.read_text())
    step_ms = next(variant["step_ms"] for variant in record["variants"] if variant["name"] == "as-written")
    return step_ms, f"{step_ms:.2f} ms, {record['protection']}, {[each['rule'] for each in record['findings']]}"


def main():
    with tempfile.TemporaryDirectory() as name:
        start_cost(Path(name))
        for job in sys.argv[1:]:
            inside, outside = step_of(job, Path(name)), step_of(job, Path(name), "--no-sandbox")
            print(f"| {job} | {inside[1]} | {outside[1]} | {inside[0] / outside[0] - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
