"""The script gets its half precision from NVIDIA's apex amp, which `torch.amp` has replaced.

At O1 apex wraps each of torch's functions in Python, which costs host time that autocast does not. Its loss scale also
waits for the GPU in every step. NVIDIA took amp out of apex in May 2025.

**Evidence.** The script calls `amp.initialize`. `run` times its own level, the other of O1 and O2, fp32 and autocast,
each in a process of its own. Live runs only.

**Remedy.** `torch.autocast` and a `GradScaler`. `run` drafts that edit and tries it on a copy. It counts as proven if
it is no slower and passes its twin run.

**False alarms.** None is known. O2 can be faster than autocast, since it casts no weights; the report then says so.
"""

from ampdoctor.record.results import Rewrite
from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.rule import Rule, is_no_slower
from ampdoctor.rules.wording import ms

_ADVICE = (
    "Take amp.initialize out. Run the forward pass and the loss under torch.autocast, and use a torch.amp.GradScaler: "
    "scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()."
)


def check(evidence: Evidence) -> Claim | None:
    script, device, native = evidence.script, evidence.device, evidence.variants.get("fp16")
    if script is None or device is None or not script.opt_level:
        return None
    own_ms, native_ms = evidence.profile.step_ms, native.step_ms if native else None
    sites = [site for site in (script.site, *script.casts_at) if site]
    return RULE.claim(
        max(0.0, own_ms - (native_ms or own_ms)),
        f"The script uses apex amp at {script.opt_level}, which torch.amp has replaced.",
        _ADVICE,
        where=[place for site in script.casts_at for place in place_of(site)],
        evidence=[f"A step takes {ms(own_ms)}, and {ms(native_ms)} under autocast in fp16."] if native_ms else [],
        trials=evidence.edit(Rewrite("native-amp", sites, device=device.kind.replace("rocm", "cuda"))),
    )


RULE = Rule(
    "apex-amp",
    __doc__,
    check,
    before="""\
model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
loss = criterion(model(x), y)
with amp.scale_loss(loss, optimizer) as scaled:
    scaled.backward()
optimizer.step()
""",
    after="""\
with torch.autocast("cuda", torch.float16):
    loss = criterion(model(x), y)
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()
""",
    is_cured=is_no_slower,
    shows_edit=True,
)
