"""Scores `ampdoctor run` on a folder of cases against its answers.toml.

python benchmarks/score.py benchmarks/cases [--plain NAME,...] [--at-once N] [--output FOLDER] [NAME ...]
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rows import report
from shared import AMPDOCTOR, Plain, answers_in, output_folder, plain_ms, step_ms


def is_right(record, answer):
    rules = [finding["rule"] for finding in record["findings"]]
    if answer["first"]:
        return bool(rules) and rules[0] in answer["first"] and set(answer.get("also", [])) <= set(rules)
    return all(finding["cost_ms"] <= 0.1 * step_ms(record, record["subject"]) for finding in record["findings"])


def score(name, answer, options):
    script, saved = (options.cases / f"{name}.py").absolute(), options.output / f"{name}.json"
    env = os.environ | answer.get("env", {})
    torchrun = ["--", sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun.append(f"--nproc-per-node={answer.get('ranks')}")
    command = [*AMPDOCTOR, "run", "--json", saved, *(torchrun if "ranks" in answer else []), script]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    saved.with_suffix(".txt").write_text(result.stdout + result.stderr)
    if result.returncode:
        return {"Case": name, "Right": False, "Findings": f"exit code {result.returncode}"}
    record = json.loads(saved.read_text())
    findings = record["findings"]
    proof = findings[0]["proof"] if findings else None
    plain = plain_ms(Plain(script, env=env))[0] if name in options.plain.split(",") else None
    row = {
        "Case": name,
        "Right": is_right(record, answer),
        "Findings": ", ".join(finding["rule"] for finding in findings) or "none",
        "fp32, ms": step_ms(record, "fp32"),
        "Half, ms": step_ms(record, record["subject"]),
        "Proof, x": proof and proof["speedup"],
        **({"Known cure, x": known[0] / known[1]} if isinstance(known := answer.get("ms"), list) else {}),
        "Own time, s": round(record["measuring_s"]),
        "Start-ups, s": round(record["start_up_s"]),
    }
    return row | ({"Plain, ms": plain, "Off by, %": 100 * (step_ms(record, "as-written") / plain - 1)} if plain else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--plain", default="", help="cases to time without ampdoctor too")
    parser.add_argument("--at-once", type=int, default=1, help="they take turns for their timings")
    parser.add_argument("--output", type=Path, help="where to keep the records and reports")
    options = parser.parse_intermixed_args()
    options.output, answers = output_folder(options.output), answers_in(options.cases, options.names)

    def reported(name):
        report(row := score(name, answers[name], options))
        return row["Right"]

    with ThreadPoolExecutor(options.at_once) as pool:
        right = sum(pool.map(reported, answers))
    print(f"\n{right} of {len(answers)} right.")
    sys.exit(right != len(answers))


if __name__ == "__main__":
    main()
