"""Whole reports, against those in tests/data/snapshots. `make snapshots` writes them anew, for review in the diff."""

import io
import os

import pytest
from conftest import DATA
from rich.console import Console

from ampdoctor.record.run import load
from ampdoctor.report import html, markdown, terminal
from ampdoctor.workflows.check.collect_env import judge_paste
from ampdoctor.workflows.compare import compare_records
from ampdoctor.workflows.trace import diagnose_files

RECORDS = {
    "run": lambda: load(DATA / "records/conv_bf16.json"),
    "trace": lambda: diagnose_files([DATA / f"h100/small_gpt.{form}.json.gz" for form in ("fp32", "half")]),
    "compare": lambda: compare_records(*map(load, sorted((DATA / "records").glob("conv_bf16*.json"))), ("a", "b")),
    "check": lambda: judge_paste(DATA / "collect_env.txt"),
}


def in_terminal(record):
    text = io.StringIO()
    terminal.show(record, Console(file=text, width=120, color_system=None))
    return text.getvalue()


FORMATS = {"txt": in_terminal, "md": markdown.render, "html": lambda record: html.render(record, with_source=False)}


@pytest.mark.parametrize("name", [*(f"{command}.txt" for command in RECORDS), "run.md", "run.html"])
def test_a_report_reads_as_it_did(name):
    command, _, suffix = name.partition(".")
    path, text = DATA / "snapshots" / name, FORMATS[suffix](RECORDS[command]())
    if os.environ.get("WRITE_SNAPSHOTS"):
        path.write_text(text)
    assert text == path.read_text()
