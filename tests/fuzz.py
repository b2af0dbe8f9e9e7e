"""Fuzzes a parser, and whatever is done with its result, for a bounded time. It needs `pip install atheris`.

    python tests/fuzz.py text|trace|paste|recipe|record SECONDS

Any error but BadInput is a fault. Each distinct one is printed with the file that causes it, and fuzzing goes on.
"""

import gzip
import io
import json
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

import atheris
from rich.console import Console

with atheris.instrument_imports(include=["ampdoctor"]):
    from ampdoctor.errors import BadInput
    from ampdoctor.record.run import load, save
    from ampdoctor.report import html, markdown, terminal
    from ampdoctor.tuning.recipe import read_recipe
    from ampdoctor.workflows.check.collect_env import judge_paste
    from ampdoctor.workflows.compare import compare_records
    from ampdoctor.workflows.repro import repro_of
    from ampdoctor.workflows.trace import diagnose_files

DATA = Path(__file__).parent / "data"
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1,
    2**31,
    2**63,
    10**30,
    1e-320,
    1e300,
    -1e300,
    "",
    "x",
    "²",
    [],
    [[]],
    [0],
    [[0, 0]],
    {},
]


def mutated(documents, data):
    """Changed bytes rarely leave valid JSON, so these bytes choose values to replace, move or drop."""
    choices = atheris.FuzzedDataProvider(data)
    document = json.loads(choices.PickValueInList(documents))
    slots, pending = [], [document]
    while pending:
        holder = pending.pop()
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        slots += [(holder, key) for key in keys]
        pending += [holder[key] for key in keys if isinstance(holder[key], (dict, list))]
    while choices.remaining_bytes():
        holder, key = choices.PickValueInList(slots)
        other, other_key = choices.PickValueInList(slots)
        value = json.dumps(choices.PickValueInList([*ODD_VALUES, other[other_key]]))
        # Changing every slot of one name reaches the rules, which a single odd event does not.
        everywhere = isinstance(key, str) and choices.ConsumeBool()
        for each, name in slots if everywhere else [(holder, key)]:
            if name == key and len(value) < 1000:
                each[name] = json.loads(value)
    return json.dumps(document).encode()


def present(record, folder):
    terminal.show(record, Console(file=io.StringIO()))
    markdown.render(record)
    html.render(record, with_source=False)
    save(record, folder / "saved.json")
    try:
        load(folder / "saved.json")
    except BadInput as error:
        raise AssertionError(f"a saved record does not open: {error}") from None
    compile(repro_of(record).source, "repro.py", "exec")


def read_profile(path):
    present(diagnose_files([path] * (1 + path.stat().st_size % 2)), path.parent)


def read_record(path):
    record = load(path)
    try:
        present(record, path.parent)
    finally:
        present(compare_records(load(DATA / "records/conv_bf16.json"), record, ("a", "b")), path.parent)


def main(target, seconds):
    traces = sorted((DATA / "h100").glob("*.half.json.gz"), key=lambda path: path.stat().st_size)[:8]
    read, seeds, documents = {
        "text": (read_profile, (DATA / "summaries").iterdir(), None),
        "trace": (read_profile, [], [gzip.decompress(path.read_bytes()) for path in traces]),
        "paste": (lambda path: present(judge_paste(path), path.parent), [DATA / "collect_env.txt"], None),
        "recipe": (lambda path: read_recipe(path).for_probe(), [DATA / "recipe.v1.toml"], None),
        "record": (read_record, [], [path.read_bytes() for path in (DATA / "records").iterdir()]),
    }[target]
    folder, faults = Path(tempfile.mkdtemp(prefix="ampdoctor-fuzz-")), set()
    (folder / "corpus").mkdir()
    for seed in seeds:
        shutil.copy(seed, folder / "corpus")

    def attempt(data):
        (folder / "input").write_bytes(mutated(documents, data) if documents else data)
        try:
            read(folder / "input")
        except BadInput:
            pass
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-" not in frame.filename]
            if (place := f"{frames[-1].filename}:{frames[-1].lineno}") not in faults:
                faults.add(place)
                print(f"FAULT {place} {error!r:.200}", shutil.copy(folder / "input", folder / f"fault-{len(faults)}"))

    limits = [f"-max_total_time={seconds}", "-timeout=20", f"-max_len={60 if documents else 8000}", "-len_control=0"]
    atheris.Setup(
        [
            sys.argv[0],
            *limits,
            "-verbosity=0",
            "-print_final_stats=1",
            f"-artifact_prefix={folder}/",
            str(folder / "corpus"),
        ],
        attempt,
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
