"""Decides from a call's first, ordinary runs whether a replay could stand in for it."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from .. import private
from ..autocasting import no_autocast_cache
from ..patching import Function
from . import Refused
from .graph import Graph
from .watch import Watch

if TYPE_CHECKING:
    from ..job import Job

_EAGER_CALLS = 2


class Candidate:
    """One signature of one model."""

    def __init__(self, model: torch.nn.Module, structure: Any, job: Job) -> None:
        self._model, self._structure, self._job = model, structure, job
        self._calls = 0
        self._used_outputs: set[int] = set()
        self._refusal: str | None = None
        self._captured: tuple[Graph, Watch] | None = None

    @property
    def is_captured(self) -> bool:
        return self._captured is not None

    def call(self, call: Function, leaves: list[Any]) -> Any:
        def run(leaves: list[Any]) -> Any:
            args, kwargs = private.unflatten(leaves, self._structure)
            # A cached cast would be missing from the graph, which would then go on using old weights.
            with no_autocast_cache():
                return call(*args, **kwargs)

        self._calls += 1
        if self._refusal:
            raise Refused(self._refusal)
        if self._calls <= _EAGER_CALLS:
            # A first call may fill caches.
            return self._with_hooks(run(leaves) if self._calls == 1 else self._run_watched(run, leaves))
        if self._captured is None:
            self._captured = Graph(self._model, run, leaves, sorted(self._used_outputs), self._job), Watch(self._model)
        graph, watch = self._captured
        # A second call before the first one's backward pass needs the real model.
        if graph.awaits_backward:
            return run(leaves)
        if watch.has_changed():
            self._job.listener.remedy_paused("a value that the model reads has changed, so its CUDA graph is not used")
            return run(leaves)
        return graph.replay(leaves)

    def _run_watched(self, run: Function, leaves: list[Any]) -> Any:
        inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        watch, versions = Watch(self._model), list(map(private.tensor_version, inputs))
        # Inference tensors have no version.
        copies = [(tensor, tensor.clone()) for tensor in inputs if tensor.is_inference()]
        output = run(leaves)
        if watch.has_changed():
            self._refusal = "the model counts its calls or stores tensors as it runs, which a replay would freeze"
        elif versions != list(map(private.tensor_version, inputs)) or not all(torch.equal(*pair) for pair in copies):
            self._refusal = "the model writes into its arguments, of which a replay sees only copies"
        return output

    def _with_hooks(self, output: Any) -> Any:
        """Learns which outputs the loss uses."""
        leaves, structure = private.flatten(output)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                # A copy, so that gradients which flow to it from inside the model do not count.
                leaves[index] = leaf.clone()
                leaves[index].register_hook(partial(self._note_use, index))
        return private.unflatten(leaves, structure)

    def _note_use(self, index: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._used_outputs.add(index)
        if torch.is_grad_enabled():
            self._refusal = "the script takes a gradient of a gradient, which a replay does not record"
