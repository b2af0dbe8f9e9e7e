"""From a record's measurements to its findings, notes, operator table and ceiling."""

from ampdoctor.diagnosis.rates import rates_for
from ampdoctor.record.environment import Environment
from ampdoctor.record.numbers import Numbers
from ampdoctor.record.profile import Operator, Profile
from ampdoctor.record.results import Finding, Kind, OperatorChange
from ampdoctor.record.run import Record
from ampdoctor.rules import RULES, apply_rules
from ampdoctor.rules.ceiling import ceiling_of, is_beaten
from ampdoctor.rules.evidence import Evidence
from ampdoctor.rules.notes import notes_on
from ampdoctor.rules.wording import main_kernels
from ampdoctor.traces.pairing import pair_operators

_OPERATORS_KEPT = 200


def evidence_of(record: Record) -> Evidence | None:
    profile = record.main_profile()
    return None if profile is None else _evidence(record, profile)


def _evidence(record: Record, profile: Profile) -> Evidence:
    environment = record.environment or Environment()
    fp32 = record.variant("fp32")
    baseline = fp32.profile if fp32 else record.traces[0].profile if len(record.traces) > 1 else None
    variants = {
        variant.name: own for variant in record.variants if (own := record.variant(variant.name)) and not own.error
    }
    return Evidence(
        profile,
        None if baseline is profile else baseline,
        rates_for(environment.device or profile.device, environment),
        environment,
        record.script,
        record.variant(record.subject),
        variants,
        record.numbers or Numbers(),
    )


def judge(record: Record) -> None:
    evidence = evidence_of(record)
    if evidence is None:
        subject = record.variant(record.subject)
        if subject and subject.overflow:  # which may well be why there is no profile
            record.findings = apply_rules(_evidence(record, Profile("", False, 0.0, 0.0, {}, [])), "numbers")
        return
    # Host times alone say nothing about a job whose kernels were not recorded.
    if "kernels" not in evidence.profile.missing:
        record.findings, record.examined = apply_rules(evidence), _examined(evidence)
        record.operators = operator_changes(evidence.baseline, evidence.profile)
        is_fp32 = evidence.profile.main_dtype() in ("fp32", "tf32")
        fp32 = evidence.baseline or (evidence.profile if is_fp32 else None)
        ceiling = ceiling_of(fp32, evidence.rates, evidence.is_live) if fp32 else None
        record.ceiling = None if ceiling is None or is_beaten(ceiling, record.variants) else ceiling


def _examined(evidence: Evidence) -> list[Kind]:
    fp32, twin = evidence.variants.get("fp32"), evidence.numbers.twin
    done: dict[Kind, object] = {
        "speed": True,
        "memory": evidence.subject and evidence.subject.memory and fp32 and fp32.memory,
        "numbers": twin and twin.passed and not evidence.numbers.hidden_overflow,
    }
    return [kind for kind, is_done in done.items() if is_done]


def add_notes(record: Record) -> None:
    """After the proofs, since a refuted finding explains nothing."""
    evidence = evidence_of(record)
    if evidence is not None:
        record.notes += notes_on(evidence, [RULES[finding.rule] for finding in record.findings])


def operator_changes(baseline: Profile | None, profile: Profile) -> list[OperatorChange]:
    """Largest difference first; with no baseline, largest time first."""
    if baseline is None:
        changes = [_change([], [operator]) for operator in profile.operators[:_OPERATORS_KEPT]]
    else:
        changes = [_change(pair.baseline, pair.half) for pair in pair_operators(baseline, profile)]
    return sorted(changes, key=lambda change: -abs(change.ms - change.baseline_ms))[:_OPERATORS_KEPT]


def _change(before: list[Operator], after: list[Operator]) -> OperatorChange:
    first = (after or before)[0]
    modules = {operator.module for operator in after or before}
    shapes = {str(operator.shapes) for operator in after or before}
    return OperatorChange(
        f"{first.kind} kernels" if first.name in first.kernels else first.name,
        first.kind,
        first.backward,
        first.module if len(modules) == 1 else None,
        first.shapes[:3] if len(shapes) == 1 else [],
        sum(operator.ms for operator in before),
        sum(operator.ms for operator in after),
        main_kernels(before, 1) or _implementation(before),
        main_kernels(after, 1) or _implementation(after),
    )


def _implementation(operators: list[Operator]) -> str | None:
    """On the CPU, the backend's operator is the nearest thing to a kernel."""
    return next((name for op in operators for name in op.inner if not name.endswith("::_convolution")), None)


def warn_of_edits(findings: list[Finding], obstacles: dict[str, str]) -> None:
    """Some preconditions show only once the remedy has run."""
    for finding in findings:
        for name in dict.fromkeys(use.name for trial in finding.trials for use in trial.change.remedies):
            if name in obstacles:
                finding.advice += (
                    f" Change this first: {obstacles[name]}. A recipe from `ampdoctor tune` needs no edit."
                )
