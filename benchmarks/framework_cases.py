"""Runs `ampdoctor run` on the JAX, Keras, MXNet and apex cases, and compares each first finding with its answer.

python benchmarks/framework_cases.py [--budget S] [--output FOLDER] [NAME or NAME:BACKEND ...]

TensorFlow and MXNet come from the environments that `make test` builds. For apex, see apex_for_cpu.py.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rows import report
from shared import AMPDOCTOR, HAS_GPU, HERE, Plain, ingredients, output_folder, plain_ms, step_ms

CASES = HERE / "frameworks"
ANSWERS = tomllib.loads((CASES / "answers.toml").read_text())


def python_for(framework):
    return HERE.parent / ".venv" / framework if framework in ("tensorflow", "mxnet") else sys.executable


def plain_step_ms(script, answer, env, recipe=None):
    lines = [number for number, line in enumerate(script.read_text().splitlines(), 1) if answer["step"] in line]
    step = "--keras" if answer["step"] == "fit" else f"--line={lines[-1]}"
    return plain_ms(Plain(step, script, env=env, recipe=recipe))[0]


def row(name, framework, options):
    saved, answer, script = options.output / f"{name}.{framework}.json", ANSWERS[name], CASES / f"{name}.py"
    budget, began = ["--budget", options.budget] if options.budget else [], time.monotonic()
    env = os.environ | {"KERAS_BACKEND": framework}
    work = ["tune", "--recipe", saved.with_suffix(".toml")] if answer.get("tune") else ["run"]
    command = [*AMPDOCTOR, *work, *budget, "--python", python_for(framework), "--json", saved, script]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    saved.with_suffix(".txt").write_text(result.stdout + result.stderr)
    if result.returncode:
        return {"Case": f"{name} on {framework}", "First finding": "failed"}
    record = json.loads(saved.read_text())
    first = next(iter(record["findings"]), {"rule": "none", "where": []})
    lines = [script.read_text().splitlines()[each["line"] - 1] for each in first["where"] if each.get("line")]
    found = {
        "Case": f"{name} on {framework}",
        "First finding": first["rule"],
        "Status": first.get("status"),
        "Proof, x": (first.get("proof") or {}).get("speedup"),
        "Right rule": first["rule"] == answer["rule"],
        "Right line": answer["line"] in "".join(lines[:1]),
        "Seconds": round(time.monotonic() - began),
    }
    if HAS_GPU and "step" in answer:
        found |= {"Step, ms": step_ms(record, "as-written"), "Plain, ms": plain_step_ms(script, answer, env)}
    if recipe := record["recipe"]:
        applied_ms = plain_step_ms(script, answer, env, recipe["path"])
        found |= {"Recipe": ingredients(recipe), "Claimed, ms": recipe["step_ms"], "Applied, ms": applied_ms}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[name for name in ANSWERS if HAS_GPU or "gpu" not in ANSWERS[name]])
    parser.add_argument("--budget")
    parser.add_argument("--at-once", type=int, default=1, help="they take turns for their timings")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    options.output, runs = output_folder(options.output), []
    for case in options.cases:
        name, _, chosen = case.partition(":")
        runs += [(name, framework) for framework in ([chosen] if chosen else ANSWERS[name]["needs"])]
    with ThreadPoolExecutor(options.at_once) as pool:
        list(pool.map(lambda run: report(row(*run, options)), runs))


if __name__ == "__main__":
    main()
