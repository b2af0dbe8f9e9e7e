"""What every remedy declares about itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Generic, TypeVar, Union

_Options = TypeVar("_Options")
_NOTABLE_COMMUNICATION = 0.05


class Scope(Enum):
    OPERATOR = "single operators"
    MODEL = "a model's call"
    STEP = "the rest of the step"
    SOURCE = "the source"  # it is measured to prove a finding, and cannot be part of a recipe


class Fidelity(Enum):
    EXACT = "exact"
    ROUNDS = "rounds differently"
    CHANGES = "changes results"


class Start(Enum):
    QUICK = 0
    TRACES = 1  # some seconds
    COMPILES = 2  # up to minutes


@dataclass(frozen=True)
class NoOptions:
    pass


@dataclass(frozen=True)
class Switches:
    """Options that are each on, off, or None for as the script has it."""

    def chosen(self) -> dict[str, bool]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Workload:
    """What a diagnosis has shown of the job, for choosing remedies and writing edits."""

    trains: bool = False
    trains_in_transformers: bool = False  # the Hugging Face Trainer runs its loop
    optimizers: Sequence[str] = ()  # the names of their classes
    unfused_optimizers: Sequence[str] = ()
    gradients_off: bool = False
    casts_weights: bool = False
    generates: bool = False  # its step is transformers' `generate`
    reduces_gradients: bool = False  # with DDP
    gradients_mb: float = 0.0
    has_model: bool = False
    norms_or_embeds: bool = False  # it has layer norms or embeddings
    step_line: int | None = None
    # The step's models, by their names before its loop, and whether each one's class is torch.nn's own.
    models: Mapping[str, bool] = field(default_factory=dict)
    workers_keyword: tuple[str, str] | None = None  # the call and the argument, where a trainer makes the loader
    loader_line: int | None = None  # where the main script makes the step's DataLoader
    on_gpu: bool = False
    packages: Sequence[str] = ()
    cudnn_benchmark: bool | None = None
    fixed_shapes: bool = True
    usual_length: int = 0  # that most batches fit, where sequences vary
    mask_makers: Sequence[str] = ()  # transformers' functions, where attention is long enough for its mask to matter
    operators: float = 0.0  # in a step; on a GPU, its kernels
    image_ranks: Sequence[int] = ()  # the dimensions of its 2-D and 3-D convolutions' inputs
    # Shares of the time for which the device is busy, and that time's share of the step.
    image_share: float = 0.0
    heavy_share: float = 0.0  # matmuls, convolutions and attention
    matmul_shares: Mapping[int, float] = field(default_factory=dict)  # by the smallest of a product's three sizes
    loss_share: float = 0.0
    optimizer_share: float = 0.0
    communication_share: float = 0.0
    upload_share: float = 0.0  # copies from the host
    launch_share: float = 0.0  # the host's time for launching its kernels
    busy_share: float = 1.0

    @property
    def waits_for_gradients(self) -> bool:
        return self.reduces_gradients and self.communication_share > _NOTABLE_COMMUNICATION

    def share_of_matmuls(self, smallest: int) -> float:
        return sum(share for size, share in self.matmul_shares.items() if size >= smallest)


@dataclass(frozen=True)
class SetKeywords:
    """In every call of that name, or only in the one on `line`."""

    callee: str
    keywords: dict[str, str]
    line: int | None = None


@dataclass(frozen=True)
class BeforeLoop:
    statement: str


@dataclass(frozen=True)
class AroundLoop:
    context: str


@dataclass(frozen=True)
class CallInstead:
    """The step calls the last of the `names` that `definition` makes before the loop, in place of `model`."""

    model: str
    names: list[str]
    definition: str


@dataclass(frozen=True)
class Define:
    """Code for the file's top level. It is left out if the file uses `name` already."""

    name: str
    code: str


@dataclass(frozen=True)
class AroundCall:
    """The statement that calls the model runs inside this class, which the file's top level defines."""

    name: str
    code: str


Edit = Union[SetKeywords, BeforeLoop, AroundLoop, CallInstead, Define, AroundCall]


@dataclass(frozen=True)
class Spec(Generic[_Options]):
    title: str
    does: str
    applies: str
    numbers: str
    steps_aside: str
    options: type[_Options]  # a dataclass
    scope: Scope
    fidelity: Fidelity
    # The options with which `tune` tries it although no finding asks for it.
    suggest: Callable[[Workload], _Options | None] = lambda _: None
    # Other options to try in turn once it has been kept.
    refine: Callable[[Workload], list[_Options]] = lambda _: []
    # A guess at the share of the step that it saves, by which `tune` orders its tries.
    promise: Callable[[Workload], float] = lambda _: 0.0
    needs: str | None = None  # `tune` tries it only on top of this remedy
    idle_under: str | None = None  # and not on top of this one
    goes_with: Callable[[str], bool] = lambda _: True  # whether it can act beside the remedy of that name
    at_start: Callable[[], None] = lambda: None  # called before the script is loaded
    edit: Callable[[_Options, Workload], list[Edit]] = lambda _, __: []
    covers_edit_of: str | None = None  # its edit also does what this remedy's does
    edit_may_fail: bool = False  # on scripts that the remedy serves. The patch is then tried without it
    in_others_edit: bool = False  # the edit of the remedy that it needs does this too
    implies: Callable[[_Options], list[str]] = lambda _: []  # other remedies that come with it
    workers: Callable[[_Options], int] = lambda _: 0  # that load batches under it
    label: Callable[[_Options], str] | None = None  # in place of the title and the options
    work: Callable[[_Options], int] = lambda _: 1  # how many of the script's own steps one step then stands for
    frameworks: tuple[str, ...] = ("torch",)  # for which it is written
    allowance: str | None = None  # the word for `--allow`, where it changes results
    start: Start = Start.QUICK
    start_cost: Callable[[_Options], float] = lambda _: 1.0  # in proportion to that with other options
    times_kernels: Callable[[_Options], bool] = lambda _: False  # for most of its start
    warm_up_steps: int = 3
    own_process: bool = False  # it cannot be undone, or has to act from the script's start
    half_only: bool = False
    slows_the_step: bool = False  # by far more than the edit that it stands for, so its timing says nothing
    makes_own_plans: bool = False  # what a new input shape costs under it differs
    fixes_shapes: bool = False  # the model meets only a few under it
    changes_loading: bool = False
    bypasses_loader: bool = False
    frees_the_host: bool = False  # and leaves the kernels as they are
    keeps_compiled_code: bool = False  # it can be added to a compiled model without compiling again
    differs_in_recipe: bool = False  # as a proof it does what its edit does, which a recipe cannot safely do
