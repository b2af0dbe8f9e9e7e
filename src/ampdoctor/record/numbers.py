"""What a live run saw of the script's values, and how its training compares with fp32's."""

from msgspec import Struct

from ampdoctor.record.profile import Place
from ampdoctor.record.script import Site

LIMITS = {"fp16": 65504.0, "bf16": 3.39e38}

# What a twin run compares.
UPDATES, STATE, LOSSES, OUTPUTS, CURVE = "weight updates", "other state", "losses", "outputs", "loss curve"
GRADIENTS = "gradients"
# A sound model's output in half precision is off by under 2% of its spread.
_SPOILT = 0.1


class Check(Struct, omit_defaults=True):
    """What twin runs showed. Each entry of `errors` is a relative difference, and its bound."""

    passed: bool
    errors: dict[str, tuple[float | None, float]] = {}
    reason: str | None = None
    steps: int = 0  # 0 in a record from before twin runs, where `errors` are of single passes against fp32
    curve_steps: int = 0
    equal: list[str] = []  # what had to be equal, and was
    not_checked: dict[str, str] = {}  # with the reason
    against: str = "the script as written"
    finite_steps: int = 0  # where a cure was only followed
    other_answers: tuple[int, int] | None = None  # how many generated texts differ, and of how many


class Island(Struct, omit_defaults=True):
    """The smallest part of a model whose running in fp32 cured one call."""

    lines: list[Site]
    modules: list[str]
    first: Place  # its first operator in half precision
    error: float | None  # of the layer that is furthest from fp32; None for an overflow
    error_left: float
    half_names: list[list[str]] = []  # for each line, the variables that hold a half tensor
    in_library: bool = False


class Overflow(Struct, omit_defaults=True):
    """The first value that is not finite. Its place has an operator where that was found."""

    place: Place
    kind: str | None = None  # the module's class, in a record that names no operator
    largest_input: float | None = None
    dtype: str | None = None
    backward: bool = False
    step: int | None = None  # of a run from the script's start
    island: Island | None = None
    at_zero: bool = False  # it divides by a zero, or takes the logarithm of one
    derivative_of: str | None = None  # the forward operator, where the loss was finite and its gradients were not
    leading_lines: list[Site] = []  # its own, and those that compute its input
    leading_modules: list[str] = []  # likewise, of torch's own layers
    in_statistics: bool = False  # a norm's running variance, and not its result
    passed_over: bool = False  # the script goes on to its next batch with no update


class Range(Struct):
    place: Place
    dtype: str
    largest: float

    @property
    def headroom(self) -> float:
        return LIMITS[self.dtype] / max(self.largest, 1e-30)


class Rounding(Struct):
    place: Place
    share: float  # that is lost


class Inspection(Struct, omit_defaults=True):
    """Of one step."""

    step: int
    ranges: list[Range] = []  # of the forward operators in half precision
    overflow: Overflow | None = None
    errors: list[tuple[str, float]] = []  # of each layer's output against fp32, relative to its spread
    flushed: Rounding | None = None  # the first result that is too small for fp16
    lost_average: Rounding | None = None
    scaled_edit: list[Place] = []  # the first write to gradients that are still scaled, and its callers
    loss_scale: float | None = None
    flushed_eps: float | None = None
    island: Island | None = None
    half_lines: list[Site] = []  # outside the model, that compute the loss in half precision
    unmoved: float | None = None  # the share of the half-precision weights that the update left as they were
    scaled_update: Place | None = None  # an optimizer's step on gradients that are still scaled
    unscaled_backward: Place | None = None  # of a loss that the script's GradScaler has not scaled
    stale_casts: bool = False  # in this process's first steps

    @property
    def nearest_limit(self) -> Range | None:
        return min(self.ranges, key=lambda each: each.headroom, default=None)

    @property
    def leaves_fp16(self) -> bool:
        """Whether a forward operator made an infinity of finite values. A loss scale does so in the backward pass."""
        first = self.overflow
        return bool(first and first.dtype == "fp16" and first.largest_input and not (first.backward or first.at_zero))

    @property
    def last_error(self) -> float:
        return self.errors[-1][1] if self.errors else 0.0

    @property
    def is_spoilt(self) -> bool:
        return self.last_error > _SPOILT


class Trend(Struct):
    """Of the operator that came nearest to its dtype's limit."""

    latest: Range
    points: list[tuple[int, float]]  # its largest value, by step
    reaches_limit_at: int | None


class Numbers(Struct, omit_defaults=True):
    latest: Inspection | None = None  # after all timing
    twin: Check | None = None  # of the script's half precision against fp32
    differs: bool = False  # by more than chance and sound rounding explain
    moved: float | None = None  # how far the weights moved, against fp32's
    early: Inspection | None = None  # near the script's start, where the twin runs differ
    trend: Trend | None = None
    fp32_fails_too: bool = False
    skips_updates: bool = False  # most of those in the twin run
    not_examined_because: str | None = None

    @property
    def stands_still(self) -> bool:
        return self.moved == 0 or self.skips_updates

    @property
    def hidden_overflow(self) -> Overflow | None:
        """An infinity that a later operator makes finite again, in a job that shows some harm."""
        if self.differs and self.early and self.early.leaves_fp16:
            return self.early.overflow
        if self.latest and self.latest.leaves_fp16 and (self.stands_still or self.latest.is_spoilt):
            return self.latest.overflow
        return None
