"""The rules, one to a file: each is a pure function from evidence to a finding, with its manual."""

import math
from importlib import import_module

from ampdoctor.record.results import Finding
from ampdoctor.rules.evidence import Evidence
from ampdoctor.rules.rule import Rule

# Root causes come before their symptoms: a rule sees only the operators that no earlier one has claimed.
_ORDER = (
    "memory.memory_growth",
    "numbers.overflow",
    "timers.missing_warmup",
    "timers.missing_sync",
    "speed.wrong_device",
    "speed.not_applied",
    "speed.no_hardware_support",
    "speed.input_bound",
    "speed.communication_bound",
    "speed.debug_mode",
    "speed.shape_churn",
    "speed.unfused_attention",
    "speed.fallback_kernel",
    "speed.half_atomics",
    "speed.misaligned_shape",
    "speed.memory_layout",
    "speed.cast_overhead",
    "speed.host_sync",
    "speed.launch_bound",
    "speed.memory_bound",
)
RULES: dict[str, Rule] = {rule.name: rule for rule in (import_module(f"{__name__}.{name}").RULE for name in _ORDER)}


def apply_rules(evidence: Evidence) -> list[Finding]:
    findings, superseded = [], set[str]()
    for rule in RULES.values():
        claim = None if rule.name in superseded else rule.check(evidence)
        if claim is not None:
            findings.append(claim.finding)
            superseded.update(claim.supersedes)
            evidence = evidence.after(claim)
    return ranked(findings)


def ranked(findings: list[Finding]) -> list[Finding]:
    """A crash comes first, since it leaves no numbers at all; then wrong numbers, and then cost."""
    order, has_proof = list(RULES), any(finding.proof for finding in findings)

    def rank(finding: Finding) -> tuple[int, float]:
        if finding.severity == "wrong":
            return 0, order.index(finding.rule)
        if finding.sets_pace and not (has_proof or finding.doubted):
            return 1, -math.inf
        # An estimate whose remedy gained nothing must not outrank a proof.
        return 2 if finding.doubted and has_proof else 1, -finding.cost_ms

    return sorted(findings, key=rank)
