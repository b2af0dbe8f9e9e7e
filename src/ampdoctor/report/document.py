"""What a report says, and in which order."""

import math
import os
from collections.abc import Iterator
from itertools import takewhile

from ampdoctor.changes import options_of
from ampdoctor.diagnosis import claims
from ampdoctor.diagnosis.verdict import cured_name, relation
from ampdoctor.measure.stats import SMALLEST_EFFECT
from ampdoctor.notebooks import line_text
from ampdoctor.record.memory import MemoryUse
from ampdoctor.record.profile import Place, Profile
from ampdoctor.record.results import Finding, Proof, Variant, shapes_vary
from ampdoctor.record.run import Record
from ampdoctor.record.setting import AS_WRITTEN
from ampdoctor.remedies import catalog
from ampdoctor.report.blocks import Block, Item, Paragraphs, Table
from ampdoctor.report.machine import machine_blocks
from ampdoctor.report.memory import memory_table
from ampdoctor.report.tuning import check_text, gain_in_recipe, tuning_blocks
from ampdoctor.rules import RULES
from ampdoctor.rules.wording import duration, ms, number, size, times
from ampdoctor.traces.ledger import ROWS
from ampdoctor.traces.roles import plain_name

_OPERATORS_SHOWN = 6
_LONG_JOB_S = 120


def blocks_of(record: Record) -> Iterator[Block]:
    yield from tuning_blocks(record)
    if record.variants and record.command != "compare":
        yield _variant_table(record)
    yield from machine_blocks(record)
    for position, finding in enumerate(record.findings, 1):
        yield _item(record, position, finding)
    if profiles := ledger_profiles(record):
        yield _ledger_table(profiles)
    batches_vary = any(shapes_vary(variant.blocks) for variant in record.variants)
    if record.command != "compare" and (table := memory_table(memory_ledgers(record), batches_vary)):
        yield table
    if record.ranks:
        yield _rank_table(record)
    if record.operators:
        yield operator_table(record, _OPERATORS_SHOWN)
    if notes := list(_notes(record)):
        yield Paragraphs("Notes", notes)


def step_text(variant: Variant) -> str:
    """With only the digits that the noise supports."""
    assert variant.step_ms is not None
    return ms(variant.step_ms, 3 if _spread(variant) < 0.05 and len(variant.blocks) > 1 else 2)


def _spread(variant: Variant) -> float:
    return math.sqrt(variant.interval_ms[1] / variant.interval_ms[0]) - 1 if variant.interval_ms else 0.0


def shown_variants(record: Record) -> list[tuple[str, Variant]]:
    """One entry for each distinct measurement."""
    written = next((variant.same_as for variant in record.variants if variant.name == AS_WRITTEN), None)
    shown = []
    for variant in sorted(record.variants, key=lambda variant: variant.name == AS_WRITTEN):
        if variant.same_as is None and not variant.unsupported:
            twins = [other.name for other in record.variants if other.same_as == variant.name and other.name == "tf32"]
            label = (
                " = ".join([variant.name, *twins]).replace(AS_WRITTEN, "as written").replace("ieee", "fp32, no TF32")
            )
            if variant.name == AS_WRITTEN and record.script and record.script.opt_level:
                label = f"apex {record.script.opt_level} (yours)"
            shown.append((f"{label} (yours)" if variant.name == written else label, variant))
    return shown


def _variant_table(record: Record) -> Table:
    rows = []
    for label, variant in shown_variants(record):
        if variant.step_ms is None:
            rows.append([label, "", "", "", "", variant.error or ""])
            continue
        remarks = [] if variant.finite else ["not finite"]
        if variant.ran_in and variant.ran_in != variant.name.replace("ieee", "fp32"):
            remarks.append(f"mostly {variant.ran_in}")
        if record.script and record.script.tokens:
            remarks.append(f"{number(1000 * record.script.tokens / variant.step_ms)} tokens/s")
        spread = (
            f"±{max(0.001, _spread(variant)):.{0 if _spread(variant) >= 0.02 else 1}%}"
            if len(variant.blocks) > 1
            else ""
        )
        spread = "wide" if _spread(variant) > 0.5 else spread
        versus = relation(variant.versus_fp32) if variant.versus_fp32 else ""
        peak_mb = variant.peak_memory_mb
        memory = "" if peak_mb is None else "under 1 MB" if peak_mb < 1 else f"{peak_mb:,.0f} MB"
        rows.append([label, step_text(variant), spread, versus, memory, ", ".join(remarks)])
    fp32 = record.variant("fp32")
    proof = next((each.proof for each in record.findings if each.proof and each.kind == "speed"), None)
    if proof and proof.step_ms and proof.change and (proof.change.remedies or not proof.change.precision):
        ratio = fp32.step_ms / proof.step_ms if fp32 and fp32.step_ms else None
        versus = "" if ratio is None else _speed_text(ratio)
        rows.append([f"{cured_name(record, proof)} + remedy", ms(proof.step_ms), "", versus, "", proof.summary])
    is_process = record.script and record.script.on_cpu and not any(each.memory for each in record.variants)
    memory = "process's peak" if is_process else "peak memory"
    return Table("", ["variant", "step", "95%", "vs fp32", memory, ""], rows, {1, 2, 3, 4}, "variants")


def _speed_text(speedup: float) -> str:
    if max(speedup, 1 / speedup) < 1 + SMALLEST_EFFECT:
        return "about as fast"
    return f"{times(speedup)} faster" if speedup > 1 else f"{times(1 / speedup)} slower"


def module_text(module: str | None) -> str | None:
    """The path of a Sequential's child is a bare number, which needs saying what it is."""
    return f"module {module}" if module and module[0].isdigit() else module


def place_text(place: Place, folder: str | None) -> str:
    file = place.file
    if file and folder and file.startswith(os.path.join(folder, "")):
        file = os.path.relpath(file, folder)
    source = line_text(file, place.line) if file and place.line else file
    return "   ".join(part for part in (source, module_text(place.module) or (None if source else place.op)) if part)


def _item(record: Record, position: int, finding: Finding) -> Item:
    profile = record.main_profile()
    is_about_step = finding.rule not in RULES or not RULES[finding.rule].about_timers
    heading = [f"{position}. {finding.rule}"]
    if finding.cost_ms > 0 and is_about_step and profile:
        about = "" if finding.proof else "about "
        heading.append(
            f"{about}{ms(finding.cost_ms, 3 if finding.proof else 2)} of "
            f"{'each step' if profile.steps else 'the profile'}"
        )
    elif finding.cost_mb and finding.kind == "memory" and finding.severity != "wrong":
        heading.append(f"{'' if finding.proof else 'up to '}{size(finding.cost_mb)} of the peak")
    if record.script is not None and is_about_step:
        heading.append(finding.status)
    lines = [finding.summary, *finding.evidence]
    places = [text for text in dict.fromkeys(place_text(place, record.folder) for place in finding.where) if text]
    more = len(places) - 2 + finding.more_places
    lines += places[:2] if more <= 0 else [places[0], f"{places[1]}   and {more} more"] if len(places) > 1 else places
    advice_at = len(lines)
    lines.append(f"Do this: {finding.advice}")
    is_repeat = _repeats_edit(record, finding)
    if finding.proof:
        proof = finding.proof
        effects = ["this is cured"] if finding.severity == "wrong" else []
        effects += [f"the peak is {size(proof.peak_mb)}"] if proof.peak_mb else []
        is_clear = not (proof.interval and proof.interval[0] <= 1 <= proof.interval[1])
        if proof.speedup:
            pace = _speed_text(proof.speedup) if is_clear else "not clearly slower"
            effects.append(f"the step is {pace}{_per_sample(proof)}")
        lines.append(f"Measured with {proof.summary}: {', and '.join(effects)}.")
        lines += [check_text(finding.proof.check)] if finding.proof.check and not is_repeat else []
    elif kept := gain_in_recipe(finding, record.recipe):
        lines.append(f"Not proven alone. Within the recipe, {kept}.")
    elif finding.untested_because:
        lines.append(f"Not proven by {finding.untested_because}.")
    return Item("   ".join(heading), lines, advice_at, finding, [] if is_repeat else _diff(record, finding))


def _repeats_edit(record: Record, finding: Finding) -> bool:
    """One edit may cure two findings."""
    change = finding.proof and finding.proof.change
    earlier = takewhile(lambda each: each is not finding, record.findings)
    return bool(change and change.edits) and any(each.proof and each.proof.change == change for each in earlier)


def _per_sample(proof: Proof) -> str:
    """The samples of a larger step are counted in steps of the script's own size."""
    uses = [use for use in proof.change.remedies if use.name in catalog()] if proof.change else []
    return ", for as many samples" if any(catalog()[use.name].work(options_of(use)) > 1 for use in uses) else ""


def _diff(record: Record, finding: Finding) -> list[str]:
    """From the record alone, since the files may have changed."""
    edits = finding.proof.change.edits if finding.proof and finding.proof.change else []
    kept, rule = record.edited.edits if record.edited else [], RULES.get(finding.rule)
    edits = edits or [
        edit for trial in finding.trials for edit in trial.change.edits if edit in kept or (rule and rule.shows_edit)
    ]
    return [
        line.rstrip()
        for hunk in (hunk for edit in edits if not edit.by_hand for hunk in edit.hunks)
        for line in (
            f"@@ {place_text(Place(hunk.file, hunk.line), record.folder)}",
            *(f"-{line}" for line in hunk.old),
            *(f"+{line}" for line in hunk.new),
        )
    ]


def ledger_profiles(record: Record) -> list[tuple[str, Profile]]:
    if record.difference:
        return []
    if record.variants:
        return [(label, variant.profile) for label, variant in shown_variants(record) if variant.profile]
    labels = ["baseline", "half"] if len(record.traces) == 2 else ["profile"]
    return [
        (label, trace.profile)
        for label, trace in zip(labels, record.traces, strict=False)
        if "kernels" not in trace.profile.missing
    ]


def memory_ledgers(record: Record) -> list[tuple[str, MemoryUse]]:
    return [(label, variant.memory) for label, variant in shown_variants(record) if variant.memory]


def _ledger_table(profiles: list[tuple[str, Profile]]) -> Table:
    longest = max(profile.step_ms for _, profile in profiles)
    decimals = max(0, min(3, 2 - math.floor(math.log10(max(longest, 1e-3)))) + (longest < 1000))

    def cell(value: float) -> str:
        return f"{value:.{decimals}f}" if round(value, decimals) else "-"

    rows = [[row, *(cell(profile.ledger.get(row, 0.0)) for _, profile in profiles)] for row in ROWS]
    rows = [row for row in rows if set(row[1:]) != {"-"}] + [
        ["total", *(cell(profile.step_ms) for _, profile in profiles)]
    ]
    title = "Where a step goes, in ms" if profiles[-1][1].steps else "Where the time goes, in ms"
    return Table(title, ["", *(label for label, _ in profiles)], rows, set(range(1, len(profiles) + 1)), "ledger")


def _rank_table(record: Record) -> Table:
    slowest = min(record.ranks, key=lambda rank: rank.ledger["communication"])
    rows = [
        [
            str(rank.rank),
            ms(rank.step_ms - rank.ledger["communication"]),
            ms(rank.ledger["waiting for input"]),
            ms(rank.ledger["communication"]),
            "slowest: the findings are about this rank" if rank is slowest else "",
        ]
        for rank in record.ranks
    ]
    return Table("Ranks", ["rank", "own time", "of it input", "exposed communication", ""], rows, {1, 2, 3})


def operator_table(record: Record, count: int) -> Table:
    paired = any(change.baseline_ms for change in record.operators)
    rows = []
    for change in record.operators[:count]:
        name = plain_name(change.op) + (f" ({change.kind})" if change.kind in ("cast", "layout") else "")
        name += ", backward" if change.backward and "backward" not in name.lower() else ""
        where = module_text(change.module) or " ".join(
            "x".join(map(str, shape)) for shape in change.shapes[-2:] if shape
        )
        kernels = [change.baseline_kernel or "-", change.kernel or "-"] if paired else [change.kernel or "-"]
        before = [number(change.baseline_ms)] if paired else []
        rows.append([name, where, *before, number(change.ms), "" if set(kernels) == {"-"} else " -> ".join(kernels)])
    names = ["first", "second"] if record.difference else ["fp32", "half"] if record.variants else ["baseline", "half"]
    header = ["operator", "where", *(names if paired else ["ms"]), "kernel" if any(row[-1] for row in rows) else ""]
    title = "Operators that differ most, in ms" if paired else "Longest operators"
    return Table(title, header, rows, {2, 3} if paired else {2}, "operators")


def _notes(record: Record) -> Iterator[str]:
    yield from (note.text for note in record.notes)
    yield from (f"Ruled out: {finding.rule}, since {finding.untested_because}." for finding in record.refuted)
    if record.ceiling:
        speedup = record.ceiling.speedup
        gain = f"could make it at most {times(speedup)}" if speedup >= 1.01 else "could hardly make it"
        yield (
            f"Ceiling: {record.ceiling.heavy_share:.0%} of the fp32 step is matmuls, convolutions and attention. "
            f"Half precision alone {gain} faster on this device."
        )
    script, written = record.script, record.variant(AS_WRITTEN)
    if script and written and written.step_ms:
        if share := claims.outside_share(script, written.step_ms):
            yield f"About {share:.0%} of the job's time lies outside the step, in validation, rollouts or saving."
        job_s = (script.job_steps or 0) * (written.step_ms + (script.outside_ms or 0.0)) / 1000
        if job_s >= _LONG_JOB_S:
            yield f"As written, the job's {script.job_steps:,} steps take about {duration(job_s)}."
    if script and script.site and record.command != "compare":
        models = " + ".join(dict.fromkeys(script.models)) or "the loop"
        work = "training" if script.trains else "a call and a gradient" if script.takes_gradients else "inference"
        found = "ampdoctor.step() marks the step" if script.manual_steps else f"A step is {work} of {models},"
        device = record.environment.device.name if record.environment and record.environment.device else "this device"
        stopped = f" Timing stopped because {record.stopped_because}." if record.stopped_because else ""
        yield f"{found} at {place_text(Place(*script.site), record.folder)}, on {device}.{stopped}"
