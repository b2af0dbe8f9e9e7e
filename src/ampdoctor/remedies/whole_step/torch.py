from __future__ import annotations

import linecache
import sys
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ...probe.core.frames import site_of, user_frames
from ...probe.core.patching import Function, Patches
from ...probe.core.status import headline_of
from ...probe.torch import compat
from ...probe.torch.job import Job
from ...probe.torch.ranks import is_distributed
from ...probe.torch.remedy import Obstacles, Remedy
from ...probe.torch.runner import SettingRunner
from ...probe.torch.tracer import MOST_TRACES, PLAIN_CALLS
from ...probe.torch.tracing import dynamo
from ...probe.torch.tracing.piece import Piece
from ...probe.torch.tracing.runs import Runner
from ..spec import NoOptions
from . import reach
from .marks import MARKS, STEPS, Mark
from .piece import LastPiece
from .spec import SPEC
from .stand_ins import stand_in_for
from .stretches import stretches_in

_MOST_UNMARKED_PASSES = 4
_UNMARKED = "more than plain assignments lie between the model's call and `backward()`"


class _Entry:
    """The mark at which a stretch first calls a model."""

    def __init__(self, mark: Mark, model: torch.nn.Module) -> None:
        self.mark, self.model = mark, weakref.ref(model)
        self.calls, self.traces = 1, 0
        self.compiled: Function | None = None


class Implementation(Remedy[NoOptions]):
    order, traces, needs_fixed_shapes = 30, True, True

    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        is_marked = any(_lies_in_stretch(*site_of(frame)) for frame in user_frames())
        return Obstacles(_obstacle(job) if is_marked else _UNMARKED)

    def set_up(self) -> None:
        self._entries: dict[int, _Entry] = {}  # by stretch
        self._passed: Mark | None = None
        self._called: list[LastPiece] = []
        self._loss: Any = None
        self._assigned: Sequence[Any] = ()
        self._environment: dict[Any, Any] = {}
        self._refusal: str | None = None
        self._unmarked_passes = 0

    def attach(self, runner: SettingRunner, undo: Patches) -> None:
        self._runner = runner
        if other := next((each for each in runner.active.remedies if not SPEC.goes_with(each.name)), None):
            self.step_aside(f"it does not go with {other.name}")
            return
        undo.set(self.job, "replays_updates", True)
        undo.set(STEPS, "forward", self._forward)

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        if self._passed is not None and id(self._passed.stretch) not in self._entries:
            self._entries[id(self._passed.stretch)] = _Entry(self._passed, model)

    def enter_backward(self, scope: Patches) -> None:
        self._passed = None
        self._unmarked_passes += not self._entries
        if self._unmarked_passes >= _MOST_UNMARKED_PASSES:
            self.step_aside(f"{_UNMARKED}, or `ampdoctor apply` did not start the script")

    def _forward(self, key: str, *values: Any) -> bool:
        """False leaves the statements to run as they are written."""
        if compat.is_compiling() or self.job.busy or self._runner.thread.is_elsewhere():
            return False
        mark = self._passed = MARKS[key]
        self._loss = None
        entry = self._entries.get(id(mark.stretch))
        if entry is None or entry.mark is not mark or not _is_ordinary_call():
            return False
        entry.calls += 1
        model = entry.model()
        if model is None:
            del self._entries[id(mark.stretch)]
        if model is None or entry.calls <= PLAIN_CALLS:
            return False
        self._runner.begin_call(model, values)  # where the job is measured, the setting may change in this
        if STEPS.forward != self._forward:
            return False
        if self._environment != dynamo.environment():  # Dynamo does not guard a variable that was unset
            for each in self._entries.values():
                each.compiled = None
        caller = sys._getframe(1)
        self._refusal = self._refusal or reach.obstacle(
            mark.stretch, caller.f_code, caller.f_globals.get("__name__", "")
        )
        self._refusal = self._refusal or self.job.passing_tracing_obstacle(model) or self._run(entry, values)
        if self._loss is None:
            self.step_aside(self._refusal or "")
            return False
        STEPS.assigned, STEPS.backward = self._take, self._backward
        return True

    def _run(self, entry: _Entry, values: Sequence[Any]) -> str | None:
        """Gives the reason why it has not run, or must not run again."""
        if entry.compiled is None or self.job.script_compiles:
            if reason := _obstacle(self.job) or dynamo.obstacle():
                return reason
            function = entry.mark.function(values, partial(stand_in_for, self.job))
            entry.compiled = dynamo.OneGraph(function, partial(self._take_graph, entry), MOST_TRACES + 2)
        self._called.clear()
        self.job.busy = True
        try:
            with self._runner.active.lasting_operators:
                self._loss, self._assigned = entry.compiled(*values)
        except Exception as error:
            return self._refusal or f"the statements cannot be traced as one graph ({headline_of(error)})"
        finally:
            self.job.busy = False
        for piece in self._called:
            graph = piece.graph
            self._refusal = self._refusal or piece.vet(self._loss)
            if piece.graph is not graph:
                self.job.graph_runners.pop(piece, None)
        return self._refusal

    def _take(self) -> Sequence[Any]:
        assigned, self._assigned = self._assigned, ()
        return assigned

    def _backward(self) -> None:
        loss, self._loss = self._loss, None
        self._passed = STEPS.assigned = STEPS.backward = None
        if self._called and self._called[0].is_pending:
            self._runner.backward_by(self._called[0].backward, loss)
        else:
            loss.backward()
        if self._environment != dynamo.environment():
            self._environment = dict(dynamo.environment())
        if self._refusal:
            self.step_aside(self._refusal)

    def _take_graph(self, entry: _Entry, graph: torch.fx.GraphModule, _: Any) -> Function:
        from ...probe.torch.tracing.masks import without_needless_masks
        from ...probe.torch.tracing.splitting import unknown_operation, with_all_tensors_given

        dynamo.make_code(graph)
        entry.traces += 1
        if name := unknown_operation(graph):
            self._refusal = f"the step uses {name}, which is not known to be safe in a traced graph"
        elif entry.traces > MOST_TRACES:
            self._refusal = "what the statements read keeps changing"
        if self._refusal:
            return graph.forward
        whole, held = with_all_tensors_given(graph)
        prepare = partial(LastPiece, _PieceOwner(self._runner, self._refuse), called=self._called)
        run = without_needless_masks(whole, prepare, self.job.graph_runners.clear)
        return (lambda *inputs: run(*inputs, *held)) if held else run

    def _refuse(self, reason: str) -> None:
        self._refusal = self._refusal or reason


class _PieceOwner:
    def __init__(self, runner: SettingRunner, refuse: Function) -> None:
        self._tracer, self._refuse = runner.tracer, refuse

    def runner(self, piece: Piece) -> tuple[Function, Runner]:
        return self._tracer.runner(piece)

    def note_run(self, is_fast: bool, refusal: str | None) -> None:
        if refusal:
            self._refuse(refusal)

    def note_failed_backward(self, reason: str) -> None:
        self._refuse(reason)


def _lies_in_stretch(file: str, line: int) -> bool:
    try:
        _, stretches = stretches_in("".join(linecache.getlines(file)), file)
    except SyntaxError:
        return False
    return any(stretch.holds(line) for stretch in stretches)


def _obstacle(job: Job) -> str | None:
    if is_distributed() and torch.distributed.get_world_size() > 1:
        return "the job is distributed"
    if job.precision.recasting.has_recast or job.precision.policy.compute == "fp16":
        return "the recipe's precision needs other weights or a loss scale"
    return next(filter(None, map(job.tracing_obstacle, job.registry.modules())), None)


def _is_ordinary_call() -> bool:
    is_watched = torch.is_anomaly_enabled() or compat.is_exporting() or compat.is_backward_replaced()
    return torch.is_grad_enabled() and not is_watched
