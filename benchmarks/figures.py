"""Takes the figures of figures.toml, keeps them in results.jsonl, and writes docs/figures.md from both.

    python benchmarks/figures.py                     writes the page
    python benchmarks/figures.py all                 takes every figure that needs no more than this machine
    python benchmarks/figures.py NAME [ARGUMENTS]    takes one; the arguments go to its benchmark

A new row replaces the one for the same subject on the same kind of device, so a figure can be taken in parts.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import version
from pathlib import Path

from rows import ROWS_VARIABLE, table

HERE = Path(__file__).absolute().parent
PAGE, RESULTS = HERE.parent / "docs/figures.md", HERE / "results.jsonl"
CATALOG = tomllib.loads((HERE / "figures.toml").read_text())
FIGURES = CATALOG["figures"]
HAS_GPU = shutil.which("nvidia-smi") is not None
_INTERRUPTED = 130


def read_lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def output_of(*command):
    return subprocess.check_output(command, cwd=HERE.parent, text=True).strip()


def this_commit():
    is_changed = output_of("git", "status", "--porcelain", "src", "benchmarks/*.py")
    return output_of("git", "rev-parse", "--short", "HEAD") + " with changes" * bool(is_changed)


def this_machine():
    if HAS_GPU:
        name = output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines()[0]
    else:
        about = Path("/proc/cpuinfo").read_text()
        model = re.search(r"^(?:model name|CPU part)\s*: (.*)", about, re.MULTILINE)[1]
        name = f"{model}, {os.cpu_count()} cores {'with' if 'bf16' in about else 'without'} bf16 arithmetic"
    return {"device": "gpu" if HAS_GPU else "cpu", "hardware": name, "torch": version("torch")}


def without_output(arguments):
    """Where the records were kept has no bearing on the figure."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--output")
    return parser.parse_known_args(arguments)[1]


def take(name, arguments, stamp):
    """Gives the benchmark's exit code, and the rows that it reported before it ended."""
    script, *fixed = shlex.split(FIGURES[name]["command"])
    with tempfile.NamedTemporaryFile() as rows:
        command = [sys.executable, HERE / script, *fixed, *arguments]
        try:
            code = subprocess.run(command, cwd=HERE.parent, env=os.environ | {ROWS_VARIABLE: rows.name}).returncode
        except KeyboardInterrupt:
            code = _INTERRUPTED
        shown = shlex.join(without_output(arguments))
        given = {"arguments": shown} if shown and "needs" not in FIGURES[name] else {}
        return code, [{"figure": name, **stamp, **given, "row": row} for row in read_lines(Path(rows.name))]


def subject_of(result):
    return next(iter(result["row"].values()))


def merged(old, new):
    def key(result):
        return result["figure"], result["device"], subject_of(result), result["row"].get("Run", 1)

    retaken = set(map(key, new))
    return [result for result in old if key(result) not in retaken] + new


def heading_of(result, subjects):
    """An argument that only chose a row is left out, so that rows taken in parts share a table."""
    arguments = [each for each in shlex.split(result.get("arguments", "")) if each not in subjects]
    given = f" With `{shlex.join(arguments)}`." if arguments else ""
    stamp = f"{result['hardware']}; torch {result['torch']}; commit {result['commit']}."
    return f"{stamp}{given} {result.get('conditions', '')}".rstrip()


def page_of(results):
    parts = ["<!-- Written by benchmarks/figures.py. -->\n# Figures", CATALOG["introduction"].strip()]
    for name, figure in FIGURES.items():
        command = f"`python benchmarks/figures.py {name} {figure.get('needs', '')}".rstrip() + "`"
        parts += [f"## {figure['title']}", command, figure["method"].strip()]
        tables, own = {}, [result for result in results if result["figure"] == name]
        for result in own:
            heading = heading_of(result, list(map(subject_of, own)))
            tables.setdefault((heading, next(iter(result["row"]))), []).append(result["row"])
        parts += [f"{heading}\n\n" + "\n".join(table(rows)) for (heading, _), rows in tables.items()]
        parts += [] if tables else ["Not measured yet."]
    return "\n\n".join(parts) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--commit", help="for a copy of the source that has no git history")
    parser.add_argument("--conditions", help="a sentence on what may have disturbed the run")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--page", type=Path, default=PAGE)
    parser.add_argument("name", nargs="?", choices=["all", *FIGURES], metavar="NAME")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options, failed = parser.parse_args(), []
    names = [options.name] if options.name else []
    if options.name == "all":
        names = [name for name, each in FIGURES.items() if "needs" not in each and (HAS_GPU or not each.get("gpu"))]
        print("Left out:", *(name for name in FIGURES if name not in names))
    results = read_lines(options.results) if options.results.exists() else []
    stamp = {"commit": options.commit or this_commit(), **this_machine()} if names else {}
    stamp |= {"conditions": options.conditions} if options.conditions else {}
    for name in names:
        code, taken = take(name, options.arguments, stamp)
        results, failed = merged(results, taken), failed + [name] * bool(code)
        options.results.write_text("".join(f"{json.dumps(result)}\n" for result in results))
        if code == _INTERRUPTED:
            break
    options.page.write_text(page_of(results))
    if failed:
        raise SystemExit(f"These failed or missed their answers: {', '.join(failed)}. Their rows are kept.")


if __name__ == "__main__":
    main()
