"""Follows the first advice for each public script, and times the job before and after with plain.py.

    python benchmarks/followed_advice.py SOURCES DATA RECORDS [NAME ...]

RECORDS is the --output of public_scripts.py. Flags are passed and edits are made, as a user would. A precision and
any other remedy go into a recipe for `apply`. The jobs run outside the sandbox, and write into SOURCES and DATA.
"""

import argparse
import contextlib
import tomllib
from pathlib import Path

import msgspec
from public_scripts import job_of
from rows import report
from shared import HERE, Plain, plain_groups

from ampdoctor.diagnosis.claims import outside_share
from ampdoctor.edits.hunks import edited_files
from ampdoctor.record.run import load
from ampdoctor.record.setting import AS_WRITTEN

TIMING = ["--backward", "--warm-up=24", "--seconds=5"]
STARTED_AT_ONCE = 3


def claimed_gain(record):
    """For the whole job, against the script as written."""
    written_ms = record.variant(AS_WRITTEN).step_ms
    outside = outside_share(record.script, written_ms) or 0.0
    return 1 / (outside + (1 - outside) * record.findings[0].proof.step_ms / written_ms)


def batch_factor(change):
    return next((use.options["times"] for use in change.remedies if use.name == "larger-batch"), 1)


def recipe_for(record, change, path):
    precision = change.precision or record.subject
    remedies = {use.name: use.options for use in change.remedies if use.name != "larger-batch"}
    if precision == AS_WRITTEN and not remedies:
        return None
    path.write_bytes(msgspec.toml.encode({"format": 1, "precision": precision, "remedies": remedies}))
    return path


@contextlib.contextmanager
def edited(edits):
    files = {Path(file): text for file, text in edited_files(edits).items()}
    originals = {path: path.read_bytes() for path in files}
    try:
        for path, text in files.items():
            path.write_bytes(text)
        yield
    finally:
        for path, text in originals.items():
            path.write_bytes(text)


def start(name, record, script, options):
    (arguments, folder, env), change = job_of(script, options), record.findings[0].proof.change
    before, flags = Plain(*TIMING, *arguments, env=env, cwd=folder), list(change.args)
    if (times := batch_factor(change)) > 1:
        flags += script["batch_size"].format(times * record.script.loader.batch_size).split()
    if change.edits:
        before.wait_until_ready()
    with edited(change.edits):
        recipe = recipe_for(record, change, options.records.absolute() / f"{name}.toml")
        after = Plain(*TIMING, *arguments, *flags, env=env, cwd=folder, recipe=recipe)
        if change.edits:
            after.wait_until_ready()
    return {"before": before, "after": after}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("sources", "data", "records"):
        parser.add_argument(name, type=Path)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    scripts = tomllib.loads((HERE / "public/scripts.toml").read_text())
    records = {name: load(options.records / f"{name}.0.json") for name in options.names or scripts}
    proven = [name for name, record in records.items() if record.findings and record.findings[0].proof]
    timed = plain_groups(proven, STARTED_AT_ONCE, lambda name: start(name, records[name], scripts[name], options))
    for name, times in timed:
        proof, claimed = records[name].findings[0].proof, claimed_gain(records[name])
        gain = batch_factor(proof.change) * times["before"] / times["after"]
        gains = {"Claimed, x": claimed, "Measured, x": gain, "Off by, %": 100 * (gain / claimed - 1)}
        report({"Script": name, "Advice": proof.summary, **gains})


if __name__ == "__main__":
    main()
