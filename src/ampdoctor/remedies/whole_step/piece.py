"""A traced graph that ends in the loss, and whose backward pass follows at once."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

from ...probe.torch import compat
from ...probe.torch.gradients import nodes_behind
from ...probe.torch.tracing.piece import Owner, Pass, Piece
from ...probe.torch.tracing.runs import Constants, needs_gradient
from ...probe.torch.tracing.splitting import with_outputs_detached

_IS_LEAF = attrgetter("is_leaf")


class LastPiece(Piece):
    """Its first call has an autograd graph, which shows whether the later ones can do without."""

    def __init__(self, owner: Owner, graph: torch.fx.GraphModule, called: list[LastPiece]) -> None:
        super().__init__(owner, graph)
        self._called = called
        self._studied: Sequence[Any] = ()
        self._cotangents: list[Any] = []
        self._pending: tuple[Pass, list[torch.Tensor]] | None = None

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        self._called.append(self)
        self._pending = None
        outputs = super().__call__(*inputs)
        self._studied = () if self._cotangents else outputs
        return outputs

    def vet(self, loss: Any) -> str | None:
        """Why the calls after this one must not come here. Asked before its backward pass."""
        outputs, self._studied = self._studied, ()
        if self._refusal or not outputs:
            return self._refusal
        if not (needs_gradient(loss) and loss.numel() == 1 and any(each is loss for each in outputs)):
            return "the loss is no single number that is made there"
        others = [at for at, each in enumerate(outputs) if needs_gradient(each) and each is not loss]
        spent = set(nodes_behind([loss]))
        if not all(outputs[at].grad_fn in spent and _saves_tensors(outputs[at]) for at in others):
            return "a later backward pass could still use one of the results"
        self._cotangents = Constants(torch.ones_like(loss) if each is loss else None for each in outputs)
        self._sources = [found if each is loss else set() for found, each in zip(self._sources, outputs)]
        self.graph = with_outputs_detached(self.graph, others)
        return None

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    def backward(self) -> None:
        assert self._pending is not None
        (done, sources), self._pending = self._pending, None
        with torch.no_grad():
            gradients = done.backward(self._cotangents, keep=False)
        if done.gives_own_gradients and all(map(_IS_LEAF, sources)) and compat.only_await_gradients(sources):
            for source, gradient in zip(sources, gradients):
                source.grad = gradient
        else:
            reached = [at for at, gradient in enumerate(gradients) if gradient is not None]
            torch.autograd.backward([sources[at] for at in reached], [gradients[at] for at in reached])

    def _connect(self, done: Pass, sources: list[torch.Tensor]) -> Sequence[Any]:
        self._pending = done, sources
        outputs, done.run.outputs = done.run.outputs, []
        return tuple(outputs)


def _saves_tensors(result: torch.Tensor) -> bool:
    """The backward pass frees them, so that another through this result would be an error as written too."""
    return any(map(compat.saves_tensors, nodes_behind([result])))
