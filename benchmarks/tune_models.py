"""Tunes each script in benchmarks/models, and times its recipe beside the rivals in the same run.

    python benchmarks/tune_models.py [--budget SECONDS] [--jobs N] [--fp8] [--without RIVAL] [--reuse] [NAME ...]

All times but the claimed one come from plain.py; the recipe's under `ampdoctor apply`.
"""

import argparse
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from rows import report
from shared import HERE, Plain, ingredients, output_folder, step_options, timed_when_ready, tune

RIVALS_SCRIPT = HERE / "rivals.py"
COMPILERS = ["reduce-overhead", "max-autotune"]
OURS = ("as written", "recipe")
COLUMNS = ["as written", *COMPILERS, "liger", "by-hand", "by-hand-fp8", "recipe"]
# These have no plain loop, and take a rival's name themselves.
OWN_RIVALS = {"lora": [*COMPILERS, "liger"], "generate": COMPILERS}
SIX_MODELS = ("bert", "gpt2", "mlp", "mobilenet", "resnet18", "resnet50")


def rivals_of(name, fp8):
    for_llama = ["liger", *["by-hand-fp8"] * fp8] if name == "llama" else []
    return OWN_RIVALS.get(name, [*COMPILERS, "by-hand", *for_llama])


def start(script, record, name):
    lines = enumerate(script.read_text().splitlines(), 1)
    timing = [*step_options(record), *(f"--line={at}" for at, line in lines if "plain.py's step" in line), script]
    if name in OURS:
        return Plain(*timing, recipe=(record["recipe"] or {}).get("path") if name == "recipe" else None)
    if script.stem not in OWN_RIVALS:
        timing[-1:] = f"--line={len(RIVALS_SCRIPT.read_text().splitlines())}", RIVALS_SCRIPT, script
    return Plain(*timing, name)


def rows_of(tuned, options):
    """Gives each script's times as soon as it has them all."""
    wanted = {script: {*OURS, *rivals_of(script.stem, options.fp8)} - set(options.without) for script in tuned}
    starts = {
        (script, name): partial(start, script, record, name)
        for name in sorted(COLUMNS, key=lambda name: name != "max-autotune")  # it takes longest to start
        for script, record in tuned.items()
        if name in wanted[script]
    }
    times = {script: {} for script in tuned}
    for (script, name), step_ms in timed_when_ready(starts, 2 * options.jobs):
        times[script][name] = step_ms
        print(f"{script.stem}, {name}: {step_ms:.4g} ms", file=sys.stderr)
        if set(times[script]) == wanted[script]:
            yield script, times[script]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="300")
    parser.add_argument("--jobs", type=int, default=1, help="how many scripts to tune at once, taking turns")
    parser.add_argument("--fp8", action="store_true", help="allow FP8, to tune and by hand")
    parser.add_argument("--without", action="append", default=[], choices=COLUMNS[1:-1])
    parser.add_argument("--output", type=Path, help="where to keep the records, reports and recipes")
    parser.add_argument("--reuse", action="store_true", help="do not tune a script whose record is in --output")
    parser.add_argument("names", nargs="*", default=sorted(path.stem for path in (HERE / "models").glob("*.py")))
    options = parser.parse_args()
    output, gains = output_folder(options.output), []
    scripts = [HERE / "models" / f"{name}.py" for name in options.names]
    tuning = ["--budget", options.budget, *["--allow=fp8"] * options.fp8]

    def record_of(script):
        saved = output / f"{script.stem}.json"
        return json.loads(saved.read_text()) if options.reuse and saved.exists() else tune(script, output, *tuning)

    with ThreadPoolExecutor(options.jobs) as pool:
        records = dict(zip(scripts, pool.map(record_of, scripts), strict=True))
    tuned = {script: record for script, record in records.items() if record}
    for script, times in rows_of(tuned, options):
        recipe = tuned[script]["recipe"]
        gains += [times.get(COMPILERS[0], math.nan) / times["recipe"]] * (script.stem in SIX_MODELS)
        chosen = {"claimed": recipe and recipe["step_ms"], "The recipe holds": ingredients(recipe)}
        report(
            {"Model": script.stem + " with FP8" * options.fp8, **{name: times.get(name) for name in COLUMNS}, **chosen}
        )
    if len(gains) == len(SIX_MODELS):
        print(f"\nGeometric mean of the six models over {COMPILERS[0]}: {geometric_mean(gains):.2f}x.")
    if failed := [script.stem for script in scripts if script not in tuned]:
        raise SystemExit(f"tune failed on {', '.join(failed)}. Its output is in {output}.")


if __name__ == "__main__":
    main()
