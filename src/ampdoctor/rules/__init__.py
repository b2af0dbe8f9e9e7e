"""The rules, one to a file: each is a pure function from evidence to a finding, with its manual."""

from importlib import import_module

from ampdoctor.record.results import Finding, Kind
from ampdoctor.rules.evidence import Evidence
from ampdoctor.rules.rule import Rule

# Root causes come before their symptoms: a rule sees only the operators that no earlier one has claimed.
_ORDER = (
    "memory.out_of_memory",
    "memory.memory_growth",
    "numbers.stale_casts",
    "numbers.underflow",
    "numbers.scaled_gradients",
    "numbers.overflow",
    "numbers.lost_updates",
    "numbers.precision_loss",
    "numbers.overflow_risk",
    "timers.missing_warmup",
    "timers.missing_sync",
    "speed.wrong_device",
    "speed.not_applied",
    "speed.no_hardware_support",
    "speed.apex_amp",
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
    "memory.cast_copies",
    "memory.fp32_activations",
    "memory.fp32_state",
)
# Beside a proven finding, the costs of an estimate and of a residual rule count this much.
_UNTRIED, _RESIDUAL = 0.5, 0.4
RULES: dict[str, Rule] = {rule.name: rule for rule in (import_module(f"{__name__}.{name}").RULE for name in _ORDER)}


def apply_rules(evidence: Evidence, only: Kind | None = None) -> list[Finding]:
    findings, superseded = [], set[str]()
    for rule in RULES.values():
        claim = None if rule.name in superseded or only not in (None, rule.kind) else rule.check(evidence)
        if claim is not None:
            claim.finding.trials = list(filter(evidence.can_try, claim.finding.trials))
            findings.append(claim.finding)
            superseded.update(claim.supersedes)
            evidence = evidence.after(claim)
    return ranked(findings)


def ranked(findings: list[Finding]) -> list[Finding]:
    """A crash comes first, since it leaves no numbers at all; then wrong numbers, time, and memory."""
    order, speed = list(RULES), [finding for finding in findings if finding.kind == "speed"]
    best = max((finding.proof.speedup or 1.0 for finding in speed if finding.proof), default=1.0)
    # The most that curing a cause could gain counts as shown, unless another's remedy has gained more.
    proven = [finding for finding in speed if finding.proof or (finding.bound or 0.0) > best]

    def rank(finding: Finding) -> tuple[int, float]:
        if finding.severity == "wrong":
            return 0, order.index(finding.rule)
        if finding.doubted:
            return 4, -finding.cost_ms
        if finding.kind == "memory":
            return 3, -(finding.cost_mb or 0.0)
        if finding.sets_pace:
            return 1, 0.0
        cost_ms = max(finding.cost_ms, finding.usual_cost_ms)
        if not any(other is not finding for other in proven):
            return 2, -cost_ms
        weight = (1.0 if finding in proven else _UNTRIED) * (_RESIDUAL if RULES[finding.rule].is_residual else 1.0)
        return 2, -weight * cost_ms

    return sorted(findings, key=rank)
