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

from ampdoctor.diagnosis.claims import job_gain
from ampdoctor.edits.hunks import edited_files
from ampdoctor.record.run import load
from ampdoctor.record.setting import AS_WRITTEN, Hunk, SourceEdit

STARTED_AT_ONCE = 6


def claimed_gain(record):
    """For the whole job, against the script as written."""
    proof = record.findings[0].proof
    return job_gain(record.script, record.variant(AS_WRITTEN).step_ms, proof.step_ms, proof.outside_ratio)


def batch_factor(change):
    return next((use.options["times"] for use in change.remedies if use.name == "larger-batch"), 1)


def larger_loader(record, times):
    (file, line), size = record.script.loader.made_at, record.script.loader.batch_size
    old = Path(file).read_text().splitlines(True)[line - 1]
    return SourceEdit("", [Hunk(file, line, [old], [old.replace(f"batch_size={size}", f"batch_size={times * size}")])])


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
    timing = ["--backward", f"--warm-up={script.get('warm_up', 32)}", f"--steps={script['steps']}"]
    before, flags = Plain(*timing, *arguments, env=env, cwd=folder), list(change.args)
    if (times := batch_factor(change)) > 1:
        flags += script.get("batch_size", "").format(times * record.script.loader.batch_size).split()
    edits = change.edits or ([larger_loader(record, times)] if times > 1 and not flags else [])
    if edits:
        before.wait_until_ready()
    with edited(edits):
        recipe = recipe_for(record, change, options.records.absolute() / f"{name}.toml")
        after = Plain(*timing, *arguments, *flags, env=env, cwd=folder, recipe=recipe)
        if edits:
            after.wait_until_ready()
    return {"before": before, "after": after}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("sources", "data", "records"):
        parser.add_argument(name, type=Path)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    scripts = tomllib.loads((HERE / "public/scripts.toml").read_text())
    records = {name: load(max(options.records.glob(f"{name}.*.json"))) for name in options.names or scripts}
    proven = [name for name, record in records.items() if record.findings and record.findings[0].proof]
    timed = plain_groups(proven, STARTED_AT_ONCE, lambda name: start(name, records[name], scripts[name], options))
    for name, times in timed:
        proof, claimed = records[name].findings[0].proof, claimed_gain(records[name])
        gain = batch_factor(proof.change) * times["before"] / times["after"]
        gains = {"Claimed, x": claimed, "Measured, x": gain, "Off by, %": 100 * (gain / claimed - 1)}
        report(
            {
                "Script": name,
                "Advice": proof.summary,
                "Before, ms": times["before"],
                "After, ms": times["after"],
                **gains,
            }
        )


if __name__ == "__main__":
    main()
