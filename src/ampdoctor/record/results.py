"""Measurements and findings. docs/formats.md says which keys are fixed."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ampdoctor.record.memory import MemoryUse
from ampdoctor.record.numbers import Check, Overflow
from ampdoctor.record.profile import Operator, Place, Profile
from ampdoctor.record.script import NewShapes, Site
from ampdoctor.record.setting import Change, Setting, SourceEdit

Kind = Literal["numbers", "memory", "speed"]
Fate = Literal["kept", "dropped", "rejected", "failed", "open"]
Verdict = Literal["faster", "slower", "same", "undecided"]
OUT_OF_MEMORY = "out of memory"  # a variant's error
# Checked when a record is read, since ratios and logarithms are taken of it.
_StepMs = Annotated[float, Meta(gt=1e-30, lt=1e30)]


class Block(Struct, omit_defaults=True):
    """Consecutive steps, timed together. Blocks of one launch and round ran next to each other."""

    launch: int
    round: int
    steps: Annotated[int, Meta(gt=0, lt=2**53)]
    step_ms: _StepMs
    loader_ms: float = 0.0  # per step
    peak_memory_mb: float = 0.0
    growth_mb: float = 0.0  # per step
    skipped: int = 0
    new_shapes: int = 0
    rank_loader_ms: list[float] = []
    paced: bool = False  # by loader workers that could not keep up
    loads_itself: bool = False  # with no workers and no wait for the device, so as fast in any setting
    steady_ms: float | None = None  # where shapes vary: without the share of new shapes that `step_ms` holds
    broken_losses: int = 0  # not finite, under a loss scale, which skips their updates
    passed_over: int = 0  # batches from which no update followed


def shapes_vary(blocks: Sequence[Block]) -> bool:
    """An epoch's last, short batch does not count."""
    is_frequent = sum(block.new_shapes for block in blocks) > max(1, sum(block.steps for block in blocks) / 100)
    return is_frequent or any(block.steady_ms for block in blocks)


def keeps_skipping(blocks: Sequence[Block]) -> bool:
    """A GradScaler skips an update now and then in any job."""
    steps = sum(block.steps for block in blocks)
    return steps >= 8 and sum(block.skipped for block in blocks) > steps / 2


class Comparison(Struct):
    verdict: Verdict
    speedup: float
    interval: tuple[float, float] | None


class Variant(Struct, omit_defaults=True):
    name: str
    step_ms: _StepMs | None = None
    interval_ms: tuple[_StepMs, _StepMs] | None = None
    peak_memory_mb: float | None = None
    error: str | None = None
    same_as: str | None = None  # the variant whose measurements these are, since both run the same way
    versus_fp32: Comparison | None = None
    ran_in: str | None = None  # the dtype of most matmul and convolution time, from the executed operators
    warm_up_ms: float | None = None  # what its first steps took beyond steady ones
    finite: bool = True
    overflow: Overflow | None = None
    blocks: list[Block] = []
    profile: Profile | None = None
    unsupported: bool = False  # the device has no such precision, so reports leave it out
    new_shapes: NewShapes | None = None
    memory: MemoryUse | None = None

    @property
    def is_slower_than_fp32(self) -> bool:
        return self.versus_fp32 is not None and self.versus_fp32.verdict == "slower"


class Proof(Struct):
    speedup: float | None  # None where the cure's own time says nothing, or the script as written cannot run
    interval: tuple[float, float] | None = None
    step_ms: float | None = None
    change: Change | None = None
    summary: str = ""
    check: Check | None = None  # the twin run of a source edit, or of a cure for wrong numbers
    peak_mb: float | None = None
    outside_ratio: float | None = None  # the time outside the step, against the script's as written


class Rewrite(Struct, omit_defaults=True):
    """A source edit that has yet to be drafted."""

    name: str
    sites: list[Site] = []
    layers: list[str] = []  # whose constructors are to be edited
    callees: list[str] = []  # the functions that its sites call
    variables: list[list[str]] = []  # for each site, those that hold a half tensor
    device: str = "cuda"
    dimensions: int | None = None  # of the tensors at its sites


class Trial(Struct, omit_defaults=True):
    """A remedy to try. One that is `decisive` removes the whole cause, so that no gain refutes the finding."""

    change: Change
    decisive: bool = False
    unrelated_ms: float = 0.0  # what it may save even if the finding is wrong
    advice: str | None = None  # names this very change, and becomes the finding's once it is proven
    label: str | None = None  # what to call the change, where its own name would mislead
    is_bound: bool = False  # it shows what removing the cause would gain, and is no change to make
    is_partial: bool = False  # it removes so little of the cause that no gain says nothing against the finding
    rewrite: Rewrite | None = None  # drafted into `change`


class Finding(Struct):
    rule: str
    cost_ms: float
    where: list[Place]
    proof: Proof | None
    summary: str
    advice: str
    evidence: list[str] = []
    severity: Literal["wrong", "slow"] = "slow"  # wrong: the user's numbers are wrong, or the job will crash
    status: Literal["proven", "untested", "refuted"] = "untested"
    trials: list[Trial] = []
    untested_because: str | None = None
    more_places: int = 0
    operator: Operator | None = None  # the costliest one, from which `repro` makes its script
    doubted: bool = False  # its remedy gained nothing, though that does not refute it
    sets_pace: bool = False  # it runs beside the step, so curing anything else first only lengthens the wait
    kind: Kind = "speed"
    cost_mb: float | None = None  # a memory finding's impact
    lost_share: float | None = None  # a numbers finding's impact: how much of the training goes wrong
    needs_proof: bool = False  # it is only a guess until its remedy works
    usual_cost_ms: float = 0.0  # on a device where its remedy pays; it ranks by at least this
    bound: float | None = None  # the measured speed-up without the cause, where no remedy is proven


class Note(Struct):
    topic: str
    text: str


class TraceFile(Struct):
    kernels: int
    kernel_time_us: float
    step_ms: float | None
    path: str
    profile: Profile
    warnings: list[str] = []
    ranks: list["Rank"] = []


class Rank(Struct):
    rank: int
    step_ms: float
    ledger: dict[str, float]


class OperatorChange(Struct):
    """One operator in two profiles."""

    op: str
    kind: str
    backward: bool
    module: str | None
    shapes: list[list[int]]
    baseline_ms: float
    ms: float
    baseline_kernel: str | None
    kernel: str | None


class Ceiling(Struct):
    """The most that half precision alone could give this step."""

    speedup: float
    step_ms: float
    heavy_share: float


class Ingredient(Struct):
    summary: str
    change: Change
    speedup: float | None  # its part of the whole gain; None if it is there for correctness
    start_up_s: float


class Candidate(Struct, omit_defaults=True):
    summary: str
    outcome: str
    step_ms: float | None = None
    fate: Fate | None = None


class Curve(Struct):
    steps: int
    fp32: list[float | None]
    recipe: list[float | None]
    largest_gap: float | None  # between the smoothed curves, as a share of the range that fp32 covers
    follows: bool
    chance_gap: float | None = None  # the same for fp32 with other random draws, taken when the recipe does not follow

    @property
    def strays(self) -> bool:
        """By clearly more than chance moves fp32's own curve."""
        return not self.follows and (self.largest_gap is None or self.largest_gap > 2 * (self.chance_gap or 0.0))


class Usage(Struct):
    """A recipe's matmuls and convolutions over its whole step, beside the device's peak."""

    tflops: float
    peak_tflops: float
    peak_in: str
    ledger: dict[str, float] = {}


class Tuning(Struct):
    speedup: float | None  # None, with `as_written_ms`, where the script as written runs out of memory
    path: str | None
    setting: Setting
    step_ms: float
    as_written_ms: float | None
    interval: tuple[float, float] | None = None
    ingredients: list[Ingredient] = []
    start_up_s: float = 0.0
    pays_back_after_steps: int = 0
    check: Check | None = None
    curve: Curve | None = None
    patch: str | None = None
    allowed: list[str] = []  # changes of results that the user allowed, and the recipe makes
    peak_mb: float | None = None  # where it had to fit
    usage: Usage | None = None
    outside_ratio: float | None = None  # as a proof's


class Edited(Struct):
    """Source edits that `tune` found to gain on top of its recipe, or of the script as written."""

    edits: list[SourceEdit]
    step_ms: float
    speedup: float  # over the script as written
