"""Ranks wait on communication that no computation hides.

Gradients are reduced in fp32 whatever autocast does, so half precision shortens the computation and leaves more of
the exchange exposed.

**Evidence.** Time in NCCL or RCCL kernels, or in gloo calls, during which the device computes nothing. With several
ranks, the one that waits least is examined: the others' time includes waiting for it.

**Remedy.** DDP's `bf16_compress_hook` or `fp16_compress_hook`; FSDP's `reduce_dtype`; larger batches or gradient
accumulation under `no_sync()`.

**False alarms.** In the trace of a single rank, waiting for a slower peer looks the same. Pass the whole folder.
"""

from ampdoctor.record.profile import Place
from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import main_kernels, ms


def check(evidence: Evidence) -> Claim | None:
    profile, script = evidence.profile, evidence.script
    cost = profile.ledger.get("communication", 0.0)
    if not evidence.matters(cost):
        return None
    operators = evidence.operators("communication")
    kernels = main_kernels(operators)
    facts = [f"Kernels: {kernels}."] if kernels else []
    if not profile.has_clock:
        facts.append("A summary does not show how much of this overlaps with computation, so it is an upper bound.")
    if script is None:
        facts.append("A rank's communication time includes its wait for slower ranks.")
    if script and script.is_sharded:
        advice = evidence.words.reduce_sharded_in_half
    elif script is None and not any(word in kernels.lower() for word in ("allreduce", "all_reduce")) and kernels:
        advice = "Send half-precision tensors, overlap the exchange with computation, or give each rank more work."
    else:
        compress = evidence.words.compress_gradients("fp16" if evidence.dtype == "fp16" else "bf16")
        advice = f"{compress}, or give each rank more work between reductions."
    return RULE.claim(
        cost,
        f"{ms(cost)} of each step is communication that no computation hides.",
        advice,
        operators=operators,
        where=None if operators else place_of(script.site if script else None) or [Place(op="gloo")],
        evidence=facts,
    )


RULE = Rule(
    "communication-bound",
    __doc__,
    check,
    before="model = DistributedDataParallel(model)",
    after="""\
model = DistributedDataParallel(model)
model.register_comm_hook(None, default_hooks.bf16_compress_hook)
""",
)
