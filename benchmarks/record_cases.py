"""Records each case of a folder as written, in fp32 and mended, and prints their plain step times.

python benchmarks/record_cases.py benchmarks/more_cases OUTPUT_FOLDER [NAME ...]
"""

import sys
from pathlib import Path

from shared import Plain, answers_in, output_folder, plain_ms

FORMS = {"fp32": (["--fp32"], []), "half": ([], []), "mended": ([], ["--mended"])}
CASES_AT_ONCE = 3


def start(script, ranks, form, output):
    options, arguments = FORMS[form]
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    trace = output / f"{script.stem}.{form}.json.gz"
    return Plain(*options, "--seconds=0.3", f"--trace={trace}", script, *arguments, launcher=launcher)


def main(cases, output, *names):
    cases, output = Path(cases).absolute(), output_folder(Path(output))
    answers = list(answers_in(cases, names).items())
    for first in range(0, len(answers), CASES_AT_ONCE):
        started = {
            f"{name}.{form}": start(cases / f"{name}.py", answer.get("ranks", 1), form, output)
            for name, answer in answers[first : first + CASES_AT_ONCE]
            for form in FORMS
        }
        for name, step_ms in zip(started, plain_ms(*started.values()), strict=True):
            print(name, step_ms, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
