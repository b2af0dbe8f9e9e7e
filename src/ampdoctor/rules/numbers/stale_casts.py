"""One autocast block holds several updates, so the model goes on computing with its old weights.

Autocast casts each weight once, and keeps the copy until its outermost block ends. With the whole loop inside it,
the optimizer updates weights that the model never reads again. The loss stays flat, and there is no error.

**Evidence.** The model is called in one block before and after an update. `run` then puts a weight of its own into the
cache, changes it, and finds that the old value is still used after the next update.

**Remedy.** Keep only the forward pass and the loss inside the block, or turn its cache off.

**False alarms.** None is known.
"""

from ampdoctor.record.results import Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.numbers.common import wrong_numbers
from ampdoctor.rules.rule import Cure, Rule


def check(evidence: Evidence) -> Claim | None:
    if evidence.script is None or evidence.script.stale_casts_at is None:
        return None
    summary = (
        f"This autocast block stays open across updates, so the model keeps using the {evidence.dtype} copies of "
        "the weights that it had when the block began."
    )
    advice = f"{evidence.words.no_cast_cache} Or end the block before the backward pass."
    trials = [Trial(use("no-cast-cache"), advice=advice)]
    return wrong_numbers(RULE, evidence, summary, trials, place_of(evidence.script.stale_casts_at))


RULE = Rule(
    "stale-casts",
    __doc__,
    check,
    before="""\
with torch.autocast("cuda", torch.bfloat16):
    for x, y in loader:
        loss_of(model(x), y).backward()
        optimizer.step()
""",
    after="""\
for x, y in loader:
    with torch.autocast("cuda", torch.bfloat16):
        loss = loss_of(model(x), y)
    loss.backward()
    optimizer.step()
""",
    kind="numbers",
    cure=Cure.LEARNS_AS_FP32,
    symptoms=("loss",),
    supersedes=("precision-loss",),
    headline="But it trains wrongly: the model never sees its updates.",
)
