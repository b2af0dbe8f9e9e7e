"""A graph that gives both logits and the loss made from them, run whole.

To autograd the loss still comes from the logits, though their gradient is computed only if someone can see it:

    weights -> the whole graph's loss -> _Logits -> (logits, a copy of the loss) -> _Loss -> loss
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ...core.patching import Function
from .. import compat
from ..gradients import learns
from ..replaying import Moment
from ..tensors import tensors_in
from .piece import FREED, Owner, Piece, gradients_of, run_again
from .splitting import with_outputs_detached


def logits_and_loss(traced: torch.fx.GraphModule, linked: list[torch.fx.Node]) -> tuple[int, int] | None:
    """Their places among the outputs, if the one linked output leads to one scalar, with no other weight between."""
    *body, output = traced.graph.nodes
    results = list(output.args[0])
    if len(linked) != 1 or results.count(linked[0]) != 1 or compat.tensor_version(linked[0].meta["example_value"]):
        return None
    tail = set(linked)
    for node in body:
        if tail.intersection(node.all_input_nodes):
            if any(map(_has_gradient, set(node.all_input_nodes) - tail)):
                return None
            tail.add(node)
    losses = [at for at, node in enumerate(results) if node in tail and node is not linked[0] and _has_gradient(node)]
    is_scalar = len(losses) == 1 and getattr(results[losses[0]].meta["example_value"], "shape", None) == ()
    return (results.index(linked[0]), losses[0]) if is_scalar else None


def _has_gradient(node: torch.fx.Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(node.meta.get("example_value")))


class Joined:
    def __init__(
        self, owner: Owner, give_up: Callable[[], None], traced: torch.fx.GraphModule, logits_at: int, loss_at: int
    ) -> None:
        self.logits_at, self.loss_at, self.give_up = logits_at, loss_at, give_up
        self._owner = owner
        self._whole = Piece(owner, with_outputs_detached(traced, [logits_at]))
        self._opened = Piece(owner, _with_logits_given(traced, logits_at))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        call = _Call(self, self._owner.runner(self._opened)[0], inputs)
        outputs = list(self._whole(*inputs))
        logits, loss = _to_logits(call, [outputs[self.logits_at]], outputs[self.loss_at], *filter(learns, inputs))
        call.version = compat.tensor_version(logits)
        outputs[self.logits_at], outputs[self.loss_at] = logits, _to_loss(call, logits, loss)
        return tuple(outputs)


def _with_logits_given(traced: torch.fx.GraphModule, at: int) -> torch.fx.GraphModule:
    """Its first input is a function. That is given the logits, and the loss is made from what it returns."""
    graph = copy.deepcopy(traced.graph)
    first, *_, output = graph.nodes
    logits = output.args[0][at]
    with graph.inserting_before(first):
        choose = graph.placeholder("choose_logits")
    with graph.inserting_after(logits):
        chosen = graph.call_method("__call__", (choose, logits))
    logits.replace_all_uses_with(chosen, lambda user: user not in (chosen, output))
    return torch.fx.GraphModule(traced, graph)


class _Call:
    """One forward pass, which can be made again with the operators themselves."""

    def __init__(self, joined: Joined, opened: Function, inputs: Sequence[Any]) -> None:
        self._joined, self._opened, self._inputs = joined, opened, inputs
        devices = (value.device for value in inputs if isinstance(value, torch.Tensor) and not value.is_cpu)
        self._moment = Moment(next(devices, torch.device("cpu")))
        self.has_node_hooks = False
        self.version: int | None = 0  # of the logits as the script got them. Compiled code may have written them

    def release(self) -> None:
        """A loss that the script keeps must not hold on to its batch."""
        self._inputs = ()

    def by_logits(self, cotangent: torch.Tensor, logits: torch.Tensor) -> Any:
        # A gradient of this gradient must reach the script's own logits.
        is_own, chosen = torch.is_grad_enabled() and compat.tensor_version(logits) == self.version, []

        def choose(computed: torch.Tensor) -> torch.Tensor:
            chosen.append((logits if is_own else computed).view_as(computed))
            return chosen[0]

        outputs, _ = self._again(choose)
        return gradients_of([outputs[self._joined.loss_at]], chosen, [cotangent])[0]

    def by_inputs(self, cotangent: torch.Tensor) -> list[Any]:
        outputs, sources = self._again(lambda computed: computed)
        return gradients_of([outputs[self._joined.logits_at]], sources, [cotangent])

    def _again(self, choose: Function) -> tuple[Sequence[Any], list[torch.Tensor]]:
        if not self._inputs:
            raise RuntimeError(FREED)
        repeated = run_again(partial(self._opened, choose), self._inputs, self._moment)
        self._joined.give_up()
        return repeated


class _Logits(torch.autograd.Function):
    is_linear = True

    @staticmethod
    def forward(context: Any, call: _Call, logits: list[torch.Tensor], loss: torch.Tensor, *_: torch.Tensor) -> Any:
        context.call = call
        context.set_materialize_grads(False)
        for name in ("register_hook", "register_prehook"):
            setattr(context, name, _noting(call, weakref.ref(context), name))
        return logits[0], loss.clone()

    @staticmethod
    def backward(context: Any, of_logits: Any, of_loss: Any) -> Any:
        unused = [None] * (len(context.needs_input_grad) - 3)
        gradients = unused if of_logits is None else context.call.by_inputs(of_logits)
        if not compat.keeps_graph():
            context.call.release()
        return None, None, of_loss, *gradients


def _noting(call: _Call, node: Callable[[], Any], name: str) -> Function:
    """A node does not tell whether it has hooks."""

    def register(hook: Function) -> Any:
        call.has_node_hooks = True
        return getattr(type(node()), name)(node(), hook)

    return register


class _Loss(torch.autograd.Function):
    is_linear = True

    @staticmethod
    def forward(context: Any, call: _Call, logits: torch.Tensor, loss: torch.Tensor) -> Any:
        context.call, context.logits = call, logits
        return loss.clone()

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> Any:
        call, logits = context.call, context.logits
        if logits is None:
            raise RuntimeError(FREED)
        if not compat.keeps_graph():
            context.logits = None
        is_seen = call.has_node_hooks or logits.retains_grad or compat.tensor_hooks(logits)
        # A write into the logits moves their hooks, and a pass for chosen inputs may have chosen them.
        is_written = compat.tensor_version(logits) != call.version
        if is_seen or is_written or torch.is_grad_enabled() or compat.has_chosen_inputs():
            return None, call.by_logits(cotangent, logits), None
        return None, None, cotangent


_to_logits, _to_loss = compat.direct_apply(_Logits), compat.direct_apply(_Loss)
