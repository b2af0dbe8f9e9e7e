"""What the benchmarks have in common: choosing cases, plain timing and running `tune`."""

import contextlib
import json
import math
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from subprocess import PIPE

import psutil

from ampdoctor.process.device_lock import DeviceLock

HERE = Path(__file__).absolute().parent
AMPDOCTOR = [sys.executable, "-m", "ampdoctor"]
HAS_GPU = shutil.which("nvidia-smi") is not None


def answers_in(cases, names):
    """Unless named, cases called cpu_* run where there is no GPU, and the others where there is one."""
    answers = tomllib.loads((cases / "answers.toml").read_text())
    return {name: answers[name] for name in names or answers if names or name.startswith("cpu_") != HAS_GPU}


def output_folder(chosen):
    folder = chosen or Path(tempfile.mkdtemp(prefix="ampdoctor-benchmark-"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder.absolute()


def signal_all(started, number):
    """Also its children."""
    with contextlib.suppress(psutil.Error):
        own = psutil.Process(started.pid)
        for process in [own, *own.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


class Plain:
    """Starts a script under plain.py, and under `ampdoctor apply` if a recipe is given. It waits to be timed."""

    def __init__(self, *arguments, env=None, recipe=None, launcher=(), cwd=None):
        self._folder = tempfile.TemporaryDirectory()
        self._ready, self._log = Path(self._folder.name, "ready"), Path(self._folder.name, "log")
        runner = [*AMPDOCTOR, "apply", recipe] if recipe else [sys.executable, *launcher]
        command = [*runner, HERE / "plain.py", f"--ready={self._ready}", *arguments]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=env, cwd=cwd or self._folder.name, stdin=PIPE, stdout=PIPE, stderr=log, text=True
            )

    def wait_until_ready(self, deadline=math.inf):
        """False if it is still starting at that reading of the monotonic clock."""
        while not self._ready.exists() and self.process.poll() is None:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def step_ms(self):
        """NaN if the script fails."""
        with self._folder:
            with DeviceLock().take():
                words = self.process.communicate()[0].split()
            if self.process.returncode == 0 and words:
                said = self._log.read_text().splitlines(True)
                sys.stderr.writelines(line for line in said if line.startswith("ampdoctor:"))  # a remedy stepped aside
                return float(words[-1])
            print(self._log.read_text()[-2000:], file=sys.stderr)
            return float("nan")


def plain_ms(*started):
    """Times each in turn, once all have finished starting."""
    for each in started:
        each.wait_until_ready()
    return [each.step_ms() for each in started]


def plain_groups(subjects, at_once, start):
    """Gives each subject with its times by name. `start` gives its timings by name, and runs for several at once."""
    for first in range(0, len(subjects), at_once):
        group = [(subject, start(subject)) for subject in subjects[first : first + at_once]]
        for each in (each for _, started in group for each in started.values()):
            each.wait_until_ready()
        for subject, started in group:
            yield subject, {name: each.step_ms() for name, each in started.items()}


def timed_when_ready(starts, at_once, limit_s):
    """`starts` holds a function that makes a Plain, by key. While one is timed, the others are stopped.

    One that is not ready after `limit_s` is ended, and its time is None.
    """
    running, turn, deadline = set(), threading.Lock(), time.monotonic() + limit_s

    def timed(key):
        with turn:
            running.add(plain := starts[key]())
        is_ready = plain.wait_until_ready(deadline)
        with turn:
            running.remove(plain)
            if not is_ready:
                signal_all(plain.process, signal.SIGKILL)
                return key, None
            try:
                for other in running:
                    signal_all(other.process, signal.SIGSTOP)
                return key, plain.step_ms()
            finally:
                for other in running:
                    signal_all(other.process, signal.SIGCONT)

    with ThreadPoolExecutor(at_once) as pool:
        yield from (done.result() for done in as_completed([pool.submit(timed, key) for key in starts]))


def tune(script, output, *options, arguments=(), env=None):
    """Leaves the record, report and recipe in `output`. Gives the record, or None if `tune` failed."""
    saved = output / f"{script.stem}.json"
    command = [*AMPDOCTOR, "tune", *options, "--recipe", saved.with_suffix(".toml"), "--json", saved, script]
    result = subprocess.run([*command, *arguments], env=env, capture_output=True, text=True, check=False)
    saved.with_suffix(".txt").write_text(result.stdout + result.stderr)
    return None if result.returncode else json.loads(saved.read_text())


def first_of(record, kind):
    finding = next((each for each in record["findings"] if each["kind"] == kind), None)
    if finding is None:
        return "none" if kind in record["examined"] else "not examined"
    return f"{finding['rule']}, line {finding['where'][0]['line']}, {finding['status']}"


def step_ms(record, name):
    return next(variant.get("step_ms", float("nan")) for variant in record["variants"] if variant["name"] == name)


def step_options(record):
    """Tells plain.py where the step is, and gives remedies time to capture and compile."""
    return ["--ready-after=10", "--warm-up=1", f"--line={record['script']['site'][1]}"]


def ingredients(recipe):
    return ", ".join(each["summary"] for each in recipe["ingredients"]) if recipe else "none"
