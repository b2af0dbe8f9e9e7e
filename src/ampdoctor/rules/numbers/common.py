"""What the numbers rules share."""

from collections.abc import Iterable

from ampdoctor.frameworks.words import Words
from ampdoctor.hardware.devices import supports
from ampdoctor.record.numbers import Island, Numbers, Overflow
from ampdoctor.record.profile import Place
from ampdoctor.record.results import Rewrite, Trial
from ampdoctor.record.script import Site
from ampdoctor.record.setting import Change, use
from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import line_of, number

KEEP_AWAY = "Keep the operator's input away from that value, with a small epsilon or a narrower clamp."


def wrong_numbers(
    rule: Rule,
    evidence: Evidence,
    summary: str,
    trials: list[Trial],
    where: Iterable[Place],
    facts: Iterable[str] = (),
    advice: str | None = None,
) -> Claim:
    """Until one is proven, the advice is that of the first trial."""
    places = list(where) or place_of(evidence.script.site if evidence.script else None)
    advice = advice or next((trial.advice for trial in trials if trial.advice), evidence.words.keep_in_fp32)
    claim = rule.claim(
        0.0, summary, advice, where=places, evidence=[*facts, *_harm(evidence.numbers)], trials=trials, wrong=True
    )
    errors = evidence.numbers.twin.errors.values() if evidence.numbers.twin and evidence.numbers.differs else ()
    moved = evidence.numbers.moved if evidence.numbers.differs else None
    shares = [error or 1.0 for error, _ in errors] + ([abs(1 - moved)] if moved is not None else [])
    claim.finding.lost_share = min(1.0, max(shares)) if shares else None
    return claim


def _harm(numbers: Numbers) -> list[str]:
    if not (numbers.differs and numbers.twin):
        return []
    return [f"Against fp32, in twin runs of {numbers.twin.steps} steps, {numbers.twin.reason}."]


def to_bf16(evidence: Evidence, why: str = "which has the range of fp32") -> list[Trial]:
    advice = f"Use bf16, {why}: {evidence.words.switch_to('bf16')}."
    return [Trial(Change(precision="bf16"), advice=advice)] if evidence.dtype == "fp16" else []


def for_more_range(evidence: Evidence, island: Island | None) -> list[Trial]:
    """Where the device emulates bf16, that comes last."""
    bf16, own = to_bf16(evidence), in_fp32(evidence, island) if island else []
    return own + bf16 if supports(evidence.device, "bf16") is False else bf16 + own


def in_fp32(evidence: Evidence, island: Island) -> list[Trial]:
    advice = _keep_in_fp32(evidence.words, island.lines, island.modules)
    trials = []
    if evidence.script and not evidence.script.casts_weights:
        if not island.lines:
            trials.append(Trial(use("fp32-modules", modules=island.modules), advice=advice))
        elif not (island.modules or island.in_library) and evidence.device:
            device = evidence.device.kind.replace("rocm", "cuda")
            trials += evidence.edit(
                Rewrite("fp32-lines", island.lines, variables=island.half_names, device=device), advice
            )
    return [*trials, lines_in_fp32(island.lines, island.modules, advice)]


def lead_up_in_fp32(words: Words, overflows: list[Overflow]) -> Trial:
    lines = sorted({line for each in overflows for line in each.leading_lines})
    modules = sorted({path for each in overflows for path in each.leading_modules})
    surer = f" Not tried, but safer in a long job: {KEEP_AWAY.lower()}" * any(each.at_zero for each in overflows)
    return lines_in_fp32(lines, modules, _keep_in_fp32(words, lines, modules) + surer)


def _keep_in_fp32(words: Words, lines: list[Site], modules: list[str]) -> str:
    return words.keep_parts_in_fp32([*map(line_of, lines), *(f"module {path}" for path in modules)])


def lines_in_fp32(lines: list[Site], modules: list[str], advice: str) -> Trial:
    return Trial(use("fp32-lines", lines=[f"{file}:{line}" for file, line in lines], modules=modules), advice=advice)


def percent(share: float) -> str:
    return "over 10,000%" if share > 100 else f"{number(100 * share, 2)}%"
