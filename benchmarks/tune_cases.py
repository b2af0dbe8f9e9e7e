"""Tunes each case that has a mended time, and times the job under `ampdoctor apply` beside the script as written.

    python benchmarks/tune_cases.py benchmarks/cases [--budget SECONDS] [--output FOLDER] [NAME ...]

"Known" is the gain of the mend in answers.toml, "claimed" is what `tune` says, and "applied" what plain.py finds.
"""

import argparse
import os
from pathlib import Path

from shared import Plain, answers_in, ingredients, output_folder, plain_ms, step_options, tune

HEADER = "| case | mended ms | recipe ms | known | claimed | applied | off by | recipe | source edit for |"


def row(script, answer, options):
    env, known = os.environ | answer.get("env", {}), answer["ms"]
    record = tune(script, options.output, "--budget", options.budget, env=env)
    if record is None:
        return [script.stem, "tune failed"]
    recipe, timed = record["recipe"], ["", f"{known['as-written'] / known['mended']:.2f}x", "", "", ""]
    if recipe:
        timing = [*step_options(record), f"--seconds={options.seconds}", script]
        written, applied = plain_ms(Plain(*timing, env=env), Plain(*timing, env=env, recipe=recipe["path"]))
        gain = written / applied
        timed[0] = f"{recipe['step_ms']:.3g}"
        timed[2:] = f"{recipe['speedup']:.2f}x", f"{gain:.2f}x", f"{gain / recipe['speedup'] - 1:+.0%}"
    edits = ", ".join(finding["rule"] for finding in record["findings"] if not finding["trials"])
    return [script.stem, f"{known['mended']:.3g}", *timed, ingredients(recipe), edits]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--budget", default="300")
    parser.add_argument("--seconds", default="1.5", help="for each plain timing")
    parser.add_argument("--output", type=Path, help="where to keep the records, reports and recipes")
    options = parser.parse_intermixed_args()
    options.output = output_folder(options.output)
    print(HEADER, "|---|---:|---:|---:|---:|---:|---:|---|---|", sep="\n")
    for name, answer in answers_in(options.cases, options.names).items():
        if "mended" in answer.get("ms", {}):
            print(f"| {' | '.join(row((options.cases / f'{name}.py').absolute(), answer, options))} |", flush=True)


if __name__ == "__main__":
    main()
