"""Scores `ampdoctor run` on a folder of cases against its answers.toml, and prints a Markdown table.

python benchmarks/score.py benchmarks/cases [--plain NAME,...] [--output FOLDER] [NAME ...]
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from shared import AMPDOCTOR, Plain, answers_in, output_folder, plain_ms

HEADER = (
    "| case | right | findings | fp32 ms | half ms | proof | plain ms | off by | seconds "
    "|\n|---|---|---|---:|---:|---:|---:|---:|---:|"
)


def is_right(record, answer):
    rules = [finding["rule"] for finding in record["findings"]]
    if answer["first"]:
        return bool(rules) and rules[0] in answer["first"] and set(answer.get("also", [])) <= set(rules)
    return all(finding["cost_ms"] <= 0.1 * step_ms(record, record["subject"]) for finding in record["findings"])


def step_ms(record, name):
    return next(variant.get("step_ms", float("nan")) for variant in record["variants"] if variant["name"] == name)


def score(name, answer, options):
    script, saved = (options.cases / f"{name}.py").absolute(), options.output / f"{name}.json"
    env = os.environ | answer.get("env", {})
    torchrun = ["--", sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun.append(f"--nproc-per-node={answer.get('ranks')}")
    command = [*AMPDOCTOR, "run", "--json", saved, *(torchrun if "ranks" in answer else []), script]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    saved.with_suffix(".txt").write_text(result.stdout + result.stderr)
    if result.returncode:
        return False, f"| {name} | no | exit code {result.returncode} | | | | | | |"
    record = json.loads(saved.read_text())
    right, findings = is_right(record, answer), record["findings"]
    proof = findings[0]["proof"] if findings else None
    plain = plain_ms(Plain(script, env=env))[0] if name in options.plain.split(",") else None
    cells = [
        name,
        "yes" if right else "NO",
        ", ".join(finding["rule"] for finding in findings) or "none",
        f"{step_ms(record, 'fp32'):.3g}",
        f"{step_ms(record, record['subject']):.3g}",
        f"{proof['speedup']:.2f}x" if proof else "",
        f"{plain:.3g}" if plain else "",
        f"{step_ms(record, 'as-written') / plain - 1:+.1%}" if plain else "",
        f"{record['measuring_s']:.0f} + {record['start_up_s']:.0f}",
    ]
    return right, f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--plain", default="", help="cases to time without ampdoctor too")
    parser.add_argument("--output", type=Path, help="where to keep the records and reports")
    options = parser.parse_intermixed_args()
    options.output, answers = output_folder(options.output), answers_in(options.cases, options.names)
    print(HEADER)
    right = 0
    for name, answer in answers.items():
        is_good, row = score(name, answer, options)
        right += is_good
        print(row, flush=True)
    print(f"\n{right} of {len(answers)} right. Seconds are ampdoctor's own + the script's start-ups.")
    sys.exit(right != len(answers))


if __name__ == "__main__":
    main()
