"""Records each case of a folder as written, in fp32 and mended, and prints their plain step times.

python benchmarks/record_cases.py benchmarks/more_cases OUTPUT_FOLDER [NAME ...]
"""

import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

FORMS = {"fp32": (["--fp32"], []), "half": ([], []), "mended": ([], ["--mended"])}
CASES_AT_ONCE = 5


def start(script, ranks, form, output, gate):
    options, arguments = FORMS[form]
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    trace = output / f"{script.stem}.{form}.json.gz"
    plain = [Path(__file__).with_name("plain.py"), *options, "--seconds=0.3", f"--trace={trace}", f"--gate={gate}"]
    command = [sys.executable, *launcher, *plain, script, *arguments]
    with open(f"{gate}.log", "w") as log:
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)


def main(cases, output, *names):
    answers = tomllib.loads(Path(cases, "answers.toml").read_text())
    names = list(names or answers)
    Path(output).mkdir(exist_ok=True, parents=True)
    with tempfile.TemporaryDirectory() as gates:
        for first in range(0, len(names), CASES_AT_ONCE):
            jobs = {}
            for name in names[first : first + CASES_AT_ONCE]:
                for form in FORMS:
                    gate = Path(gates, f"{name}.{form}")
                    jobs[gate] = start(
                        Path(cases, f"{name}.py"), answers[name].get("ranks", 1), form, Path(output), gate
                    )
            while not all(Path(f"{gate}.ready").exists() or job.poll() is not None for gate, job in jobs.items()):
                time.sleep(0.1)
            for gate, job in jobs.items():
                gate.touch()
                step_ms = next((line for line in job.stdout if line.strip()), "").strip()
                print(gate.name, step_ms or Path(f"{gate}.log").read_text()[-400:], flush=True)
            for job in jobs.values():
                job.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
