"""The base of every remedy's implementation, and the hooks through which it acts."""

from __future__ import annotations

from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch

from ..core.imports import remedy_module
from ..core.patching import ByIdentity, Function, Patches
from ..wire import RemedyUse
from .job import Job
from .operators import Replacement
from .tracing.runs import Runner

_Options = TypeVar("_Options")


class Obstacles(NamedTuple):
    """Why a job cannot have a remedy, or its source edit. An edit asks more, since it can never step aside."""

    remedy: str | None = None
    edit: str | None = None


class Owner(Protocol):
    def drop(self, remedy: Remedy[Any]) -> None: ...

    def passed_over(self, remedy: Remedy[Any], reason: str) -> None: ...

    def renew_operators(self) -> None: ...


class Remedy(Generic[_Options]):
    """A remedy is activated and undone at step boundaries, many times over. Changes go through `undo`."""

    order: ClassVar[int] = 0  # those with a higher order go around those with a lower
    acts_on_calls: ClassVar[bool] = True  # of the model
    traces: ClassVar[bool] = False  # it works on the graphs that Dynamo finds, through `runner`
    needs_fixed_shapes: ClassVar[bool] = False  # each shape gets a graph of its own
    joins_loss: ClassVar[bool] = False  # a graph is not cut between the logits and the loss made from them

    def __init__(self, job: Job, owner: Owner, name: str, options: _Options) -> None:
        self.job, self.name, self.options = job, name, options
        self._owner = owner
        self.problem: str | None = None  # why it has stepped aside for good
        self.edit_obstacle: str | None = None  # something that it has had to handle, and its source edit would not
        self._prepared: ByIdentity[bool] = ByIdentity()
        self.set_up()

    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        """The preconditions that it checks as it goes, applied to the job as it is now. Advice and edits obey them."""
        return Obstacles()

    def step_aside(self, reason: str) -> None:
        if self.problem is None:
            self.problem = reason
            self._owner.drop(self)

    def pass_over(self, reason: str) -> None:
        """It leaves one optimizer, loader or call alone, and may act on others."""
        self._owner.passed_over(self, reason)

    def renew_replacements(self) -> None:
        """It has learnt of more to replace."""
        self._owner.renew_operators()

    def set_up(self) -> None:
        """Makes the state that outlives an activation."""

    def activate(self, undo: Patches) -> None: ...

    def attach(self, runner: Any, undo: Patches) -> None:
        """After each activation, for a remedy that makes model calls itself. It is given the `SettingRunner`."""

    def replacements(self) -> list[Replacement]:
        return []

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        """Called before a model's first call in each activation."""

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        if model not in self._prepared:
            self._prepared[model] = True
            undo.callback(self._prepared.clear)
            self.prepare(model, undo)

    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        return call

    def fix_decoding(self, model: torch.nn.Module, args: Any, kwargs: Any) -> dict[str, Any] | None:
        """Other keywords for a call of `generate`, with which every token after the first has the same shapes."""
        return None

    def note_token(self, inputs: dict[str, Any]) -> None:
        """Sees the keywords of the model's call for each of those tokens."""

    def finish(self, output: Any) -> Any:
        """Sees what leaves a model or a traced graph."""
        return output

    def enter_backward(self, scope: Patches) -> None:
        """A backward pass may compute checkpointed blocks again, which must then run as they did before."""

    def runner(self, inner: Runner) -> Runner:
        return inner

    def replay_update(self, optimizer: Any) -> bool:
        """True if it has made the update from a recording. Asked only where the job `replays_updates`."""
        return False

    def enter_update(self, optimizer: Any, scope: Patches, by_scaler: bool) -> Function | None:
        """Changes made through `scope` last for one update. It may give a function to call in place of `step`."""
        return None

    def wrap_loader(self, fetch: Function) -> Function:
        return fetch


def implementation(name: str) -> type[Remedy[Any]]:
    found: type[Remedy[Any]] = remedy_module(name, "torch").Implementation
    return found


def create(uses: list[RemedyUse], job: Job, owner: Owner) -> list[Remedy[Any]]:
    remedies: dict[str, Remedy[Any]] = {}
    for use in uses:
        name, spec = use.name, remedy_module(use.name, "spec").SPEC
        remedies[name] = implementation(name)(job, owner, name, spec.options(**use.options))
        for implied in create(list(map(RemedyUse, spec.implies(remedies[name].options))), job, owner):
            remedies.setdefault(implied.name, implied)
    return sorted(remedies.values(), key=lambda remedy: remedy.order)
