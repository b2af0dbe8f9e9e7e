"""Scores `ampdoctor run` on a folder of cases against its answers.toml, and prints a Markdown table.

    python benchmarks/score.py benchmarks/cases [--plain NAME,...] [--tune] [--output FOLDER] [NAME ...]

Cases named cpu_* run where there is no GPU, and the others where there is one.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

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


def plain_ms(script, env):
    command = [sys.executable, Path(__file__).with_name("plain.py").absolute(), script]
    with tempfile.TemporaryDirectory() as folder:
        return float(subprocess.run(command, env=env, cwd=folder, capture_output=True, check=True).stdout.split()[-1])


def score(name, answer, options):
    script, saved = (options.cases / f"{name}.py").absolute(), options.output / f"{name}.json"
    env = os.environ | answer.get("env", {})
    torchrun = [
        "--",
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={answer.get('ranks')}",
    ]
    verb = ["tune", "--recipe", saved.with_suffix(".toml")] if options.tune else ["run"]
    command = [
        sys.executable,
        "-m",
        "ampdoctor",
        *verb,
        "--json",
        saved,
        *(torchrun if "ranks" in answer else []),
        script,
    ]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    saved.with_suffix(".txt").write_text(result.stdout + result.stderr)
    if result.returncode:
        return False, f"| {name} | no | exit code {result.returncode} | | | | | | |"
    record = json.loads(saved.read_text())
    right, findings = is_right(record, answer), record["findings"]
    proof = record["recipe"] or (findings[0]["proof"] if findings else None)
    plain = plain_ms(script, env) if name in options.plain.split(",") else None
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
    parser.add_argument("--tune", action="store_true", help="run tune in place of run")
    parser.add_argument("--output", type=Path, help="where to keep the records and reports")
    options = parser.parse_intermixed_args()
    options.output = options.output or Path(tempfile.mkdtemp(prefix="ampdoctor-scores-"))
    options.output.mkdir(parents=True, exist_ok=True)
    answers = tomllib.loads((options.cases / "answers.toml").read_text())
    has_gpu = shutil.which("nvidia-smi") is not None
    names = options.names or [name for name in answers if name.startswith("cpu_") != has_gpu]
    print(HEADER)
    right = 0
    for name in names:
        is_good, row = score(name, answers[name], options)
        right += is_good
        print(row, flush=True)
    print(f"\n{right} of {len(names)} right. Seconds are ampdoctor's own + the script's start-ups.")
    sys.exit(right != len(names))


if __name__ == "__main__":
    main()
