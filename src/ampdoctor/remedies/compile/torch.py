from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...probe.core.patching import Function, Patches
from ...probe.core.status import headline_of
from ...probe.torch.job import Job
from ...probe.torch.remedy import Obstacles, Remedy
from ...probe.torch.tracing import dynamo
from ...probe.torch.tracing.runs import Direct, Refused, Run, Runner
from .spec import Options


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
            self._is_configured = True

    def runner(self, inner: Runner) -> Runner:
        mode = "max-autotune-no-cudagraphs" if self.options.mode.startswith("max-autotune") else "default"
        return _Compiled(dynamo.compile_own(inner.compilable, mode=mode))


class _Compiled(Runner):
    def __init__(self, compiled: Function) -> None:
        super().__init__(self._call, self._call)
        self._compiled = compiled
        self._failure: str | None = None

    def start(self, inputs: Sequence[Any]) -> Run:
        return Direct(self._call, inputs)

    def _call(self, *inputs: Any) -> Any:
        if self._failure is None:
            try:
                with dynamo.raising_errors():
                    return self._compiled(*inputs)
            except dynamo.compiler_errors() as error:
                self._failure = f"the compiler failed: {headline_of(error)}"
        raise Refused(self._failure)
