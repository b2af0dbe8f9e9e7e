"""The report as one offline page. Jinja escapes every value."""

import linecache
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2

from ampdoctor.diagnosis.verdict import half_name
from ampdoctor.record.results import Finding
from ampdoctor.record.run import Record, write_file
from ampdoctor.record.setting import AS_WRITTEN
from ampdoctor.report import document
from ampdoctor.report.blocks import Item, Table, printable
from ampdoctor.report.markdown import environment_lines
from ampdoctor.report.plots import plots_of
from ampdoctor.rules.wording import ms
from ampdoctor.traces.ledger import ROWS

_EXCERPT_REACH = 2


@dataclass
class Segment:
    """Left edge and width are percentages of the chart."""

    left: float
    width: float
    style: str
    title: str = ""


@dataclass
class Bar:
    label: str
    value: str
    segments: list[Segment]


def write_page(record: Record, path: Path, with_source: bool) -> None:
    write_file(path, render(record, with_source).encode())


@cache
def _page() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html")


def render(record: Record, with_source: bool, fragment: bool = False) -> str:
    blocks = [
        document.operator_table(record, len(record.operators))
        if isinstance(block, Table) and block.topic == "operators"
        else block
        for block in document.blocks_of(record)
    ]
    profiles = document.ledger_profiles(record)
    return _page().render(
        fragment=fragment,
        with_source=with_source,
        verdict=record.verdict,
        blocks=[(type(block).__name__, block) for block in blocks],
        excerpts={id(block): _excerpt(block.finding) for block in blocks if isinstance(block, Item) and with_source},
        identity=id,
        charts={"variants": _step_bars(record), "ledger": _ledger_bars(record)},
        plots=plots_of(record),
        plots_at=next(
            (at for at, block in enumerate(blocks) if getattr(block, "topic", "") == "operators"), len(blocks) - 1
        ),
        waterfall=_waterfall(record),
        legend=[
            (index, row)
            for index, row in enumerate(ROWS)
            if any(p.ledger.get(row, 0) > 0.003 * p.step_ms for _, p in profiles)
        ],
        environment=environment_lines(record),
    )


def _step_bars(record: Record) -> list[Bar]:
    timed = [
        (label, variant, variant.interval_ms)
        for label, variant in document.shown_variants(record)
        if variant.interval_ms and variant.step_ms
    ]
    scale = 100 / max([min(high, 2 * (variant.step_ms or 0)) for _, variant, (_, high) in timed] + [1e-9])
    return [
        Bar(
            label,
            document.step_text(variant),
            [
                Segment(0, scale * (variant.step_ms or 0), "step"),
                Segment(scale * low, min(100, scale * high) - scale * low, "interval", f"95%: {ms(low)} to {ms(high)}"),
            ],
        )
        for label, variant, (low, high) in timed
    ]


def _ledger_bars(record: Record) -> list[Bar]:
    profiles = document.ledger_profiles(record)
    scale = 100 / max([profile.step_ms for _, profile in profiles] + [1e-9])
    bars = []
    for label, profile in profiles:
        segments, left = [], 0.0
        for index, row in enumerate(ROWS):
            row_ms = profile.ledger.get(row, 0.0)
            segments.append(Segment(left, scale * row_ms, f"row{index}", f"{row}: {ms(row_ms)}"))
            left += scale * row_ms
        bars.append(Bar(label, ms(profile.step_ms), [segment for segment in segments if segment.width]))
    return bars


def _waterfall(record: Record) -> list[Bar]:
    """Only measured gains: a recipe's ingredients, or else the first proven remedy."""
    proof = next((each.proof for each in record.findings if each.proof and each.kind == "speed"), None)
    subject = record.variant(record.subject)
    if record.recipe and record.recipe.as_written_ms:
        first, start, end = "as written", record.recipe.as_written_ms, record.recipe.step_ms
        gains = [
            (each.summary, each.speedup - 1) for each in record.recipe.ingredients if each.speedup and each.speedup > 1
        ]
    elif proof and proof.step_ms and subject and subject.step_ms:
        first = "as written" if record.subject == AS_WRITTEN else half_name(record)
        start, end, gains = subject.step_ms, proof.step_ms, [(proof.summary, 1.0)]
    else:
        return []
    if end >= start or not gains:
        return []
    # The gains were measured one by one, and are fitted to the confirmed total.
    savings, level = [], 1.0
    for _, gain in gains:
        savings.append(level - level / (1 + gain))
        level -= savings[-1]
    bars, level = [Bar(first, ms(start), [Segment(0, 100, "step")])], start
    for (label, _), saving in zip(gains, savings, strict=True):
        saved = (start - end) * saving / sum(savings)
        level -= saved
        bars.append(Bar(label, f"-{ms(saved)}", [Segment(100 * level / start, 100 * saved / start, "saving")]))
    return [*bars, Bar("with remedies", ms(end), [Segment(0, 100 * end / start, "step")])]


def _excerpt(finding: Finding) -> list[tuple[int, str, bool]]:
    # A record may come from anyone, so it must not be able to put other files on the page.
    place = next((place for place in finding.where if place.file and place.file.endswith(".py") and place.line), None)
    if place is None or place.file is None or place.line is None:
        return []
    linecache.checkcache(place.file)
    numbers = range(max(1, place.line - _EXCERPT_REACH), place.line + _EXCERPT_REACH + 1)
    return [(at, line.rstrip(), at == place.line) for at in numbers if (line := linecache.getline(place.file, at))]
