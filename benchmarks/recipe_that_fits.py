"""Tunes a script that runs out of memory, and runs it to its end under the recipe.

    python benchmarks/recipe_that_fits.py [SCRIPT]

The script's one argument is its number of steps.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import msgspec
from rows import report
from shared import AMPDOCTOR, HERE, output_folder, tune

from ampdoctor.changes import describe
from ampdoctor.record.setting import Setting

STEPS_TO_TUNE, STEPS_TO_RUN = "1000", "3"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", nargs="?", type=Path, default=HERE / "jobs/too_large.py")
    script, output = parser.parse_args().script, output_folder(None)
    if subprocess.run([sys.executable, script, STEPS_TO_RUN], capture_output=True).returncode == 0:
        raise SystemExit(f"{script} fits as written.")
    record = tune(script, output, arguments=[STEPS_TO_TUNE])
    if not (recipe := record and record["recipe"]):
        raise SystemExit(f"tune wrote no recipe. Its output is in {output}.")
    fits = subprocess.run([*AMPDOCTOR, "apply", recipe["path"], script, STEPS_TO_RUN]).returncode == 0
    # Not its ingredients: what makes a job fit has no gain in speed to list.
    held = describe(msgspec.convert(recipe["setting"], Setting))
    report({"Job": script.stem, "The recipe holds": held, "Runs under it": fits, "Peak, GB": recipe["peak_mb"] / 1024})
    raise SystemExit(not fits)


if __name__ == "__main__":
    main()
