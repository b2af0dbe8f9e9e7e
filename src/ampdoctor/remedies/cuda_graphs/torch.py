from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...probe.core.patching import Patches
from ...probe.torch import compat
from ...probe.torch.job import Job
from ...probe.torch.ranks import is_distributed
from ...probe.torch.remedy import Obstacles, Remedy
from ...probe.torch.tracing.runs import Refused, Run, Runner
from ..spec import NoOptions
from .graph import Graph
from .recorder import Recorder

# Each graph keeps its activations for good.
_MOST_GRAPHS, _MOST_SIGNATURES, _MOST_CAPTURES = 4, 64, 3


def _obstacle(job: Job) -> str | None:
    if not Recorder.suits(job.device) or (is_distributed() and torch.distributed.get_world_size() > 1):
        return "CUDA graphs are used in single-process CUDA jobs only"
    return None


class Implementation(Remedy[NoOptions]):
    order, traces, needs_fixed_shapes = 20, True, True

    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        found = [_obstacle(job), *map(job.tracing_obstacle, job.registry.modules())]
        return Obstacles(next(filter(None, found), None))

    def activate(self, undo: Patches) -> None:
        # Handing a backward pass to the device's thread, and back, takes longer than its replay.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        if reason := _obstacle(self.job):
            self.step_aside(reason)

    def runner(self, inner: Runner) -> Runner:
        return _Graphs(inner, self.pass_over)


class _Entry:
    """One signature of one traced graph."""

    def __init__(self, inputs: Sequence[Any], weights: list[int]) -> None:
        self.graph: Graph | None = None
        self.captures = 0
        # Tensors that are the same in every call are read where they lie. The others are copied in.
        self.constant = {at: weakref.ref(value) for at, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
        self.owner = weakref.ref(inputs[weights[0]]) if weights else None


class _Graphs(Runner):
    def __init__(self, inner: Runner, pass_over: Callable[[str], None]) -> None:
        super().__init__(inner.function, inner.compilable)
        self._inner, self._pass_over = inner, pass_over
        self._entries: dict[Any, _Entry] = {}
        self._latest: Graph | None = None
        self._weights: list[int] | None = None
        self._others: list[int] = []
        self._refusal: str | None = None

    def start(self, inputs: Sequence[Any]) -> Run | None:
        if self._refusal is None:
            try:
                graph = self._graph_for(inputs)
                if graph is not None and not graph.awaits_backward:
                    return graph.replay(inputs)
            except Refused as refused:
                self._refusal = str(refused)
                self._entries.clear()
        run = self._inner.start(inputs)
        if run is None and self._refusal:
            raise Refused(self._refusal)
        if self._refusal:
            self._pass_over(self._refusal)
        return run

    def _graph_for(self, inputs: Sequence[Any]) -> Graph | None:
        if self._latest is not None and self._latest.takes(inputs):
            return self._latest
        self._latest = None
        signature = self._signature(inputs)
        entry = self._entries.get(signature)
        if entry is None:
            self._entries = {key: old for key, old in self._entries.items() if not old.owner or old.owner() is not None}
            if len(self._entries) < _MOST_SIGNATURES:
                self._entries[signature] = _Entry(inputs, self._weights or [])
            return None
        if entry.graph is not None and entry.graph.fits(inputs):
            self._latest = entry.graph
            return entry.graph
        entry.graph = None
        if entry.captures >= _MOST_CAPTURES or sum(bool(each.graph) for each in self._entries.values()) >= _MOST_GRAPHS:
            return None
        entry.captures += 1
        entry.constant = {at: known for at, known in entry.constant.items() if known() is inputs[at]}
        entry.graph = Graph(self.function, inputs, {*entry.constant, *(self._weights or ())})
        return entry.graph

    def _signature(self, inputs: Sequence[Any]) -> Any:
        """What a recording freezes, beyond what Dynamo guards: addresses, and sizes or numbers that it lets vary."""
        if self._weights is None:
            self._weights = [at for at, value in enumerate(inputs) if isinstance(value, torch.nn.Parameter)]
            self._others = sorted(set(range(len(inputs))) - set(self._weights))
        addresses = [compat.address(inputs[at]) for at in self._weights]
        return *addresses, *[_describe(inputs[at]) for at in self._others], torch.is_inference_mode_enabled()


def _describe(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if Recorder.suits(value.device.type):
        return value.shape, value.stride(), value.dtype
    if value.numel() != 1 or value.requires_grad:
        raise Refused("the model uses a tensor that is not on the GPU")
    return value.item()
