import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest
from conftest import DATA
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from ampdoctor.diagnosis.files import diagnose_files
from ampdoctor.errors import BadInput
from ampdoctor.record.profile import Place
from ampdoctor.record.results import Ingredient, Trial, Tuning
from ampdoctor.record.run import Record, load, save
from ampdoctor.record.setting import Setting, use
from ampdoctor.report import html, markdown, terminal
from ampdoctor.rules import RULES, manual

STORED = sorted((DATA / "records").glob("*.json"))
HOSTILE = "<script>alert(1)</script> [bold]x | \x1b[2J"


@pytest.fixture
def record(tmp_path):
    loaded = load(DATA / "records/conv_bf16.json")
    (tmp_path / "net.py").write_text("secret = conv(frames)  # <b>\n")
    loaded.findings[0].where = [Place(str(tmp_path / "net.py"), 1, HOSTILE), Place("/home/ada/ada/lib.py", 2)]
    loaded.operators[0].module = HOSTILE
    loaded.folder = "/home/ada/project"
    return loaded


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_stored_records_open_whole(path):
    def holds(now, then):
        if isinstance(then, dict):
            return all(key in now and holds(now[key], value) for key, value in then.items())
        return len(now) == len(then) and all(map(holds, now, then)) if isinstance(then, list) else now == then

    assert holds(json.loads(msgspec.json.encode(load(path))), json.loads(path.read_text()))


def test_the_fixed_keys():
    record = json.loads(msgspec.json.encode(diagnose_files([DATA / "h100/small_gpt.half.json.gz"])))
    assert (record["format"], record["recipe"], record["variants"]) == (1, None, [])
    assert {"kernels", "kernel_time_us", "step_ms"} <= record["traces"][0].keys()
    assert record["findings"][0]["proof"] is None
    assert record["findings"][0]["where"] == [{"file": None, "line": None, "module": None, "op": "aten::mm"}]


@given(st.text(), st.floats(0, 1e9))
def test_a_record_survives_its_file(tmp_path_factory, text, seconds):
    path, record = (
        tmp_path_factory.mktemp("record") / "r.json",
        Record(command="run", verdict=text, measuring_s=seconds),
    )
    save(record, path)
    assert load(path) == record


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 2}', "Upgrade ampdoctor"), ('{"format": 1', "not a whole"), ("[]", "not a whole")],
)
def test_unreadable_records(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(BadInput, match=message):
        load(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("as-written", {"same_as": None}, "no blocks"),
        ("bf16", {"blocks": []}, "no blocks"),
        ("bf16", {"same_as": "as-written"}, "same_as"),
        ("as-written", {"same_as": "as-written"}, "same_as"),
    ],
)
def test_a_record_with_a_time_that_nothing_measured_is_refused(tmp_path, name, damage, message):
    record = json.loads((DATA / "records/conv_bf16.json").read_text())
    variants = {variant["name"]: variant for variant in record["variants"]}
    variants["as-written"].update(same_as="bf16", blocks=[])
    variants["bf16"].update(same_as=None, blocks=variants["fp32"]["blocks"])
    (tmp_path / "r.json").write_text(json.dumps(record))
    assert load(tmp_path / "r.json").variant("as-written").blocks
    variants[name].update(damage)
    (tmp_path / "r.json").write_text(json.dumps(record))
    with pytest.raises(BadInput, match=message):
        load(tmp_path / "r.json")


@pytest.mark.parametrize("value", [0, -1, 1e-320, 1e300])
def test_a_record_with_an_impossible_step_time_is_refused(tmp_path, value):
    record = json.loads((DATA / "records/conv_bf16.json").read_text())
    next(variant for variant in record["variants"] if "blocks" in variant)["blocks"][0]["step_ms"] = value
    (tmp_path / "r.json").write_text(json.dumps(record))
    with pytest.raises(BadInput, match="step_ms"):
        load(tmp_path / "r.json")


def test_a_variant_with_an_interval_and_no_time_still_renders(record):
    record.variant("fp16").step_ms = None
    assert record.verdict in html.render(record, with_source=False)


def test_users_text_stays_text_in_the_terminal(record):
    screen = io.StringIO()
    terminal.show(record, Console(file=screen, width=200))
    assert "<script>alert(1)</script> [bold]x" in screen.getvalue()
    assert "\x1b" not in screen.getvalue()


def test_the_post_is_escaped_and_anonymous(record):
    post = markdown.render(record)
    assert r"\<script\>alert(1)\</script\> \[bold\]x \|" in post
    assert not re.search(r"\bada\b|/home", post)
    assert r"TORCH\_CUDNN\_V8\_API\_DISABLED=1" in post


def test_the_page_is_escaped_and_offline_and_can_leave_source_out(record):
    page = html.render(record, with_source=True)
    assert "&lt;script&gt;alert(1)&lt;/script&gt; [bold]x" in page
    assert page.count("<script>") == 1
    assert not re.search(r"src=|href=|url\(", page)
    assert "secret = conv(frames)  # &lt;b&gt;" in page
    assert "secret" not in html.render(record, with_source=False)


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium")
@pytest.mark.parametrize("width", [360, 1200])
def test_the_page_in_a_browser(record, tmp_path, width):
    inspect = """<script>
        const header = document.querySelectorAll(".sortable th")[3]; header.click(); header.click();
        const column = [...document.querySelectorAll(".sortable tbody tr")].map(row => +row.cells[3].textContent);
        document.title = `RESULT ${JSON.stringify([column, document.body.scrollWidth])}`;
    </script>"""
    (tmp_path / "page.html").write_text(
        html.render(record, True) + f"<style>body {{ width: {width}px }}</style>{inspect}"
    )
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-first-run",
    ]
    flags += [
        "--disable-quic",
        "--disable-sync",
        f"--user-data-dir={tmp_path}/browser",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    page = subprocess.run(
        ["chromium", *flags, "--dump-dom", tmp_path / "page.html"], capture_output=True, text=True, timeout=120
    )
    column, scroll_width = json.loads(re.search(r"<title>RESULT (.*?)</title>", page.stdout)[1])
    assert len(column) > 1
    assert column == sorted(column)
    assert scroll_width <= width


@pytest.mark.parametrize(("kept", "is_its_remedy"), [("cuda-graphs", True), ("channels-last", False)])
def test_a_remedy_that_the_recipe_keeps_is_not_called_untried(record, kept, is_its_remedy):
    finding = record.findings[0]
    finding.proof, finding.trials, finding.untested_because = None, [Trial(use("cuda-graphs"))], "it: no budget"
    record.recipe = Tuning(4, None, Setting("bf16"), 1, 4, ingredients=[Ingredient("that", use(kept), 2.2, 0.0)])
    page = html.render(record, with_source=False)
    assert ("2.2x faster with that" in page, "no budget" in page) == (is_its_remedy, not is_its_remedy)


@pytest.mark.parametrize(
    ("speedup", "words"), [(0.998, "about as fast"), (1.02, "about as fast"), (0.9, "1.11x slower"), (2, "2.0x faster")]
)
def test_a_proof_names_no_direction_for_a_change_too_small_to_matter(record, speedup, words):
    proof = record.findings[0].proof
    proof.speedup, proof.step_ms = speedup, record.variant("fp32").step_ms / speedup
    page = html.render(record, with_source=False)
    assert f"the step is {words}." in page
    assert f">{words}</td>" in page


def test_explain(project):
    assert len(RULES) == len(project.call("explain").out.splitlines()) == 20
    assert "_align1" in project.call("explain", "misaligned-shape").out
    assert "Did you mean host-sync?" in project.call("explain", "hostsync", code=2).err


def test_the_docs_match_the_rules_and_remedies():
    docs = Path(__file__).parent.parent / "docs"
    assert {name: (docs / name).read_text() for name in manual.pages()} == manual.pages(), "run `make docs`"


def test_a_reader_that_stops_early_is_no_failed_gate(project):
    process = project.start("trace", DATA / "h100" / "few_buckets.half.json.gz")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0)
