"""What one profile says about one step, whichever tool recorded it."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

HALF = ("fp16", "bf16")
# The kinds of operator that Tensor Cores speed up.
HEAVY = ("matmul", "convolution", "attention", "rnn")


class Role(StrEnum):
    """What an operator is, in any framework, where a rule needs more than its kind."""

    LINEAR = "linear"  # a product of two plain matrices, as in a linear layer
    LINEAR_WITH_ACTIVATION = "linear with activation"
    IM2COL_CONVOLUTION = "im2col convolution"
    SOFTMAX = "softmax"
    MEAN = "mean"
    BATCH_NORM = "batch norm"
    UNFUSED_ATTENTION = "unfused attention"  # the framework's attention function, on its path without a fused kernel


class Cause(StrEnum):
    """Why the device waits."""

    LOADER = "loader"
    SERIAL_LOADER = "loader without workers"
    PREPARING = "preparing input"
    COMPILING = "compiling"
    ALLOCATING = "allocating"
    PYTHON = "python"  # a line that launches nothing
    SCALAR_READ = "scalar read"
    SHAPE_FROM_DATA = "shape from data"
    COPY = "copy"
    OVERFLOW_CHECK = "overflow check"
    EXPLICIT_SYNC = "explicit synchronisation"


class Place(Struct, frozen=True):
    file: str | None = None
    line: int | None = None
    module: str | None = None
    op: str | None = None


class Device(Struct, omit_defaults=True):
    kind: str  # cuda, rocm, mps or cpu
    name: str = ""
    capability: tuple[int, int] | None = None
    processors: int | None = None
    memory_mb: float | None = None
    features: list[str] | None = None  # CPU flags that bear on half precision; None when not known


class Operator(Struct, omit_defaults=True):
    """Every call of one operator with one signature from one place. Times and counts are per step."""

    name: str
    kind: str
    backward: bool = False
    dtype: str | None = None
    shapes: list[list[int]] = []
    dtypes: list[str] = []
    strides: list[list[int]] = []
    arguments: list[Any] = []
    module: str | None = None
    file: str | None = None
    line: int | None = None
    origin: str | None = None  # for a backward operator, the forward one that it belongs to
    calls: float = 0.0
    launches: float = 0.0
    ms: float = 0.0  # on the device that does the work
    idle_ms: float = 0.0  # the device waited this long for the host to launch these kernels
    stall_ms: float = 0.0  # the device waited while the host was stuck inside this operator
    kernels: dict[str, float] = {}
    inner: list[str] = []  # the operators that it dispatched to
    role: Role | None = None
    call: str | None = None  # the function that the user calls, where its name is another
    is_merged: bool = False  # it also holds the like calls of other modules

    def __post_init__(self) -> None:
        # Rules index strides by the shapes' dimensions, and a file may hold some that do not fit.
        if self.strides and list(map(len, self.strides)) != list(map(len, self.shapes)):
            self.strides = []

    @property
    def place(self) -> Place:
        return Place(self.file, self.line, self.module, self.name)


class Wait(Struct):
    """Time for which the device idled because of one place in the host's code."""

    place: Place
    ms: float
    calls: float = 0.0
    cause: Cause | None = None


class Pace(Struct):
    """The step, leaving out input and stalls, if the host took this share of its time under the profiler."""

    host_share: float
    step_ms: float
    unsynced_ms: float  # with no synchronisation


class Profile(Struct, omit_defaults=True):
    format: str
    on_gpu: bool
    step_ms: float  # the whole recording when `steps` is None
    busy_ms: float
    ledger: dict[str, float]
    operators: list[Operator]
    steps: int | None = None
    has_clock: bool = True  # False for summaries, which do not show idle time
    device: Device | None = None
    inputs: list[Wait] = []
    syncs: list[Wait] = []
    stalls: list[Wait] = []  # compiling, and memory allocation
    host_lines: list[Wait] = []
    marks: dict[str, float] = {}  # per-step counts of tell-tale events
    unknown_share: float = 0.0
    missing: list[str] = []
    paces: list[Pace] = []
    framework: str | None = None  # where the file shows it; xla stands for JAX or TensorFlow
    unlisted_ms: float = 0.0  # of `step_ms`: in the rows that a summary leaves out
    queued: bool = False  # its work runs beside the host's, as on a GPU

    def time_in(self, *kinds: str) -> float:
        return sum(operator.ms for operator in self.operators if operator.kind in kinds)

    def quiet_lines(self) -> list[Wait]:
        """The host's lines that launch nothing."""
        return [line for line in self.host_lines if line.cause is Cause.PYTHON]

    def heavy_time_by_dtype(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for operator in self.operators:
            if operator.kind in HEAVY and operator.dtype:
                totals[operator.dtype] = totals.get(operator.dtype, 0.0) + operator.ms
        return totals

    def main_dtype(self) -> str | None:
        totals = self.heavy_time_by_dtype()
        return max(totals, key=totals.__getitem__) if totals else None
