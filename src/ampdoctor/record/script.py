"""What a live run saw of the script, beyond its profiles."""

from typing import Literal

from msgspec import Struct

from ampdoctor.record.profile import HALF, Place

Site = tuple[str, int]


class ModelCall(Struct, omit_defaults=True):
    site: Site
    callee: str | None  # the model's name there, such as `net` or `self.net`
    name_at_loop: str | None = None  # its name at the script's `loop_site`
    is_torchs: bool = False  # the model's class is one of torch.nn's, such as Sequential
    sets_autocast: bool = False  # the script has turned it on or off around this call
    returns_fp32: bool = False  # a single tensor


class Optimizer(Struct):
    name: str
    fused: bool
    groups: int = 1
    distinct_groups: int = 1  # by their settings
    made_at: Site | None = None


class Loader(Struct):
    workers: int
    site: Site | None
    made_at: Site | None = None
    batch_size: int | None = None
    on_host: bool = False  # it was seen to leave the GPU alone


class Origin(Struct, omit_defaults=True):
    """Where the script takes a setting from."""

    kind: Literal["flag", "switch", "given switch", "override", "key", "loading"]
    name: str  # the flag, Hydra's key, the expression that holds it, or the call that loads the model
    value: str = ""
    site: Site | None = None
    choices: list[str] = []


class NewShapes(Struct):
    """The one-time cost of an input shape."""

    each_ms: float
    expected: int  # distinct shapes, in so many steps
    steps: int
    may_be_far_more: bool = False  # too few have come twice to tell how many there are

    @property
    def step_ms(self) -> float:
        return self.each_ms * self.expected / self.steps


class Phase(Struct):
    """A stretch of the script in one precision."""

    first_call: int
    tf32: tuple[bool, bool]  # matmul, convolution
    # For each model: the dtype of its weights, of the autocast around it, and of an autocast inside it.
    models: list[tuple[str | None, str | None, str | None]]

    @property
    def half(self) -> str | None:
        return next((dtype for model in self.models for dtype in reversed(model) if dtype in HALF), None)


class Stopwatch(Struct):
    """Every span that the script timed between the same two lines, in one phase."""

    start: Place
    stop: Place
    phase: int
    spans: int
    steps: float  # in each span
    shown_ms: float  # what the script's subtraction gives, on average
    true_ms: float  # the same span, up to the moment when the device had finished its work
    unsynced: bool  # device work was queued, with no synchronisation after it, when the clock stopped
    back_to_back: bool  # the spans follow each other with no gap, so their errors cancel in a long run
    first_ms: float | None = None  # the span that holds the phase's first step
    cold_steps_ms: float | None = None  # how long its first `cold_steps` took
    cold_steps: float = 0.0
    repeated_warm: bool = False  # a later span times the same thing again


class Holder(Struct):
    name: str
    place: Place
    keeps_graph: bool


class Script(Struct, omit_defaults=True):
    site: Site | None = None  # where a step begins
    models: list[str] = []
    variable: str | None = None  # the name by which the loop knows its largest model
    calls: list[ModelCall] = []  # in a step
    loop_site: Site | None = None  # the line of its loop that leads to the first of them, or its call of a trainer
    parameters: int = 0
    trains: bool = False
    gradients_off: bool = False
    optimizers: list[Optimizer] = []
    scaler: bool = False
    scaler_remade_at: Site | None = None  # where it uses one that is made anew for each step
    autocast: list[tuple[str, str, Site | None]] = []  # device, dtype, place
    turns_autocast_off: bool = False  # around a model call
    stale_casts_at: Site | None = None  # an autocast block whose cache outlives an update
    loader: Loader | None = None
    queue: Site | None = None  # where the loop takes its batches from one
    takes_gradients: bool = False  # with `autograd.grad`
    thread: str | None = None  # the one that trains, where another calls a model before it
    framework: str | None = None  # or the trainer; None for a plain PyTorch loop
    queued: bool = False  # its work runs beside the script, on the CPU too
    queue_grows: bool = False
    apex: bool = False
    opt_level: str | None = None  # apex's
    compiled: bool = False
    on_cpu: bool = False
    parallel: list[str] = []
    ranks: int = 1
    manual_steps: bool = False
    other_calls: int = 0
    steps_seen: int = 0  # the most in any one launch
    job_steps: int | None = None  # where its loops or its trainer tell
    prompts: int | None = None  # in each call, where the step is `generate`
    tokens: float | None = None  # that such a step makes
    outside_ms: float | None = None  # for each step, in validation, rollouts and saving
    usual_length: int | None = None  # that nine batches in ten fit, where sequences vary
    origins: dict[str, list[Origin]] = {}  # of its precision, workers and batch_size
    casts_at: list[Site] = []  # where it casts a model to half precision
    promoted_at: list[Site] = []  # where half values become fp32, and stay so up to a product
    mask_makers: list[str] = []  # transformers' functions, by the full names under which its models call them
    files: list[str] = []  # the user's, that lead to the step
    phases: list[Phase] = []
    stopwatches: list[Stopwatch] = []
    holders: list[Holder] = []
    sets_variables: dict[str, Site] = {}  # the recorded environment variables that its own lines set
    fixed_half: str | None = None  # a half dtype that it reaches by means which no variant can switch off
    # By remedy: why this job cannot have it, and why it cannot have its source edit.
    obstacles: dict[str, str] = {}
    edit_obstacles: dict[str, str] = {}

    @property
    def half(self) -> str | None:
        """The half dtype that the script asks for, if any."""
        asked = [phase.half for phase in self.phases] + [dtype for _, dtype, _ in self.autocast]
        return next((dtype for dtype in asked if dtype), self.fixed_half)

    @property
    def family(self) -> str:
        """The framework, under any of its trainers."""
        return self.framework if self.framework in ("jax", "keras", "mxnet", "tensorflow") else "torch"

    @property
    def trains_in_transformers(self) -> bool:
        return self.trains and self.framework == "transformers"

    @property
    def is_distributed(self) -> bool:
        return any(name != "DataParallel" for name in self.parallel)

    @property
    def is_sharded(self) -> bool:
        return any(name.startswith(("FullySharded", "FSDP")) for name in self.parallel)

    @property
    def casts_weights(self) -> bool:
        return any(model[0] in HALF for phase in self.phases for model in phase.models)
