"""The figures page, and the command that takes its figures."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def figures(folder, *arguments):
    command = [sys.executable, ROOT / "benchmarks/figures.py", "--page", folder / "page.md", *arguments]
    subprocess.run(command, check=True, capture_output=True)
    return (folder / "page.md").read_text()


def test_the_page_is_what_the_results_give(tmp_path):
    assert figures(tmp_path) == (ROOT / "docs/figures.md").read_text(), "Run `make docs`."


def test_a_figure_taken_again_replaces_its_own_row_and_no_other(tmp_path):
    results = tmp_path / "results.jsonl"
    figures(tmp_path, "--results", results, "--commit", "1111111", "sandbox")
    first = json.loads(results.read_text())
    others = [first | {"device": "another kind", "commit": "2222222"}, first | {"row": {"Job": "a|b", "ms": 1234.5}}]
    results.write_text("\n".join(map(json.dumps, [first, *others])))
    page = figures(tmp_path, "--results", results, "--commit", "3333333", "sandbox")
    *kept, new = map(json.loads, results.read_text().splitlines())
    assert kept == others
    assert (new["commit"], list(new["row"])) == ("3333333", list(first["row"]))
    assert f"{new['hardware']}; torch {new['torch']}; commit 3333333." in page
    assert r"| a\|b | 1,234 |" in page


def test_rows_that_were_taken_one_by_one_share_a_table(tmp_path):
    stamp = {"figure": "cases", "commit": "1111111", "device": "gpu", "hardware": "H200", "torch": "2.11"}
    rows = [stamp | {"arguments": f"{name} --plain all", "row": {"Case": name}} for name in ("first", "second")]
    (tmp_path / "results.jsonl").write_text("\n".join(map(json.dumps, rows)))
    page = figures(tmp_path, "--results", tmp_path / "results.jsonl")
    assert "With `--plain all`.\n\n| Case |\n| --- |\n| first |\n| second |" in page
