"""The work runs on the CPU while a GPU idles.

Timings taken this way say nothing about half precision on the GPU.

**Evidence.** The model's weights are on the CPU, and torch or the driver sees a GPU. Live runs only.

**Remedy.** Move the model and its inputs to the GPU; or install a CUDA build of torch, if this one has none.

**False alarms.** A job that is meant for the CPU. Run it with `CUDA_VISIBLE_DEVICES=` to have it judged as one.
"""

from ampdoctor.record.results import Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence, place_of, places_of
from ampdoctor.rules.rule import Rule


def check(evidence: Evidence) -> Claim | None:
    environment, device = evidence.environment, evidence.device
    hidden = environment.variables.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if evidence.script is None or device is None or device.kind != "cpu" or hidden:
        return None
    if not environment.gpu_available and environment.gpu is None:
        return None
    operators = evidence.operators()
    name = environment.gpu.name if environment.gpu else "GPU"
    if environment.gpu_available:
        advice, trials = evidence.words.to_gpu, [Trial(use("keep-on-gpu")), Trial(use("move-to-gpu"))]
    else:
        has_cuda = "cuda" in environment.versions
        advice, trials = evidence.words.cannot_reach_gpu if has_cuda else evidence.words.built_without_gpu, []
    return RULE.claim(
        evidence.profile.step_ms - evidence.profile.ledger.get("waiting for input", 0.0),
        f"The model runs on the CPU, while the {name} in this machine idles.",
        advice,
        operators=operators,
        where=places_of(operators)[:1] or place_of(evidence.script.site),
        trials=trials,
    )


RULE = Rule(
    "wrong-device",
    __doc__,
    check,
    before="y = model(x)",
    after="""\
model.to("cuda")  # once
y = model(x.to("cuda"))
""",
    supersedes=("launch-bound",),
    explains_idle=True,
)
