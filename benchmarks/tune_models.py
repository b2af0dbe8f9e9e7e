"""Tunes each script in benchmarks/models, and times its recipe beside plain autocast and torch.compile.

    python benchmarks/tune_models.py [--budget SECONDS] [--autotune] [--output FOLDER] [NAME ...]

All times but the claimed one come from plain.py; the recipe's under `ampdoctor apply`.
"""

import argparse
import math
from pathlib import Path
from statistics import fmean

from shared import HERE, ingredients, output_folder, plain_ms, step_options, tune

HEADER = "| model | autocast ms | compiled ms | pytorch-autotune ms | recipe ms | claimed ms | recipe |"


def autotune_ms(script):
    harness = HERE / "with_autotune.py"
    return plain_ms("--warm-up=10", f"--line={len(harness.read_text().splitlines())}", harness, script)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="300")
    parser.add_argument("--autotune", action="store_true", help="time PyPI's pytorch-autotune too")
    parser.add_argument("--output", type=Path, help="where to keep the records, reports and recipes")
    parser.add_argument("names", nargs="*", default=sorted(path.stem for path in (HERE / "models").glob("*.py")))
    options = parser.parse_args()
    output, logs = output_folder(options.output), []
    print(HEADER, "|---|---:|---:|---:|---:|---:|---|", sep="\n")
    for name in options.names:
        script = HERE / "models" / f"{name}.py"
        record = tune(script, output, "--budget", options.budget)
        if record is None:
            raise SystemExit(f"tune failed on {name}. Its output is in {output}.")
        recipe, timing = record["recipe"], [*step_options(record), script]
        plain, compiled = plain_ms(*timing), plain_ms(*timing, "--compile")
        tuned, claimed = (plain_ms(*timing, recipe=recipe["path"]), recipe["step_ms"]) if recipe else (plain, plain)
        rival = f"{autotune_ms(script):.3g}" if options.autotune else ""
        logs.append((math.log(plain / tuned), math.log(compiled / tuned)))
        cells = [name, f"{plain:.3g}", f"{compiled:.3g}", rival, f"{tuned:.3g}", f"{claimed:.3g}", ingredients(recipe)]
        print(f"| {' | '.join(cells)} |", flush=True)
    over_plain, over_compiled = (math.exp(fmean(column)) for column in zip(*logs, strict=True))
    print(f"\nGeometric mean: {over_plain:.2f}x over autocast, {over_compiled:.2f}x over torch.compile.")


if __name__ == "__main__":
    main()
