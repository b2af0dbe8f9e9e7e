"""Runs `ampdoctor run` on the JAX, Keras and MXNet cases, and compares each first finding with its answer.

python benchmarks/framework_cases.py [--budget S] [--output FOLDER] [NAME or NAME:BACKEND ...]

TensorFlow and MXNet come from the environments that `make test` builds.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path

from rows import report
from shared import AMPDOCTOR, HERE, output_folder

CASES = HERE / "frameworks"
ANSWERS = tomllib.loads((CASES / "answers.toml").read_text())


def row(name, framework, options):
    saved, answer, script = options.output / f"{name}.{framework}.json", ANSWERS[name], CASES / f"{name}.py"
    python = HERE.parent / ".venv" / framework if framework in ("tensorflow", "mxnet") else sys.executable
    budget, began = ["--budget", options.budget] if options.budget else [], time.monotonic()
    command = [*AMPDOCTOR, "run", *budget, "--python", python, "--json", saved, script]
    result = subprocess.run(command, env=os.environ | {"KERAS_BACKEND": framework}, capture_output=True, text=True)
    saved.with_suffix(".txt").write_text(result.stdout + result.stderr)
    findings = [] if result.returncode else json.loads(saved.read_text())["findings"]
    first = findings[0] if findings else {"rule": "failed" if result.returncode else "none", "where": []}
    lines = [script.read_text().splitlines()[each["line"] - 1] for each in first["where"] if each.get("line")]
    return {
        "Case": f"{name} on {framework}",
        "First finding": first["rule"],
        "Status": first.get("status"),
        "Right rule": first["rule"] == answer["rule"],
        "Right line": answer["line"] in "".join(lines[:1]),
        "Seconds": round(time.monotonic() - began),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(ANSWERS))
    parser.add_argument("--budget")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    options.output = output_folder(options.output)
    for case in options.cases:
        name, _, chosen = case.partition(":")
        for framework in [chosen] if chosen else ANSWERS[name]["needs"]:
            report(row(name, framework, options))


if __name__ == "__main__":
    main()
