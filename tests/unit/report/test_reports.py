import io
import json
import os
import re
import shutil
import subprocess

import pytest
from conftest import DATA
from rich.console import Console

from ampdoctor.record.memory import MemoryUse
from ampdoctor.record.numbers import Inspection, Numbers, Range
from ampdoctor.record.profile import Place
from ampdoctor.record.results import Ingredient, Trial, Tuning
from ampdoctor.record.run import load
from ampdoctor.record.setting import Setting, use
from ampdoctor.report import html, markdown, terminal

HOSTILE = "<script>alert(1)</script> [bold]x | \x1b[2J"


@pytest.fixture
def record(tmp_path):
    loaded = load(DATA / "records/conv_bf16.json")
    (tmp_path / "net.py").write_text("secret = conv(frames)  # <b>\n")
    loaded.findings[0].where = [Place(str(tmp_path / "net.py"), 1, HOSTILE), Place("/home/ada/ada/lib.py", 2)]
    loaded.operators[0].module = HOSTILE
    loaded.folder = "/home/ada/project"
    return loaded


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


def test_a_reader_that_stops_early_is_no_failed_gate(project):
    process = project.start("trace", DATA / "h100" / "few_buckets.half.json.gz")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_the_page_plots_memory_error_and_range_with_names_as_text():
    record = load(DATA / "records/conv_bf16.json")
    record.variant(record.subject).memory = MemoryUse(8.0, {"weights": 8.0}, [], [4.0, 8.0, 2.0])
    near = Range(Place("a.py", 3, "<b>", "mm"), "fp16", 60_000.0)
    record.numbers = Numbers(Inspection(5, [near], errors=[("<b>", 0.5), ("head", 0.001)]))
    page = html.render(record, with_source=False)
    assert 'points="0.0,50.0 50.0,0.0 100.0,75.0"' in page and "The largest error is 50%, in &lt;b&gt;" in page
    assert page.count('class="notable"') == 2 and "<b>" not in page
