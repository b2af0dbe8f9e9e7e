"""Tunes each script in benchmarks/models, and times its recipe beside plain autocast and torch.compile.

    python benchmarks/tune_models.py [--budget SECONDS] [NAME ...]

All three times come from plain.py; the recipe's under `ampdoctor apply`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

HERE = Path(__file__).absolute().parent


def last_number(*command):
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="300")
    parser.add_argument("names", nargs="*", default=sorted(path.stem for path in (HERE / "models").glob("*.py")))
    options = parser.parse_args()
    ampdoctor, ratios = [sys.executable, "-m", "ampdoctor"], []
    print("| model | autocast ms | compiled ms | recipe ms | claimed ms | recipe |\n|---|---:|---:|---:|---:|---|")
    for name in options.names:
        timing = [HERE / "plain.py", "--warm-up=10", "--by-updates", HERE / "models" / f"{name}.py"]
        with tempfile.TemporaryDirectory() as folder:
            saved = Path(folder, "record.json")
            tune = ["tune", "--budget", options.budget, "--recipe", Path(folder, "recipe.toml"), "--json", saved]
            subprocess.run([*ampdoctor, *tune, timing[-1]], stdout=subprocess.DEVNULL, check=True)
            recipe = json.loads(saved.read_text())["recipe"]
            plain, compiled = last_number(sys.executable, *timing), last_number(sys.executable, *timing, "--compile")
            tuned = last_number(*ampdoctor, "apply", recipe["path"], *timing) if recipe else plain
        ratios.append((plain / tuned, compiled / tuned))
        claimed = recipe["step_ms"] if recipe else plain
        ingredients = ", ".join(each["summary"] for each in recipe["ingredients"]) if recipe else "none"
        print(f"| {name} | {plain:.3g} | {compiled:.3g} | {tuned:.3g} | {claimed:.3g} | {ingredients} |", flush=True)
    over_plain, over_compiled = map(geometric_mean, zip(*ratios, strict=True))
    print(f"\nGeometric mean: {over_plain:.2f}x over autocast, {over_compiled:.2f}x over torch.compile.")


if __name__ == "__main__":
    main()
