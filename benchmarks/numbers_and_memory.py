"""Runs `ampdoctor run` on scripts, and gives their numbers and memory findings and how their memory tables add up.

python benchmarks/numbers_and_memory.py [--at-once N] [--budget S] [--output FOLDER] "SCRIPT ARGUMENTS" ...

With no script, it takes the sound jobs, where any numbers finding is a false alarm.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rows import report
from shared import AMPDOCTOR, HERE, first_of, output_folder


def ledger_of(record):
    variant = next(each for each in record["variants"] if each["name"] == record["subject"])
    variant = next((each for each in record["variants"] if each["name"] == variant.get("same_as")), variant)
    if not ({"memory", "peak_memory_mb"} <= variant.keys()):
        return {}
    ledger, timed = variant["memory"], variant["peak_memory_mb"]
    tensors = ledger["peak_mb"] - ledger["rows"]["workspace"]
    return {"Timed peak, MB": timed, "The table, MB": ledger["peak_mb"], "Tensors, %": 100 * tensors / timed}


def row(command, options):
    words = shlex.split(command)
    name = re.sub(r"\W+", "_", " ".join([Path(words[0]).stem, *words[1:]]))
    saved, budget = options.output / f"{name}.json", ["--budget", options.budget] if options.budget else []
    # These checks time nothing, so the runs need not take turns on the device.
    env = os.environ | {"AMPDOCTOR_HOME": str(options.output / ".homes" / name)}
    result = subprocess.run(
        [*AMPDOCTOR, "run", *budget, "--json", saved, *words], env=env, capture_output=True, text=True
    )
    saved.with_suffix(".txt").write_text(result.stdout + result.stderr)
    if result.returncode:
        return {"Script": name, "Numbers": "failed"}
    record = json.loads(saved.read_text())
    findings = {kind.title(): first_of(record, kind) for kind in ("numbers", "memory")}
    return {"Script": name, **findings, "Checks, s": record["checking_s"], **ledger_of(record)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*")
    parser.add_argument("--at-once", type=int, default=1)
    parser.add_argument("--budget")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    options.output = output_folder(options.output)
    if not options.commands:
        from sound_jobs import JOBS

        options.commands = [shlex.join([str(HERE / "sound_jobs.py"), name]) for name in JOBS]
    with ThreadPoolExecutor(options.at_once) as pool:
        list(pool.map(lambda command: report(row(command, options)), options.commands))


if __name__ == "__main__":
    main()
