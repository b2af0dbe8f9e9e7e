"""Tunes each script in benchmarks/models, and times its recipe beside plain autocast and torch.compile.

    python benchmarks/tune_models.py [--budget SECONDS] [--jobs N] [--autotune SECONDS] [NAME ...]

All times but the claimed one come from plain.py; the recipe's under `ampdoctor apply`.
"""

import argparse
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from shared import HERE, Plain, ingredients, output_folder, plain_groups, step_options, tune

HEADER = "| model | autocast ms | compiled ms | pytorch-autotune ms | recipe ms | claimed ms | recipe |"
AUTOTUNE = HERE / "with_autotune.py"
MOST_STARTED_AT_ONCE = 3  # each has up to four processes, which hold their GPU memory while they wait


def autotune_environment(script, output):
    return os.environ | {"PYTORCH_AUTOTUNE_CACHE": str(output / f"{script.stem}.autotune.json")}


def search_with_autotune(script, output, budget):
    """A result that `output` holds already is used again."""
    with (output / f"{script.stem}.autotune.txt").open("a") as log:
        command = [sys.executable, AUTOTUNE, script, budget, "--search"]
        subprocess.run(command, env=autotune_environment(script, output), stdout=log, stderr=log, check=False)


def start_timings(script, record, output, options):
    timing, recipe = [*step_options(record), script], (record["recipe"] or {}).get("path")
    started = {
        "autocast": Plain(*timing),
        "compiled": Plain(*timing, "--compile"),
        "applied": Plain(*timing, recipe=recipe),
    }
    if options.autotune:
        timing = [
            "--warm-up=10",
            f"--line={len(AUTOTUNE.read_text().splitlines())}",
            AUTOTUNE,
            script,
            options.autotune,
        ]
        started["autotune"] = Plain(*timing, env=autotune_environment(script, output))
    return started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="300")
    parser.add_argument("--jobs", type=int, default=1, help="how many scripts to tune at once, taking turns")
    parser.add_argument("--autotune", metavar="SECONDS", help="time PyPI's pytorch-autotune too, with this budget")
    parser.add_argument("--output", type=Path, help="where to keep the records, reports and recipes")
    parser.add_argument("names", nargs="*", default=sorted(path.stem for path in (HERE / "models").glob("*.py")))
    options = parser.parse_args()
    output, logs = output_folder(options.output), []
    scripts = [HERE / "models" / f"{name}.py" for name in options.names]
    with ThreadPoolExecutor(options.jobs) as pool:
        tuned = list(pool.map(lambda script: (script, tune(script, output, "--budget", options.budget)), scripts))
        if options.autotune:
            list(pool.map(lambda script: search_with_autotune(script, output, options.autotune), scripts))
    if failed := [script.stem for script, record in tuned if record is None]:
        raise SystemExit(f"tune failed on {', '.join(failed)}. Its output is in {output}.")
    print(HEADER, "|---|---:|---:|---:|---:|---:|---|", sep="\n")
    at_once = min(options.jobs, MOST_STARTED_AT_ONCE)
    for (script, record), times in plain_groups(tuned, at_once, lambda each: start_timings(*each, output, options)):
        recipe = record["recipe"]
        logs.append([math.log(times[rival] / times["applied"]) for rival in ("autocast", "compiled")])
        steps_ms = [*map(times.get, ("autocast", "compiled", "autotune", "applied")), recipe and recipe["step_ms"]]
        cells = [f"{step_ms:.3g}" if step_ms else "" for step_ms in steps_ms]
        print(f"| {script.stem} | {' | '.join(cells)} | {ingredients(recipe)} |", flush=True)
    over_plain, over_compiled = (math.exp(fmean(column)) for column in zip(*logs, strict=True))
    print(f"\nGeometric mean: {over_plain:.2f}x over autocast, {over_compiled:.2f}x over torch.compile.")


if __name__ == "__main__":
    main()
