"""Runs generated jobs as written and under a recipe, and counts those that end alike.

    python benchmarks/generated_jobs.py [--count N] [--device cpu] [--first SEED] [--only NAME,...] [--two-ranks]

The jobs, and the tolerance for each remedy, are those of tests/contract.
"""

import argparse
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import torch
from rows import report

sys.path.insert(0, str(Path(__file__).absolute().parents[1] / "tests" / "contract"))
from subjects import SUBJECTS, trial, trials_on_two_ranks


def outcomes_of(cases, options):
    if options.two_ranks:
        with tempfile.TemporaryDirectory() as folder:
            both = trials_on_two_ranks(cases, Path(folder))
        pairs = zip(both[: len(cases)], both[len(cases) :], strict=True)
        yield from (max(pair, key=lambda outcome: outcome.worst[1]) for pair in pairs)
        return
    for name, seed in cases:
        try:
            yield trial(name, seed, options.device)
        except Exception:
            print(f"{name}, seed {seed}, crashed:\n{traceback.format_exc()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--only", default=",".join(SUBJECTS))
    parser.add_argument("--two-ranks", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    names = [name for name in options.only.split(",") if not (options.two_ranks and name == "no-grad")]
    cases = [(names[seed % len(names)], seed) for seed in range(options.first, options.first + options.count)]
    jobs, alike, aside, worst = Counter(name for name, _ in cases), Counter(), Counter(), Counter()
    for outcome in outcomes_of(cases, options):
        name = outcome.names[0]
        alike[name] += outcome.agrees
        aside[name] += f"{name} steps aside" in outcome.said
        worst[name] = max(worst[name], outcome.worst[1])
        if not outcome.agrees:
            print(outcome, flush=True)
    for name in jobs:
        report(
            {
                "Recipe": name + " on two ranks" * options.two_ranks,
                "Jobs": jobs[name],
                "Alike": alike[name],
                "Stepped aside": aside[name],
                "Largest difference": worst[name],
                "Tolerance": SUBJECTS[name].tolerance,
            }
        )
    print(f"{alike.total()} of {len(cases)} ended alike.")
    sys.exit(alike.total() != len(cases))


if __name__ == "__main__":
    main()
