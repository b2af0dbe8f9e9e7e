"""One recording of a traced graph, and of its backward passes.

The recorded autograd graph is kept. Its saved tensors lie in memory that each replay fills, so a backward pass can
be recorded later, for whichever outputs the script's loss then uses.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any

import torch

from ...probe.core.patching import Function
from ...probe.core.status import headline_of
from ...probe.torch import compat
from ...probe.torch.autocasting import own_autocast
from ...probe.torch.gradients import differentiate, learns, like_sources
from ...probe.torch.replaying import Moment
from ...probe.torch.tracing.runs import Refused, Run, needs_gradient
from .backward import Backward
from .recorder import Recorder

_MOST_BACKWARD_GRAPHS = 3
_Used = tuple[bool, ...]  # which outputs have a cotangent


class Graph:
    def __init__(self, function: Function, inputs: Sequence[Any], constant: Collection[int]) -> None:
        on_device = [at for at, x in enumerate(inputs) if isinstance(x, torch.Tensor) and Recorder.suits(x.device.type)]
        devices = {inputs[at].device for at in on_device}
        if len(devices) != 1:
            raise Refused("the model's tensors are not all on one GPU")
        self._device = devices.pop()
        self._recorder = Recorder(self._device)
        self._is_constant = [at in constant and at in on_device for at in range(len(inputs))]
        self._are_alike = compat.layout_guard(list(inputs)) if len(on_device) == len(inputs) else None
        self._addresses = self._addresses_in(inputs)
        self._inputs = [_static(value, at in constant) if at in on_device else value for at, value in enumerate(inputs)]
        self._copied = [(at, self._inputs[at].data) for at in on_device if at not in constant]
        self._sources = list(filter(learns, self._inputs))
        self._lends = [isinstance(value, torch.nn.Parameter) for value in inputs if learns(value)]
        self._backwards: dict[_Used, Backward] = {}
        self._pending: Callable[[], Run | None] = lambda: None
        try:
            self._rehearse(function)
            torch.clear_autocast_cache()
            self._replay, outputs = self._recorder.record(lambda: function(*self._inputs))
        except RuntimeError as error:
            raise Refused(f"the model cannot be recorded: {headline_of(error)}") from error
        finally:
            torch.clear_autocast_cache()
        self._outputs = list(outputs)
        self._values = [value.data if isinstance(value, torch.Tensor) else value for value in outputs]

    @property
    def awaits_backward(self) -> bool:
        """The latest replay may still be differentiated, and another would overwrite what that needs."""
        return self._pending() is not None

    def fits(self, inputs: Sequence[Any]) -> bool:
        return self._addresses_in(inputs) == self._addresses

    def _addresses_in(self, inputs: Sequence[Any]) -> list[int]:
        return list(map(compat.address, compress(inputs, self._is_constant)))

    def takes(self, inputs: Sequence[Any]) -> bool:
        """A quick way to know that nothing has changed, where all inputs are tensors on the device."""
        return self._are_alike is not None and self._are_alike(*inputs) and self.fits(inputs)

    def replay(self, inputs: Sequence[Any]) -> Run:
        for at, static in self._copied:
            static.copy_(inputs[at].detach())
        self._replay()
        run = _Replayed(self)
        run.outputs = [value.clone() if isinstance(value, torch.Tensor) else value for value in self._values]
        self._pending = weakref.ref(run)
        return run

    def backward(self, cotangents: Sequence[Any]) -> list[Any]:
        used = tuple([cotangent is not None for cotangent in cotangents])
        if used in self._backwards and self._backwards[used].is_lent_out():
            # The script adds gradients up, or keeps them. That memory is now its own.
            self._lends = [False] * len(self._lends)
            del self._backwards[used]
        if used not in self._backwards:
            self._backwards[used] = self._record_backward(used)
        return self._backwards[used].replay(cotangents)

    def _record_backward(self, used: _Used) -> Backward:
        """It must never run outside a capture: fused attention would then look for its seed on the host."""
        if len(self._backwards) >= _MOST_BACKWARD_GRAPHS:
            raise RuntimeError("the outputs that the loss uses keep changing")
        statics = [torch.zeros_like(value) if is_used else None for value, is_used in zip(self._values, used)]
        replay, gradients = self._recorder.record(lambda: self._differentiate(self._outputs, self._sources, statics))
        return Backward(replay, statics, gradients, self._lends)

    def _differentiate(
        self, outputs: Sequence[Any], sources: list[torch.Tensor], cotangents: Sequence[Any]
    ) -> list[Any]:
        with own_autocast(self._device.type, None):
            gradients = differentiate(outputs, sources, cotangents, retain_graph=True)
        if any(gradient is not None and gradient.is_sparse for gradient in gradients):
            raise Refused("the model has sparse gradients")
        return like_sources(sources, gradients)

    def _rehearse(self, function: Function) -> None:
        """Runs twice on copies, so that the job stays as it was, and refuses what a replay would get wrong."""
        moment = Moment(self._device)
        try:
            with self._recorder.rehearsing():
                copies = [_static(value, False) if isinstance(value, torch.Tensor) else value for value in self._inputs]
                # The first run may compile or autotune, and wait for that.
                self._run_both_ways(function, copies)
                with self._recorder.refusing_to_wait():
                    outputs = self._run_both_ways(function, copies)
                for at, (copy, value) in enumerate(zip(copies, self._inputs)):
                    if isinstance(copy, torch.Tensor) and not self._is_constant[at] and _was_written(copy, value):
                        raise Refused("the model writes into an argument, of which a replay sees only a copy")
            if moment.has_drawn(on_host=True) and self._device.type != "cpu":
                raise Refused("the model draws random numbers on the host, which a replay would freeze")
        finally:
            moment.rewind()
        if any(isinstance(value, torch.Tensor) and value.device != self._device for value in outputs):
            raise Refused("the model returns a tensor that is not on the GPU")

    def _run_both_ways(self, function: Function, inputs: list[Any]) -> Sequence[Any]:
        outputs: Sequence[Any] = function(*inputs)
        cotangents = [torch.zeros_like(value) if needs_gradient(value) else None for value in outputs]
        self._differentiate(outputs, list(filter(learns, inputs)), cotangents)
        return [value.detach() if isinstance(value, torch.Tensor) else value for value in outputs]


class _Replayed(Run):
    gives_own_gradients = True

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def backward(self, cotangents: Sequence[Any], keep: bool) -> list[Any]:
        return self._graph.backward(cotangents)


def _static(tensor: torch.Tensor, is_constant: bool) -> torch.Tensor:
    """A new leaf with a version counter of its own, which no earlier autograd graph and no later write disturbs."""
    if is_constant and isinstance(tensor, torch.nn.Parameter) and not learns(tensor):
        return tensor  # other remedies know a frozen weight by its identity
    static = tensor.data if is_constant else tensor.detach().clone().data
    return static.requires_grad_() if learns(tensor) else static


def _was_written(copy: torch.Tensor, original: torch.Tensor) -> bool:
    return bool(compat.tensor_version(copy)) or not bool(((copy == original) | (original != original)).all())
