from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Any

import torch

from ...probe.core.patching import Function, Patches
from ...probe.core.status import headline_of
from ...probe.torch.job import Job
from ...probe.torch.remedy import Obstacles, Remedy
from ...probe.torch.tensors import tensors_in
from ...probe.torch.tracing import dynamo
from ...probe.torch.tracing.autocast_blocks import with_autocast_blocks
from ...probe.torch.tracing.runs import Direct, Refused, Run, Runner
from . import recomputing
from .forms import in_faster_forms, nodes
from .spec import Options

# A kernel on fewer values takes hardly longer than its start.
_SMALL_VALUES = 2**22


class Implementation(Remedy[Options]):
    order, traces = 10, True

    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        """torch.compile in the source does not need our tracer."""
        return Obstacles(next(filter(None, map(job.tracing_obstacle, job.registry.modules())), None))

    def activate(self, undo: Patches) -> None:
        self._is_configured = False

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        if not self._is_configured and self.job.tracing_obstacle(model) is None and dynamo.obstacle() is None:
            undo.enter_context(dynamo.cautious_compiler())
            recomputing.count_reads_by_size(undo)
            self._is_configured = True

    def runner(self, inner: Runner) -> Runner:
        return Compiled(inner.compilable, self.options)


class Compiled(Runner):
    def __init__(self, graph: torch.fx.GraphModule, options: Options) -> None:
        from .regions import by_regions  # torch's passes are slow to import, and every run loads this file

        super().__init__(self._call, graph)
        mode = "max-autotune-no-cudagraphs" if options.autotunes else "default"
        tuning = {**dynamo.options_of_mode(mode), **recomputing.options_for(graph)}
        self._compile = partial(dynamo.compile_own, options=tuning)
        has_own_functions = any(True for _ in graph.children())
        graph = in_faster_forms(graph)
        in_regions = by_regions(graph, self._region) if options.regional else None
        self._compiled = in_regions or self._compile(with_autocast_blocks(graph))
        if not has_own_functions:  # the only ones are then ours, which are safe to cache
            self._compiled = dynamo.with_functions_cached(self._compiled)
        self._combined: Function | None = None
        if in_regions is None and _has_small_kernels(graph):
            self._combined = dynamo.with_kernels_combined(with_autocast_blocks(graph), tuning)
        self._failure: str | None = None

    def start(self, inputs: Sequence[Any]) -> Run:
        return Direct(self._call, inputs)

    def _call(self, *inputs: Any) -> Any:
        if self._combined is not None:
            try:
                with dynamo.raising_errors():
                    return self._combined(*inputs)
            except dynamo.compiler_errors():
                self._combined = None
        if self._failure is None:
            with self._noting_failure(), dynamo.raising_errors():
                return self._compiled(*inputs)
        raise Refused(self._failure)

    def _region(self, plain: Function) -> Function:
        compiled = self._compile(plain)

        def run(*inputs: Any) -> Any:
            if self._failure is None:
                with self._noting_failure():
                    return compiled(*inputs)
            return plain(*inputs)  # earlier regions may have changed buffers, so the call cannot begin again

        return run

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except dynamo.compiler_errors() as error:
            self._failure = f"the compiler failed: {headline_of(getattr(error, 'inner_exception', error))}"


def _has_small_kernels(graph: torch.fx.GraphModule) -> bool:
    """On a GPU, and with fixed sizes."""
    values = tensors_in([node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder"])
    sizes = [value.numel() for value in values if value.device.type in nodes.DEVICES]
    return bool(sizes) and all(type(size) is int for size in sizes) and fmean(sizes) < _SMALL_VALUES
