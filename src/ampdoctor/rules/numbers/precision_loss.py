"""An operator needs more digits than the dtype has: positions, timestamps, long sums or large offsets.

bf16 cannot tell 8192 from 8220. Autocast also runs a matrix product in half precision when its inputs were cast with
`.float()`.

**Evidence.** In a twin run the updates, or the outputs, differ from fp32's. `run` then repeats one model call with
parts of it in fp32, and bisects for the smallest part that removes three quarters of the largest error of any layer.
If the model is sound, it tries the lines that compute the loss in half precision, and reports them if that cures it.

**Remedy.** That part in fp32: autocast off around it, and `.float()` on its inputs.

**False alarms.** None is known. A difference that no island of four lines or layers removes is only a note.
"""

from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.numbers.common import in_fp32, lines_in_fp32, percent, wrong_numbers
from ampdoctor.rules.rule import Cure, Rule
from ampdoctor.rules.wording import line_of, operator_name


def check(evidence: Evidence) -> Claim | None:
    early, dtype = evidence.numbers.early, evidence.dtype
    if early is None or not evidence.numbers.differs:
        return None
    if island := early.island:
        summary = f"This part needs more digits than {dtype} has, from {operator_name(island.first)} on."
        fact = (
            f"A layer's output is off by {percent(island.error or 0)}, and with that part in fp32 by "
            f"{percent(island.error_left)}."
        )
        where = [island.first, *(place for line in island.lines[1:] for place in place_of(line))]
        return wrong_numbers(RULE, evidence, summary, in_fp32(evidence, island), where, [fact])
    if not early.half_lines:
        return None
    trial = lines_in_fp32(early.half_lines, [], evidence.words.keep_parts_in_fp32(list(map(line_of, early.half_lines))))
    where = [place for line in early.half_lines for place in place_of(line)]
    what = "The loss" if evidence.script and evidence.script.trains else "The code around the model"
    claim = wrong_numbers(RULE, evidence, f"{what} needs more digits than {dtype} has.", [trial], where)
    claim.finding.needs_proof = True
    return claim


RULE = Rule(
    "precision-loss",
    __doc__,
    check,
    before="angles = positions.float()[:, None] @ rates[None, :]",
    after="""\
with torch.autocast("cuda", enabled=False):
    angles = positions.float()[:, None] @ rates[None, :]
""",
    kind="numbers",
    cure=Cure.LEARNS_AS_FP32,
    symptoms=("loss",),
    headline="But its numbers are wrong: one part needs more digits.",
)
