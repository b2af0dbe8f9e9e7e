"""The tracer joins a loss that the model makes. One that the script makes from its outputs is compiled here."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...probe.core.patching import Function, Patches
from ...probe.torch import compat
from ...probe.torch.remedy import Remedy
from ...probe.torch.tensors import is_plain, tensors_in
from ...probe.torch.tracing import dynamo
from ...probe.torch.tracing.piece import Piece
from ...probe.torch.tracing.runs import Runner
from ..compile.spec import Options
from ..compile.torch import Compiled
from ..spec import NoOptions

# Fewer logits take less time than a call of compiled code.
FEWEST_LOGITS = 2**24
_MOST_LOSSES = 4  # a label smoothing that follows a schedule would be compiled in every step


class Implementation(Remedy[NoOptions]):
    joins_loss, acts_on_calls = True, False

    def set_up(self) -> None:
        self._awaiting_loss = Patches()  # from a model's call to its loss, so that no other code finds the patch
        self._losses: dict[Any, _Loss] = {}

    def activate(self, undo: Patches) -> None:
        undo.callback(self._awaiting_loss.close)

    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        return partial(self._call, call)

    def enter_backward(self, scope: Patches) -> None:
        self._awaiting_loss.close()

    def _call(self, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._awaiting_loss.close()
        output = call(*args, **kwargs)
        if self.problem is None and any(map(_are_many_logits, tensors_in(output))):
            compat.route_cross_entropy(self._awaiting_loss, partial(self._loss, threading.get_ident()))
        return output

    def _loss(self, thread: int, loss: Function, logits: Any, labels: Any, weights: Any, *options: Any) -> Any:
        is_usual = weights is None and logits.dim() == 2 and type(labels) is torch.Tensor and labels.dtype is torch.long
        if not (is_usual and _are_many_logits(logits) and thread == threading.get_ident() and _is_ordinary_call()):
            return loss(logits, labels, weights, *options)
        self._awaiting_loss.close()
        if options not in self._losses and len(self._losses) < _MOST_LOSSES and dynamo.obstacle() is None:
            self._losses[options] = _Loss(loss, options, self.pass_over)
        if options not in self._losses or logits.shape[:1] != labels.shape:
            return loss(logits, labels, weights, *options)
        self.job.busy, was_busy = True, self.job.busy
        try:
            # The compiled backward pass reads its inputs, into which the script may write before then.
            return self._losses[options].piece(logits.clone(), labels.clone())[0]
        finally:
            self.job.busy = was_busy


def _are_many_logits(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor and tensor.requires_grad and is_plain(tensor) and tensor.numel() >= FEWEST_LOGITS
    )


def _is_ordinary_call() -> bool:
    """A checkpointed loss is computed again in the backward pass, and must then save the same tensors."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("they are in use"):
            return torch.is_grad_enabled() and not compat.is_exporting()
    except RuntimeError:
        return False


class _Loss:
    """The owner of a piece that holds only the loss."""

    def __init__(self, loss: Function, options: tuple[Any, ...], pass_over: Callable[[str], None]) -> None:
        graph = torch.fx.Graph()
        inputs = graph.placeholder("logits"), graph.placeholder("labels")
        graph.output((graph.call_function(loss, (*inputs, None, *options)),))
        module = torch.fx.GraphModule(torch.nn.Module(), graph)
        self._ways, self._pass_over = (module.forward, Compiled(module, Options())), pass_over
        self.piece = Piece(self, module)

    def runner(self, piece: Piece) -> tuple[Function, Runner]:
        return self._ways

    def note_run(self, is_fast: bool, refusal: str | None) -> None:
        if refusal:
            self._pass_over(refusal)

    def note_failed_backward(self, reason: str) -> None:
        self._pass_over(reason)
