"""One traced graph. To autograd it is a single function, which behaves as the operators in it would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from ...core.patching import Function
from ...core.status import headline_of
from .. import compat
from ..autocasting import no_autocast_cache
from ..gradients import differentiate, learns, like_sources, sources_of
from ..replaying import Moment
from ..tensors import ORDINARY, is_plain
from .runs import Refused, Run, Runner, needs_gradient

FREED = "Trying to backward through the graph a second time. Specify retain_graph=True."
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)


class Owner(Protocol):
    def runner(self, piece: Piece) -> tuple[Function, Runner]:
        """The graph with the setting's operators, and the setting's way to run it."""

    def note_run(self, is_fast: bool, refusal: str | None) -> None: ...

    def note_failed_backward(self, reason: str) -> None: ...


class Piece:
    def __init__(self, owner: Owner, graph: torch.fx.GraphModule) -> None:
        self.graph, self._owner = graph, owner
        self._refusal: str | None = None
        self._is_studied = self._draws = False
        self._learning: list[int] = []  # the positions of inputs that require a gradient
        self._sources: list[set[int]] = []  # for each output, which of those it depends on
        self._device = torch.device("cpu")

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        plain, runner = self._owner.runner(self)
        if not self._is_studied:
            self._owner.note_run(False, None)
            return self._study(plain, inputs)
        run, refusal = None, self._refusal
        differentiable = any(self._sources)
        moment = Moment(self._device, self._draws) if differentiable else None
        if refusal is None:
            try:
                # A cached cast would be missing from a recording, which would then go on using old weights.
                with no_autocast_cache():
                    run = runner.start(inputs)
            except Refused as refused:
                refusal = str(refused)
        if run is None:
            self._owner.note_run(False, refusal)
            return tuple(plain(*inputs))
        self._owner.note_run(True, None)
        if moment is None:
            return tuple(run.outputs)
        done = Pass(self._owner, run, plain, inputs, moment, self._sources)
        return self._connect(done, [inputs[at] for at in self._learning])

    def _connect(self, done: Pass, sources: list[torch.Tensor]) -> Sequence[Any]:
        outputs: Sequence[Any] = _apply(done, *sources)
        return outputs

    def _study(self, plain: Function, inputs: Sequence[Any]) -> Sequence[Any]:
        """The first call runs as it is, and shows what a faster way has to preserve."""
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        self._device = next((tensor.device for tensor in tensors if not tensor.is_cpu), self._device)
        self._learning = [at for at, value in enumerate(inputs) if learns(value)]
        learning = [inputs[at] for at in self._learning]
        before, moment = [(each.grad_fn, compat.tensor_version(each)) for each in learning], Moment(self._device)
        modes = self._modes()
        outputs = tuple(plain(*inputs))
        self._is_studied, self._draws = True, moment.has_drawn()
        if not all(map(_is_ordinary, (*inputs, *outputs))):
            self._refusal = "the model passes on values other than ordinary tensors"
        elif modes != self._modes():
            self._refusal = "the model leaves gradients or autocast switched another way"
        elif before != [(each.grad_fn, compat.tensor_version(each)) for each in learning]:
            self._refusal = "the model writes into a tensor that needs a gradient"
        elif _share_memory(tensors, [value for value in outputs if isinstance(value, torch.Tensor)]):
            self._refusal = "the model returns a view of an argument or of another output"
        else:
            self._sources = [sources_of(value, learning) if needs_gradient(value) else set() for value in outputs]
            if any(needs_gradient(value) and not found for value, found in zip(outputs, self._sources)):
                self._refusal = "the model makes a new tensor that needs a gradient"
        return outputs

    def _modes(self) -> tuple[bool, torch.dtype | None]:
        return torch.is_grad_enabled(), compat.autocast_dtype(self._device.type)


def _is_ordinary(value: Any) -> bool:
    return (type(value) in ORDINARY and is_plain(value)) or isinstance(value, _CONSTANTS)


def _share_memory(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
    theirs, ours = ([compat.storage_id(each) for each in tensors if each.numel()] for tensors in (inputs, outputs))
    return len(set(ours)) < len(ours) or not set(ours).isdisjoint(theirs)


class Pass:
    def __init__(
        self, owner: Owner, run: Run, plain: Function, inputs: Sequence[Any], moment: Moment, sources: list[set[int]]
    ) -> None:
        self._owner, self.run, self.sources = owner, run, sources
        self._plain, self._inputs, self._moment = plain, inputs, moment
        self.gives_own_gradients = run.gives_own_gradients

    def backward(self, cotangents: Sequence[Any], keep: bool) -> list[Any]:
        if torch.is_grad_enabled():
            return self._recompute(cotangents)
        try:
            gradients = self.run.backward(cotangents, keep)
        except RuntimeError as error:
            self._owner.note_failed_backward(f"a backward pass had to be computed as written ({headline_of(error)})")
            return self._recompute(cotangents)
        used = [found for found, cotangent in zip(self.sources, cotangents) if cotangent is not None]
        if len(used) == len(cotangents):
            return gradients
        # A compiler gives zeros for an unused output, on which an optimizer would decay weights and count steps.
        reached = set[int]().union(*used)
        return [gradient if at in reached else None for at, gradient in enumerate(gradients)]

    def _recompute(self, cotangents: Sequence[Any]) -> list[Any]:
        """For a gradient of a gradient, which only the operators themselves can give."""
        self.gives_own_gradients = False
        return gradients_of(*run_again(self._plain, self._inputs, self._moment), cotangents)


def run_again(function: Function, inputs: Sequence[Any], moment: Moment) -> tuple[Sequence[Any], list[torch.Tensor]]:
    """Gives its outputs, and what stood in for the inputs that need a gradient."""
    with moment.again():
        stand_ins = list(map(_stand_in, inputs))
        outputs = function(*stand_ins)
    return outputs, list(filter(needs_gradient, stand_ins))


def gradients_of(outputs: Sequence[Any], sources: list[torch.Tensor], cotangents: Sequence[Any]) -> list[Any]:
    """From inside a backward pass, which may itself be differentiated."""
    return like_sources(sources, differentiate(outputs, sources, cotangents, create_graph=torch.is_grad_enabled()))


def _stand_in(value: Any) -> Any:
    """Buffers are copied, since running statistics must not advance twice."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.view_as(value) if value.requires_grad else value.clone()


class _TracedGraph(torch.autograd.Function):
    is_linear = True

    @staticmethod
    def forward(context: Any, done: Pass, *_: torch.Tensor) -> Any:
        outputs, done.run.outputs = done.run.outputs, []
        context.done = done
        context.set_materialize_grads(False)
        context.mark_non_differentiable(
            *[value for value, found in zip(outputs, done.sources) if isinstance(value, torch.Tensor) and not found]
        )
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        done, keep = context.done, compat.keeps_graph()
        if done is None:
            raise RuntimeError(FREED)
        if not keep:
            context.done = None
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * len(context.needs_input_grad)
        return (None, *done.backward(cotangents, keep))


_apply = compat.direct_apply(_TracedGraph)
