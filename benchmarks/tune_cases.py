"""Tunes each case that has a mended time, and times the job under `ampdoctor apply` beside the script as written.

    python benchmarks/tune_cases.py benchmarks/cases [--budget SECONDS] [--jobs N] [--whole NAME,...] [NAME ...]

"Known" is the mend's time in answers.toml, and "by hand" that of the edit in mends.toml, taken in this run. "Claimed"
is the gain that `tune` states, and "applied" the one that plain.py finds.
"""

import argparse
import os
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec
from rows import report
from shared import Plain, answers_in, ingredients, output_folder, plain_groups, step_options, tune

from ampdoctor.record.results import Finding
from ampdoctor.tuning.verdict import needs_edit


@dataclass
class Case:
    script: Path
    answer: dict
    edits: dict
    record: dict | None = None

    @property
    def env(self):
        return os.environ | self.answer.get("env", {})


def edited(case, output):
    text, path = case.script.read_text(), output / f"{case.script.stem}.mended.py"
    for old, new in case.edits.items():
        text = text.replace(old, new)
    path.write_text(text)
    return path


def seconds_for(record):
    """A leak allows few steps. Random shapes need many, and so do batches that come in bursts."""
    rules = {finding["rule"] for finding in record["findings"]}
    return 0.4 if "memory-growth" in rules else 6 if rules & {"shape-churn", "input-bound"} else 1.5


def start_timings(case, options):
    timing = [*step_options(case.record), f"--seconds={seconds_for(case.record)}"]
    timing += ["--whole"] if case.script.stem in options.whole.split(",") else []
    started = {"written": Plain(*timing, case.script, env=case.env)}
    if case.record["recipe"]:
        started["applied"] = Plain(*timing, case.script, env=case.env, recipe=case.record["recipe"]["path"])
    if case.edits:
        started["by hand"] = Plain(*timing, edited(case, options.output), env=case.env)
    return started


def row(case, times):
    recipe, findings = case.record["recipe"], msgspec.convert(case.record["findings"], list[Finding])
    return {
        "Case": case.script.stem,
        "As written, ms": times["written"],
        "Known, ms": case.answer["ms"]["mended"],
        "By hand, ms": times.get("by hand"),
        "Recipe, ms": times.get("applied"),
        "Claimed, x": recipe and recipe["speedup"],
        "Applied, x": recipe and times["written"] / times["applied"],
        "The recipe holds": ingredients(recipe),
        "Source edit for": ", ".join(finding.rule for finding in findings if needs_edit(finding)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--budget", default="300")
    parser.add_argument("--jobs", type=int, default=1, help="how many scripts to tune at once, taking turns")
    parser.add_argument("--whole", default="", help="cases to time from their second step to their end")
    parser.add_argument("--output", type=Path, help="where to keep the records, reports and recipes")
    options = parser.parse_intermixed_args()
    options.output = output_folder(options.output)
    mends = tomllib.loads((options.cases / "mends.toml").read_text())
    cases = [
        Case((options.cases / f"{name}.py").absolute(), answer, mends.get(name, {}))
        for name, answer in answers_in(options.cases, options.names).items()
        if "mended" in answer.get("ms", {})
    ]

    def tune_case(case):
        case.record = tune(case.script, options.output, "--budget", options.budget, env=case.env)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(tune_case, cases))
    tuned = [case for case in cases if case.record]
    for case, times in plain_groups(tuned, options.jobs, lambda case: start_timings(case, options)):
        report(row(case, times))
    if failed := [case.script.stem for case in cases if not case.record]:
        raise SystemExit(f"tune failed on {', '.join(failed)}. Its output is in {options.output}.")


if __name__ == "__main__":
    main()
