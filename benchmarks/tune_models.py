"""Tunes each script in benchmarks/models, and times its recipe beside the rivals in the same run.

    python benchmarks/tune_models.py [--budget SECONDS] [--jobs N] [--fp8] [--patch] [--without RIVAL] [NAME ...]

All times come from plain.py; the recipe's under `ampdoctor apply`. Tuning takes longest, so it can be done beforehand
and in parts: `--output FOLDER --tune-only`, and later `--output FOLDER --reuse`.
"""

import argparse
import math
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from rows import report
from shared import HERE, Plain, output_folder, timed_when_ready, tune

RIVALS_SCRIPT = HERE / "rivals.py"
COMPILERS = ["reduce-overhead", "max-autotune"]
COLUMNS = ["as written", *COMPILERS, "liger", "by-hand", "by-hand-fp8", "patch", "recipe"]
# Their loop is a library's, so they take these rivals' names themselves.
OWN_RIVALS = {"lora": [*COMPILERS, "liger"], "generate": COMPILERS}
WARM_UP = ("--ready-after=12", "--warm-up=1")  # remedies capture and compile in these steps
UNFINISHED = "not started in time"
SIX_MODELS = ("bert", "gpt2", "mlp", "mobilenet", "resnet18", "resnet50")


def rivals_of(name, fp8):
    for_llama = ["liger", *["by-hand-fp8"] * fp8] if name == "llama" else []
    return [*OWN_RIVALS.get(name, COMPILERS), "by-hand", *for_llama]


def patched_copy(script, diff):
    copy = Path(tempfile.mkdtemp(prefix="ampdoctor-benchmark-"), script.relative_to(HERE.parent))
    copy.parent.mkdir(parents=True)
    shutil.copy(script, copy)
    subprocess.run(["git", "apply", diff], cwd=copy.parents[2], check=True)
    return copy


def start(script, recipe, name):
    is_ours = name in ("as written", "patch", "recipe")
    if name == "patch":
        script = patched_copy(script, recipe.with_suffix(".diff"))
    if is_ours or name in OWN_RIVALS.get(script.stem, ()):
        line = next(at for at, text in enumerate(script.read_text().splitlines(), 1) if "plain.py's step" in text)
        job = [script] if is_ours else [script, name]
    else:
        line, job = len(RIVALS_SCRIPT.read_text().splitlines()), [RIVALS_SCRIPT, script, name]
    ahead = ["--compile-ahead"] * (name == "max-autotune")
    return Plain(*WARM_UP, f"--line={line}", *ahead, *job, recipe=recipe if name == "recipe" else None)


def rows_of(recipes, options):
    """Gives each script's times as soon as it has them all."""
    wanted = {
        script: {"as written", "recipe", *["patch"] * recipe.with_suffix(".diff").exists()}
        | (set(rivals_of(script.stem, options.fp8)) - set(options.without))
        for script, recipe in recipes.items()
    }
    starts = {
        (script, name): partial(start, script, recipe, name)
        for name in sorted(COLUMNS, key=lambda name: name != "max-autotune")  # it takes longest to start
        for script, recipe in recipes.items()
        if name in wanted[script]
    }
    times = {script: {} for script in recipes}
    for (script, name), step_ms in timed_when_ready(starts, 2 * options.jobs, options.limit):
        times[script][name] = step_ms
        print(f"{script.stem}, {name}: {UNFINISHED if step_ms is None else f'{step_ms:.4g} ms'}", file=sys.stderr)
        if set(times[script]) == wanted[script]:
            yield script, times[script]


def recipe_for(script, output, options):
    """None if `tune` found none."""
    recipe = output / f"{script.stem}.toml"
    if not (options.reuse and recipe.exists()):
        for stale in (recipe, diff := recipe.with_suffix(".diff")):
            stale.unlink(missing_ok=True)
        tune(
            script,
            output,
            "--budget",
            options.budget,
            *["--allow=fp8"] * options.fp8,
            *["--patch", diff] * options.patch,
        )
    return recipe if recipe.exists() else None


def gain_over(rival, times):
    return (times.get(rival) or math.nan) / (times["recipe"] or math.nan)


def row_of(name, times, recipe):
    held = tomllib.loads(recipe.read_text())
    return {
        "Model": name,
        **{column: times[column] or UNFINISHED if column in times else None for column in COLUMNS},
        "Claimed gain, x": held["tuned_on"]["speedup"],
        "Gain, x": gain_over("as written", times),
        f"Gain over {COMPILERS[0]}, x": gain_over(COMPILERS[0], times),
        "The recipe holds": ", ".join([held["precision"], *held.get("remedies", ())]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="300")
    parser.add_argument("--jobs", type=int, default=1, help="how many scripts to tune at once, taking turns")
    parser.add_argument("--limit", type=float, default=math.inf, help="seconds for all rivals to compile and be timed")
    parser.add_argument("--fp8", action="store_true", help="allow FP8, to tune and by hand")
    parser.add_argument("--without", action="append", default=[], choices=COLUMNS[1:-2])
    parser.add_argument("--patch", action="store_true", help="also time the recipe as a patch")
    parser.add_argument("--tune-only", action="store_true")
    parser.add_argument("--output", type=Path, help="where to keep the records, reports and recipes")
    parser.add_argument("--reuse", action="store_true", help="do not tune a script whose recipe is in --output")
    parser.add_argument("names", nargs="*", default=sorted(path.stem for path in (HERE / "models").glob("*.py")))
    options = parser.parse_args()
    output, gains = output_folder(options.output), []
    scripts = [HERE / "models" / f"{name}.py" for name in options.names]
    with ThreadPoolExecutor(options.jobs) as pool:
        found = pool.map(lambda script: recipe_for(script, output, options), scripts)
        tuned = {script: recipe for script, recipe in zip(scripts, found, strict=True) if recipe}
    for script, times in () if options.tune_only else rows_of(tuned, options):
        gains += [gain_over(COMPILERS[0], times)] * (script.stem in SIX_MODELS)
        report(row_of(script.stem + " with FP8" * options.fp8, times, tuned[script]))
    if len(gains) == len(SIX_MODELS) and all(map(math.isfinite, gains)):
        print(f"\nGeometric mean of the six models over {COMPILERS[0]}: {geometric_mean(gains):.2f}x.")
    if failed := [script.stem for script in scripts if script not in tuned]:
        raise SystemExit(f"tune wrote no recipe for {', '.join(failed)}. Its output is in {output}.")


if __name__ == "__main__":
    main()
