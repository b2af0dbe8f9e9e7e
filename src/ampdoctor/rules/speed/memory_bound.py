"""Little of the step is work that half precision speeds up.

Tensor Cores speed up matmuls and convolutions. Elementwise operators and norms at best move half the bytes, and the
optimizer stays in fp32.

**Evidence.** Over half of the step is in such kernels, after the other findings have taken theirs, and half precision
gains less than 1.5x where a baseline shows it. The cost is half of that time, which is what fusing typically saves.

**Remedy.** `torch.compile` fuses these kernels; a fused optimizer does the same for the update.

**False alarms.** Kernels that are fused already. The rule is silent for a compiled model.
"""

from ampdoctor.record.profile import HEAVY
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence, total_ms
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import ms
from ampdoctor.traces.kernels import classify
from ampdoctor.traces.operators import is_tiny

# Half precision that gains this much has not been held back.
_GOOD_GAIN = 1.5
_SMALLEST_SHARE = 0.5


def check(evidence: Evidence) -> Claim | None:
    profile, baseline, script, words = evidence.profile, evidence.baseline, evidence.script, evidence.words
    if not (profile.on_gpu or profile.has_clock) and "shapes" in profile.missing:
        return None  # such a table of operators cannot tell their data's time from their dispatch
    operators = [
        operator
        for operator in evidence.operators("other", "norm", "softmax", "optimizer")
        if all(classify(kernel).kind and not kernel.startswith(("Mem", "triton_")) for kernel in operator.kernels)
        and (profile.on_gpu or not is_tiny(operator))
    ]
    comparable = baseline is not None and bool(baseline.steps) == bool(profile.steps)
    gains = comparable and baseline is not None and baseline.step_ms > _GOOD_GAIN * profile.step_ms
    updates = total_ms(operator for operator in operators if operator.kind == "optimizer")
    mostly_updates = updates > total_ms(operators) / 2
    fusable = not profile.marks.get("compiled_regions") if words.has_compiler else mostly_updates and script is None
    if gains or not fusable or total_ms(operators) <= _SMALLEST_SHARE * profile.step_ms or not profile.time_in(*HEAVY):
        return None
    advice = f"Fuse those kernels with {words.compiled()}."
    if mostly_updates:
        fuses = (script is None and words.has_compiler) or words.can_fuse_update
        advice = f"Use {words.fused_optimizer()}." if fuses else "Use a larger batch, so that fewer updates are needed."
    return RULE.claim(
        total_ms(operators) / 2,
        f"Only {profile.time_in(*HEAVY) / profile.step_ms:.0%} of the step is matmuls and convolutions. "
        "Most of it moves memory, where half precision gains little.",
        advice,
        operators=operators,
        evidence=[
            f"Elementwise, norm and optimizer kernels take {ms(total_ms(operators))}; fusing saves an estimated half."
        ],
        trials=[Trial(use("fused-optimizer"))] if mostly_updates and words.can_fuse_update else [],
    )


RULE = Rule(
    "memory-bound",
    __doc__,
    check,
    before="y = model(x)",
    after="""\
model = torch.compile(model)  # once
y = model(x)
""",
    is_residual=True,
)
