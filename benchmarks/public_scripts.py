"""Runs `ampdoctor run` on other people's scripts.

python benchmarks/public_scripts.py SOURCES DATA [--scripts in_half] [--runs 2] [--output FOLDER] [NAME ...]
"""

import argparse
import json
import os
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from rows import report
from shared import AMPDOCTOR, HERE, first_of, output_folder


def job_of(script, options):
    """Its arguments, folder and environment."""

    def filled(text):
        return text.format(sources=options.sources.absolute(), data=options.data.absolute())

    env = dict(os.environ)
    for variable, value in script.get("env", {}).items():
        env[variable] = os.pathsep.join(filter(None, [filled(value), env.get(variable)]))
    return filled(script["command"]).split(), filled(script["folder"]), env


def diagnose(name, number, script, options):
    saved, (arguments, folder, env) = options.output / f"{name}.{number}.json", job_of(script, options)
    budget = ["--budget", options.budget] if options.budget else []
    python = ["--python", HERE.parent / ".venv" / script["environment"]] if "environment" in script else []
    command = [*AMPDOCTOR, "run", *budget, *python, "--json", saved, *arguments]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    saved.with_suffix(".txt").write_text(result.stdout + result.stderr)
    record = None if result.returncode else json.loads(saved.read_text())
    report({"Script": name, "Run": number + 1, **outcome_of(record)})
    return record


def comparison_of(record):
    subject = next(variant for variant in record["variants"] if variant["name"] == record["subject"])
    return subject.get("versus_fp32") or {"verdict": "undecided", "speedup": None}


def first_rule(record):
    return record["findings"][0]["rule"] if record["findings"] else "none"


def outcome_of(record):
    if record is None:
        return {"Half against fp32": "failed"}
    comparison, proof = comparison_of(record), record["findings"] and record["findings"][0]["proof"]
    speedup = comparison["speedup"]
    return {
        "Half against fp32": f"{comparison['verdict']}, {speedup:.2f}x" if speedup else "not measured",
        "First finding": first_rule(record),
        "Its proof": f"{proof['speedup']:.2f}x with {proof['summary']}" if proof else None,
        "Numbers": first_of(record, "numbers"),
        "Checks, s": record["checking_s"],
        "Own time, s": round(record["measuring_s"]),
        "Start-ups, s": round(record["start_up_s"]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--scripts", default="scripts", help="the name of a list in public/")
    parser.add_argument("--budget")
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--first-run", type=int, default=1, help="its number, to add to earlier runs")
    parser.add_argument("--at-once", type=int, default=1, help="more than 1 disturbs the timings")
    parser.add_argument("--output", type=Path, help="where to keep the records and reports")
    options = parser.parse_intermixed_args()
    options.output = output_folder(options.output)
    scripts = tomllib.loads((HERE / "public" / f"{options.scripts}.toml").read_text())
    numbers = range(options.first_run - 1, options.first_run - 1 + options.runs)
    with ThreadPoolExecutor(options.at_once) as pool:
        runs = [
            [pool.submit(diagnose, name, number, scripts[name], options) for number in numbers]
            for name in options.names or scripts
        ]
    whole = [records for records in ([run.result() for run in each] for each in runs) if None not in records]
    decided = sum(all(comparison_of(record)["verdict"] != "undecided" for record in records) for records in whole)
    proven = sum(all(not r["findings"] or bool(r["findings"][0]["proof"]) for r in records) for records in whole)
    agreed = sum(len(set(map(first_rule, records))) == 1 for records in whole)
    seconds = median([record["measuring_s"] for records in whole for record in records] or [float("nan")])
    print(
        f"\nOf {len(runs)} scripts: {decided} decided, {proven} with the first finding proven or none, {agreed} with "
        f"runs that agree on it. Median {seconds:.0f} s."
    )


if __name__ == "__main__":
    main()
