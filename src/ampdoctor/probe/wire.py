"""Everything that ampdoctor and the probe say to each other.

ampdoctor starts the job with a plan. At each step boundary the probe sends an event, and waits for the next request.
A request holds an order, whose class fixes the type of its reply on both sides. Orders count steps and never seconds,
so that ranks stay together.

The annotations are evaluated, on Python 3.9 too, since `codec` reads them.
"""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, Optional, Protocol, TypeVar, Union

# Both sides come from one installation, unless it is upgraded under a running job or differs between nodes.
VERSION = 1
# Looking at an attention mask waits for the device, which only so many tokens repay in every call.
LONG_ATTENTION = 512
# Masked scores hold minus infinity or a dtype's lowest value.
MASKED = -6e4
# A step's batch is fetched before it begins, and many scripts fetch one more ahead. So this many steps at the start of
# an order may have got their batches during the one before.
STEPS_FETCHED_AHEAD = 2
FEWEST_STEPS = 3  # that can be measured
SEVERAL_THREADS = (
    "The model is called from several threads, and ampdoctor can switch and time only one, so its figures would be "
    "wrong. Make every call from one thread, warm-up included, such as an executor with max_workers=1. Or give one "
    "request's work to ampdoctor.diagnose()."
)

Reply = TypeVar("Reply")
Steps = Generator[None, None, Reply]  # each `yield` lets the script run one step
Site = tuple[str, int]
OptionKind = Literal["flag", "switch", "given switch", "override"]  # the last is Hydra's
Vector = list[Optional[float]]  # None stands for a value that is not finite


@dataclass(frozen=True)
class RemedyUse:
    name: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Setting:
    precision: str = "as-written"
    remedies: list[RemedyUse] = field(default_factory=list)
    in_recipe: bool = False  # it must be safe for a real job, and not only for timing

    @property
    def key(self) -> str:
        return repr(self)


@dataclass(frozen=True)
class Cycle:
    """A step. Its tokens number models and optimizers in order of first use, so they also hold in the next process."""

    level: int  # the highest kind of event in a step
    closers: list[str]  # a step's events of that kind
    members: list[str]  # its model calls
    calls: int
    longest_run: int = 1  # of forward passes that learn, with no backward pass between them
    passes: int = 1  # backward


@dataclass(frozen=True)
class Conditions:
    """What both runs of a twin pair share. A control run differs from its reference in `nudge` alone."""

    steps: int  # after these the weights and other state are compared
    curve_steps: int = 0  # the losses are followed this far
    steady: bool = False  # dropout is off, since other kernels draw other masks
    autotunes: bool = True  # if the script asks cuDNN to, which can take longer than all the steps
    hold: bool = False  # every step starts from the first weights
    epoch_batches: Optional[int] = None  # loaders end after so many batches, so that the run meets an epoch's end
    batches: Optional[str] = None  # a folder through which all runs get the first one's batches
    nudge: float = 0.0  # relative noise on the first weights; the run also draws other numbers after `steps`
    skipped: Optional[str] = None  # an x for each step whose update is left out, as another run's GradScaler did
    widens: bool = False  # weights in half precision become fp32 for good, since copies of them cannot be traced
    recasts_all: bool = False  # where half weights get another dtype, so does the code around the model


@dataclass(frozen=True)
class Measuring:
    cycle: Optional[Cycle] = None  # the step, where an earlier process has found it
    any_module: bool = False  # modules without weights count as models
    repeat_generate: bool = (
        False  # the script calls it too rarely to be timed, so its first call is made again and again
    )
    lowest_level: int = 0  # cycles below it are a prelude
    setting: Optional[Setting] = None  # one that has to act from the script's start
    twin: Optional[Conditions] = None
    follows_memory: bool = False  # from the script's start, since it runs out
    follows_values: bool = False  # from the script's start, since it stops before its step is found
    framework: Optional[str] = None  # the one whose step it is, where an earlier process has found that
    by_library: bool = False  # the precision is set by a library on top of it
    thread: Optional[str] = None  # the one that trains, where another calls a model before it
    longest_pause_s: Optional[float] = None


@dataclass(frozen=True)
class Guarding:
    protection: str
    network: bool
    scratch: str


@dataclass(frozen=True)
class MeasuringPlan:
    measuring: Measuring
    guarding: Guarding
    socket: str
    folder: str
    unset: list[str]
    sources: dict[str, str]  # by real path: the text to run in place of a file


@dataclass(frozen=True)
class RecipePlan:
    setting: Setting
    unset: list[str] = field(default_factory=list)
    device_kind: str = ""  # of the device that it was tuned on
    device_name: str = ""
    unapplied_mark: Optional[str] = None  # a file to remove once the recipe is in force
    framework: str = "torch"
    thread: Optional[str] = None


@dataclass(frozen=True)
class WatchPlan:
    folder: str  # made only when there is something to save
    unapplied_mark: Optional[str] = None


Plan = Union[MeasuringPlan, RecipePlan, WatchPlan]


@dataclass(frozen=True)
class Device:
    kind: str
    name: str
    capability: Optional[tuple[int, int]] = None
    processors: Optional[int] = None
    memory_mb: Optional[float] = None
    features: Optional[list[str]] = None
    uuid: Optional[str] = None  # of an NVIDIA GPU. It stays out of records


@dataclass(frozen=True)
class Environment:
    device: Device
    cpu: Device
    gpu_available: bool
    system: str
    versions: dict[str, str]
    settings: dict[str, bool]
    variables: dict[str, str]


@dataclass(frozen=True)
class ModelCall:
    site: Site
    callee: Optional[str]
    name_at_loop: Optional[str] = None
    is_torchs: bool = False
    sets_autocast: bool = False
    returns_fp32: bool = False


@dataclass(frozen=True)
class Optimizer:
    name: str
    fused: bool
    groups: int = 1
    distinct_groups: int = 1
    made_at: Optional[Site] = None


@dataclass(frozen=True)
class Loader:
    workers: int
    site: Optional[Site]
    made_at: Optional[Site]
    batch_size: Optional[int]
    on_host: bool = False


@dataclass(frozen=True)
class Option:
    """One of the script's own, with the value that it has in this run."""

    kind: OptionKind
    name: str
    value: str
    choices: list[str]


@dataclass(frozen=True)
class Script:
    """The record's `Script` says what each field means."""

    site: Optional[Site] = None
    models: list[str] = field(default_factory=list)
    variable: Optional[str] = None
    parameters: int = 0
    trains: bool = False
    gradients_off: bool = False
    optimizers: list[Optimizer] = field(default_factory=list)
    scaler: bool = False
    autocast: list[tuple[str, str, Optional[Site]]] = field(default_factory=list)
    turns_autocast_off: bool = False
    loader: Optional[Loader] = None
    framework: Optional[str] = None
    apex: bool = False
    opt_level: Optional[str] = None
    compiled: bool = False
    parallel: list[str] = field(default_factory=list)
    ranks: int = 1
    manual_steps: bool = False
    sets_variables: dict[str, Site] = field(default_factory=dict)
    other_calls: int = 0
    job_steps: Optional[int] = None
    queue: Optional[Site] = None
    takes_gradients: bool = False
    thread: Optional[str] = None
    scaler_remade_at: Optional[Site] = None
    stale_casts_at: Optional[Site] = None
    prompts: Optional[int] = None
    casts_at: list[Site] = field(default_factory=list)
    promoted_at: list[Site] = field(default_factory=list)
    mask_makers: list[str] = field(default_factory=list)
    calls: list[ModelCall] = field(default_factory=list)
    loop_site: Optional[Site] = None
    queued: bool = False


@dataclass(frozen=True)
class Observation:
    environment: Environment
    script: Script
    cycle: Optional[Cycle]
    unavailable: dict[str, str]  # by precision: why this build cannot run it
    options: list[Option] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # the user's, that lead to the step
    framework: Optional[str] = None
    restarts: bool = False  # a precision can be set only from the script's start
    by_library: bool = False
    early_pause_s: float = 0.0  # for validation or sampling, before the step was found


@dataclass(frozen=True)
class ShapeCounts:
    """Of the steps' input shapes in this process."""

    steps: int = 0
    distinct: int = 0
    once: int = 0
    twice: int = 0
    usual_length: int = 0  # nine in ten of the first inputs that are matrices have rows of at most this length


@dataclass(frozen=True)
class BlockResult:
    seconds: float
    loader_seconds: float = 0.0
    peak_bytes: int = 0
    bytes_in_use: tuple[int, int] = (0, 0)  # before and after
    new_shapes: int = 0
    disturbed: bool = False  # the script did something that is no part of a step
    # Validation, rollouts and saving since the block before: for each its step and its seconds.
    pauses: list[tuple[int, float]] = field(default_factory=list)
    cold_shapes: int = 0  # new to this setting
    shapes: ShapeCounts = ShapeCounts()
    tokens: int = 0  # that `generate` made
    input_values: int = 0  # in the tensors that the steps' first model calls were given
    queued: tuple[Optional[int], Optional[int]] = (None, None)  # batches that loader workers held ready
    skipped: int = 0  # updates, for an overflow
    profiling: bool = False  # the script's own profiler is on
    weights_finite: bool = True
    broken_losses: int = 0  # not finite, under a loss scale
    passed_over: int = 0  # batches from which no update followed
    problem: Optional[str] = None  # why some part of the setting is not in force
    edit_obstacles: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Trace:
    path: str
    interrupted: bool  # by an epoch's end or by validation
    new_shapes: int
    compiling_s: float = 0.0


@dataclass(frozen=True)
class Place:
    file: Optional[str] = None
    line: Optional[int] = None
    module: Optional[str] = None
    op: Optional[str] = None


@dataclass(frozen=True)
class Island:
    """The record's `numbers` says what this and the next classes mean."""

    lines: list[Site]
    modules: list[str]
    first: Place
    error: Optional[float]
    error_left: float
    half_names: list[list[str]] = field(default_factory=list)
    in_library: bool = False


@dataclass(frozen=True)
class Overflow:
    place: Place
    largest_input: Optional[float] = None
    dtype: Optional[str] = None
    backward: bool = False
    step: Optional[int] = None
    island: Optional[Island] = None
    at_zero: bool = False
    derivative_of: Optional[str] = None
    leading_lines: list[Site] = field(default_factory=list)
    leading_modules: list[str] = field(default_factory=list)
    in_statistics: bool = False


@dataclass(frozen=True)
class Range:
    place: Place
    dtype: str
    largest: float


@dataclass(frozen=True)
class Rounding:
    place: Place
    share: float


@dataclass(frozen=True)
class Inspection:
    step: int
    ranges: list[Range] = field(default_factory=list)
    overflow: Optional[Overflow] = None
    errors: list[tuple[str, float]] = field(default_factory=list)
    flushed: Optional[Rounding] = None
    lost_average: Optional[Rounding] = None
    scaled_edit: list[Place] = field(default_factory=list)
    loss_scale: Optional[float] = None
    flushed_eps: Optional[float] = None
    island: Optional[Island] = None
    half_lines: list[Site] = field(default_factory=list)
    unmoved: Optional[float] = None
    scaled_update: Optional[Place] = None
    unscaled_backward: Optional[Place] = None
    stale_casts: bool = False


@dataclass(frozen=True)
class Finiteness:
    finite: bool
    first: Optional[Overflow] = None
    skipped: int = 0
    passed_over_in: Optional[int] = None  # the first step with a batch from which no update followed


@dataclass(frozen=True)
class Held:
    row: str
    dtype: str
    place: Place
    mb: float


@dataclass(frozen=True)
class MemoryUse:
    peak_mb: float
    rows: dict[str, float]
    held: list[Held]
    curve: list[float]
    failed_at: Optional[Place] = None


@dataclass(frozen=True)
class Memory:
    use: Optional[MemoryUse]  # None where it cannot be followed


@dataclass(frozen=True)
class Holder:
    name: str
    file: str
    keeps_graph: bool


@dataclass(frozen=True)
class Holders:
    growing: list[Holder]
    queue_grows: bool = False  # the script runs ever further ahead of the framework's engine


@dataclass(frozen=True)
class Obstacles:
    """By remedy: why this job cannot have it, and why it cannot have its source edit."""

    to_remedies: dict[str, str] = field(default_factory=dict)
    to_edits: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sites:
    by_layer: dict[str, Site]


@dataclass
class Answer:
    """Of one call of `generate`."""

    scores: list[Vector] = field(default_factory=list)  # for each new token
    read: list[int] = field(default_factory=list)  # a hash of the tokens before each
    texts: list[list[int]] = field(default_factory=list)


@dataclass
class TwinStep:
    batches: list[Vector] = field(default_factory=list)
    inputs: list[Vector] = field(default_factory=list)
    outputs: list[Vector] = field(default_factory=list)
    losses: Vector = field(default_factory=list)
    skipped: bool = False
    hides_inputs: bool = False  # its model calls were inside a remedy's graph
    labels: list[Vector] = field(default_factory=list)  # outputs that name something, such as a class or a token
    sizes: list[int] = field(default_factory=list)  # of the outputs and labels, which are only samples
    answers: list[Answer] = field(default_factory=list)
    read: int = 0  # a hash of the inputs that name something


@dataclass
class Movement:
    moved: Vector
    learns: bool
    dtype: str
    is_gradient: bool = False  # which stands for the updates of a run that moved no weight
    gradients: Vector = field(default_factory=list)  # their sum, where the weights were held
    size: int = 0


@dataclass(frozen=True)
class TwinSteps:
    steps: list[TwinStep]
    tensors: dict[str, Movement]
    epochs: int
    problem: Optional[str]


@dataclass(frozen=True)
class Done:
    pass


class Probe(Protocol):
    """What carries orders out."""

    def observe(self, order: "Observe") -> Steps[Observation]: ...

    def time_block(self, order: "TimeBlock") -> Steps[BlockResult]: ...

    def profile(self, order: "Profile") -> Steps[Trace]: ...

    def check_finite(self, order: "CheckFinite") -> Steps[Finiteness]: ...

    def inspect(self, order: "Inspect") -> Steps[Inspection]: ...
    def measure_memory(self, order: "MeasureMemory") -> Steps[Memory]: ...
    def find_holders(self, order: "FindHolders") -> Steps[Holders]: ...

    def find_obstacles(self, order: "FindObstacles") -> Steps[Obstacles]: ...

    def locate(self, order: "Locate") -> Steps[Sites]: ...

    def follow_twin(self, order: "FollowTwin") -> Steps[TwinSteps]: ...

    def forget(self, order: "Forget") -> Steps[Done]: ...

    def stop(self, order: "Stop") -> Steps[Done]: ...


class Order(Generic[Reply]):
    reply: ClassVar[type]
    round: Optional[int] = None  # consecutive orders with the same number get the same batches

    @property
    def length(self) -> int:
        """The steps that it takes."""
        return 0

    def carry_out(self, probe: Probe) -> Steps[Reply]:
        raise NotImplementedError


@dataclass(frozen=True)
class Observe(Order[Observation]):
    """Let the script run, and tell what it does."""

    steps: int
    reply = Observation

    @property
    def length(self) -> int:
        return self.steps

    def carry_out(self, probe: Probe) -> Steps[Observation]:
        return probe.observe(self)


@dataclass(frozen=True)
class TimeBlock(Order[BlockResult]):
    steps: int
    settle: int = 0  # untimed steps before them
    round: Optional[int] = None
    reply = BlockResult

    @property
    def length(self) -> int:
        return self.settle + self.steps

    def carry_out(self, probe: Probe) -> Steps[BlockResult]:
        return probe.time_block(self)


@dataclass(frozen=True)
class Profile(Order[Trace]):
    steps: int
    settle: int = 0
    round: Optional[int] = None
    reply = Trace

    @property
    def length(self) -> int:
        return self.settle + self.steps

    def carry_out(self, probe: Probe) -> Steps[Trace]:
        return probe.profile(self)


@dataclass(frozen=True)
class CheckFinite(Order[Finiteness]):
    deep: bool = False  # repeat a model call whose output is not finite, to find the operator
    steps: int = 1
    reply = Finiteness

    @property
    def length(self) -> int:
        return self.steps

    def carry_out(self, probe: Probe) -> Steps[Finiteness]:
        return probe.check_finite(self)


@dataclass(frozen=True)
class Inspect(Order[Inspection]):
    """Look at the values of every operator in one step."""

    errors: bool = False  # also repeat the model's call in fp32, and compare each layer
    deep: bool = False  # also look for values that flush to zero, and for an fp32 island
    derivatives: bool = False  # also look for one that spoils the gradients of a finite loss
    reply = Inspection

    @property
    def length(self) -> int:
        return 1

    def carry_out(self, probe: Probe) -> Steps[Inspection]:
        return probe.inspect(self)


@dataclass(frozen=True)
class MeasureMemory(Order[Memory]):
    """Follow every tensor of one step."""

    settle: int = 0
    round: Optional[int] = None
    reply = Memory

    @property
    def length(self) -> int:
        return self.settle + 1

    def carry_out(self, probe: Probe) -> Steps[Memory]:
        return probe.measure_memory(self)


@dataclass(frozen=True)
class FindHolders(Order[Holders]):
    """Find the script's variables that keep a little more alive after every step."""

    reply = Holders

    @property
    def length(self) -> int:
        return 2

    def carry_out(self, probe: Probe) -> Steps[Holders]:
        return probe.find_holders(self)


@dataclass(frozen=True)
class FindObstacles(Order[Obstacles]):
    """Apply these remedies' preconditions to the job as it is."""

    remedies: list[str]
    reply = Obstacles

    def carry_out(self, probe: Probe) -> Steps[Obstacles]:
        return probe.find_obstacles(self)


@dataclass(frozen=True)
class Locate(Order[Sites]):
    """Tell the lines that made the layers with these paths."""

    layers: list[str]
    reply = Sites

    def carry_out(self, probe: Probe) -> Steps[Sites]:
        return probe.locate(self)


@dataclass(frozen=True)
class FollowTwin(Order[TwinSteps]):
    steps: int
    detailed: bool  # report more than the losses
    tensors: bool  # report how the state has moved
    other_draws: bool  # go on with other random numbers
    skipped: Optional[str] = None  # as in `Conditions`; the run starts before the other one has shown it
    reply = TwinSteps

    @property
    def length(self) -> int:
        return self.steps

    def carry_out(self, probe: Probe) -> Steps[TwinSteps]:
        return probe.follow_twin(self)


@dataclass(frozen=True)
class Forget(Order[Done]):
    """Free the graphs and compiled code of every other setting."""

    kept: list[Setting]
    reply = Done

    def carry_out(self, probe: Probe) -> Steps[Done]:
        return probe.forget(self)


@dataclass(frozen=True)
class Stop(Order[Done]):
    """ampdoctor is about to end the job."""

    reply = Done

    def carry_out(self, probe: Probe) -> Steps[Done]:
        return probe.stop(self)


@dataclass(frozen=True)
class Request:
    order: Order[Any]
    setting: Optional[Setting] = None  # to switch to first; until one is given, the script's own timers are watched


@dataclass
class Reading:
    """A reading of a clock by the script, or with line 0 the start of a model call."""

    file: str
    line: int
    time: float
    watched: bool = True  # the script was running as written
    calls: int = 0
    work: int = 0
    paused: float = 0.0
    done: Optional[float] = None  # when the device had finished all that was queued
    unsynced: bool = False
    on_device: bool = False  # an event on the device, which times the device itself

    @property
    def true_time(self) -> float:
        return (self.time if self.done is None else self.done) - self.paused

    @property
    def shown_time(self) -> float:
        return self.true_time if self.on_device else self.time - self.paused


@dataclass(frozen=True)
class Phase:
    """A stretch of the script in one precision."""

    first_call: int
    tf32: tuple[bool, bool]
    models: list[tuple[Optional[str], Optional[str], Optional[str]]]


@dataclass(frozen=True)
class Progress:
    step: int = 0
    phases: list[Phase] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)  # since the last event
    changed_at: Optional[int] = None  # from this step on, a step holds another optimizer or number of backward passes


@dataclass(frozen=True)
class Replied:
    replies: list[Any]  # for each rank, of the order's type
    progress: Progress
    several_nodes: bool = False


@dataclass(frozen=True)
class LongPause:
    """The script has been in calls that are no part of the step for as long as ampdoctor waits."""

    step: int


@dataclass(frozen=True)
class Outgrown:
    """What was taken for the step has turned out to be only a prelude to training."""

    level: int
    thread: Optional[str] = None  # the one that trains, if it is another


@dataclass(frozen=True)
class Raised:
    """A model call failed. The script may catch that and go on, which would look like a hang."""

    error: str


@dataclass(frozen=True)
class Unmeasurable:
    reason: str


@dataclass(frozen=True)
class Follows:
    """This node is one of several, and another one leads."""


@dataclass(frozen=True)
class Finished:
    """The node that leads is done."""


Event = Union[Replied, LongPause, Outgrown, Raised, Unmeasurable, Follows, Finished]


@dataclass
class Status:
    """How far a process got. It is kept in a file, and so outlives a crash."""

    python: str = ""
    framework: Optional[str] = None  # once the script has imported one
    calls: int = 0
    calls_elsewhere: int = 0  # of the same models, in other threads
    generates: bool = False
    cycle: Optional[Cycle] = None  # the best guess
    progress: Progress = field(default_factory=Progress)
    error: Optional[str] = None
    causes: str = ""  # the errors behind `error`, a line each
    failed_at: float = 0.0
    overflow: Optional[Overflow] = None  # of a script that exits on it
    is_in_mid_step: bool = False  # a forward pass of the step has had no backward pass
    memory: Optional[MemoryUse] = None  # with `follows_memory`
    observed: Optional[Observation] = None  # likewise, and with `follows_values`
