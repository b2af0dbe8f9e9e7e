"""Records each case of a folder as written, in fp32 and mended, and gives their plain step times.

python benchmarks/record_cases.py benchmarks/more_cases OUTPUT_FOLDER [NAME ...]
"""

import sys
from pathlib import Path

from rows import report
from shared import Plain, answers_in, output_folder, plain_groups

FORMS = {"fp32": (["--fp32"], []), "half": ([], []), "mended": ([], ["--mended"])}
CASES_AT_ONCE = 3


def start(script, ranks, form, output):
    options, arguments = FORMS[form]
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    trace = output / f"{script.stem}.{form}.json.gz"
    return Plain(*options, "--seconds=0.3", f"--trace={trace}", script, *arguments, launcher=launcher)


def main(cases, output, *names):
    cases, output = Path(cases).absolute(), output_folder(Path(output))
    answers = answers_in(cases, names)

    def start_forms(name):
        return {form: start(cases / f"{name}.py", answers[name].get("ranks", 1), form, output) for form in FORMS}

    for name, times in plain_groups(list(answers), CASES_AT_ONCE, start_forms):
        report({"Case": name, "fp32, ms": times["fp32"], "As written, ms": times["half"], "Fixed, ms": times["mended"]})


if __name__ == "__main__":
    main(*sys.argv[1:])
