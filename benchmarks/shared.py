"""What the benchmarks have in common: choosing cases, plain timing and running `tune`."""

import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).absolute().parent
AMPDOCTOR = [sys.executable, "-m", "ampdoctor"]


def answers_in(cases, names):
    """Unless named, cases called cpu_* run where there is no GPU, and the others where there is one."""
    answers = tomllib.loads((cases / "answers.toml").read_text())
    has_gpu = shutil.which("nvidia-smi") is not None
    return {name: answers[name] for name in names or answers if names or name.startswith("cpu_") != has_gpu}


def output_folder(chosen):
    folder = chosen or Path(tempfile.mkdtemp(prefix="ampdoctor-benchmark-"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder.absolute()


def plain_ms(*arguments, env=None, recipe=None):
    """The step time that plain.py finds, under `ampdoctor apply` if a recipe is given. NaN if the script fails."""
    runner = [*AMPDOCTOR, "apply", recipe] if recipe else [sys.executable]
    with tempfile.TemporaryDirectory() as folder:
        command = [*runner, HERE / "plain.py", *arguments]
        result = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, check=False)
    try:
        result.check_returncode()
        return float(result.stdout.split()[-1])
    except (subprocess.CalledProcessError, IndexError, ValueError):
        print(result.stderr[-2000:], file=sys.stderr)
        return float("nan")


def tune(script, output, *options, env=None):
    """Leaves the record, report and recipe in `output`. Gives the record, or None if `tune` failed."""
    saved = output / f"{script.stem}.json"
    command = [*AMPDOCTOR, "tune", *options, "--recipe", saved.with_suffix(".toml"), "--json", saved, script]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    saved.with_suffix(".txt").write_text(result.stdout + result.stderr)
    return None if result.returncode else json.loads(saved.read_text())


def step_options(record):
    """Tells plain.py where the step is, and gives remedies time to capture and compile."""
    return ["--warm-up=10", f"--line={record['script']['site'][1]}"]


def ingredients(recipe):
    return ", ".join(each["summary"] for each in recipe["ingredients"]) if recipe else "none"
