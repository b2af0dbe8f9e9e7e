"""The part of a report that `tune` adds."""

from collections.abc import Iterator

from ampdoctor.record.numbers import Check
from ampdoctor.record.results import Finding, Tuning, Usage
from ampdoctor.record.run import Record
from ampdoctor.report.blocks import Block, Paragraphs, Table
from ampdoctor.rules.wording import ms, number, times

_NOTABLE_SHARE = 0.02


def tuning_blocks(record: Record) -> Iterator[Block]:
    recipe = record.recipe
    if recipe is not None and recipe.as_written_ms:
        rows = [
            [each.summary, times(each.speedup) if each.speedup else "needed", f"{number(each.start_up_s, 2)} s"]
            for each in recipe.ingredients
        ]
        yield Table("The recipe", ["ingredient", "its part of the gain", "start-up"], rows, {1, 2})
        yield Paragraphs("", list(_facts(recipe)))
    if record.candidates:
        rows = [[each.summary, ms(each.step_ms) if each.step_ms else "", each.outcome] for each in record.candidates]
        yield Table("What was tried", ["change", "step", "outcome"], rows, {1})


def gain_in_recipe(finding: Finding, recipe: Tuning | None) -> str | None:
    """A remedy may gain only once another cause is cured."""
    remedies = [use for trial in finding.trials for use in trial.change.remedies]
    for each in recipe.ingredients if recipe else []:
        if each.speedup and any(use in remedies for use in each.change.remedies):
            return f"the step is {times(each.speedup)} faster with {each.summary}"
    return None


def _facts(recipe: Tuning) -> Iterator[str]:
    interval = f" ({recipe.interval[0]:.2f}x to {recipe.interval[1]:.2f}x)" if recipe.interval else ""
    yield (
        f"In a fresh process a step takes {ms(recipe.step_ms)}, against {ms(recipe.as_written_ms or 0)} as "
        f"written{interval}."
    )
    if recipe.pays_back_after_steps:
        steps = "one step" if recipe.pays_back_after_steps == 1 else f"{recipe.pays_back_after_steps:,} steps"
        yield f"Its start-up of {number(recipe.start_up_s, 2)} s pays back after {steps}."
    if recipe.usage:
        yield _usage_text(recipe.usage)
    if recipe.check:
        yield check_text(recipe.check)
    if recipe.curve:
        gap = (
            "not finite" if recipe.curve.largest_gap is None else f"{recipe.curve.largest_gap:.1%} of its range at most"
        )
        follows = "follows" if recipe.curve.follows else "does NOT follow"
        yield f"Over {recipe.curve.steps} steps the loss {follows} fp32's; the gap is {gap}."
        if recipe.curve.chance_gap is not None:
            yield f"Two fp32 runs with other random draws differ by {recipe.curve.chance_gap:.1%}."
    else:
        yield ("A short run is no proof of convergence. --curve STEPS compares more of the loss with fp32's.")
    if recipe.patch:
        yield recipe.patch


def _usage_text(usage: Usage) -> str:
    text = (
        f"Its matmuls and convolutions come to {number(usage.tflops, 2)} TFLOP/s over the whole step, which is "
        f"{usage.tflops / usage.peak_tflops:.0%} of this device's peak in {usage.peak_in}."
    )
    total, rows = sum(usage.ledger.values()), sorted(usage.ledger.items(), key=lambda row: -row[1])
    shares = [f"{row} {row_ms / total:.0%}" for row, row_ms in rows if row_ms > _NOTABLE_SHARE * total]
    return f"{text} The step goes to: {', '.join(shares)}." if shares else text


def check_text(check: Check) -> str:
    parts = [
        f"{name} {error:.1e} (bound {bound:.1e})" for name, (error, bound) in check.errors.items() if error is not None
    ]
    if check.finite_steps:
        return f"From the script's start, it stayed finite for the {check.finite_steps:,} steps that were followed."
    if not check.steps:
        return f"Single passes were compared with fp32, with no twin run: {', '.join(parts) or check.reason}."
    curve = f", and {check.curve_steps} for the loss curve" if check.curve_steps else ""
    sentences = [f"Twin runs of {check.steps} steps{curve}, against {check.against}."]
    sentences += [f"The {' and the '.join(check.equal)} are the same."] if check.equal else []
    if check.other_answers:
        differ, count = check.other_answers
        sentences.append(f"Of {count} generated texts, {count - differ} have the same tokens.")
    sentences += [f"Relative differences: {', '.join(parts)}."] if parts else []
    sentences += [f"Not checked: {name}, since {reason}." for name, reason in check.not_checked.items()]
    return " ".join(sentences)
