"""What every remedy declares about itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from enum import Enum
from typing import Generic, TypeVar, Union

_Options = TypeVar("_Options")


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
    optimizers: Sequence[str] = ()  # the names of their classes
    unfused_optimizers: Sequence[str] = ()
    gradients_off: bool = False
    casts_weights: bool = False
    has_model: bool = False
    model_variable: str | None = None
    workers_keyword: tuple[str, str] | None = None  # the call and the argument, where a trainer makes the loader
    loader_line: int | None = None  # where the main script makes the step's DataLoader
    on_gpu: bool = False
    packages: Sequence[str] = ()
    cudnn_benchmark: bool | None = None
    fixed_shapes: bool = True
    image_ranks: Sequence[int] = ()  # the dimensions of its 2-D and 3-D convolutions' inputs
    # Shares of the time for which the device is busy, and that time's share of the step.
    image_share: float = 0.0
    wide_matmul_share: float = 0.0
    launch_share: float = 0.0  # the host's time for launching its kernels
    busy_share: float = 1.0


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


Edit = Union[SetKeywords, BeforeLoop, AroundLoop]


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
    edit: Callable[[_Options, Workload], list[Edit]] = lambda _, __: []
    implies: Callable[[_Options], list[str]] = lambda _: []  # other remedies that come with it
    workers: Callable[[_Options], int] = lambda _: 0  # that load batches under it
    label: Callable[[_Options], str] | None = None  # in place of the title and the options
    work: Callable[[_Options], int] = lambda _: 1  # how many of the script's own steps one step then stands for
    frameworks: tuple[str, ...] = ("torch",)  # for which it is written
    allowance: str | None = None  # the word for `--allow`, where it changes results
    start: Start = Start.QUICK
    warm_up_steps: int = 3
    own_process: bool = False  # it cannot be undone, or has to act from the script's start
    half_only: bool = False
    slows_the_step: bool = False  # by far more than the edit that it stands for, so its timing says nothing
    makes_own_plans: bool = False  # what a new input shape costs under it differs
    fixes_shapes: bool = False  # the model meets only a few under it
    changes_loading: bool = False
    keeps_compiled_code: bool = False  # it can be added to a compiled model without compiling again
    differs_in_recipe: bool = False  # as a proof it does what its edit does, which a recipe cannot safely do
