"""Calls models through Dynamo, on behalf of the remedies that work on graphs."""

from __future__ import annotations

import types
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..core.patching import ByIdentity, Function
from ..core.status import headline_of
from .active import ActiveRemedies
from .job import Job
from .models import Model
from .tracing import dynamo
from .tracing.autocast_blocks import with_autocast_blocks
from .tracing.piece import Piece
from .tracing.repeats import Repeats
from .tracing.runs import Runner

# The first calls run as written: they initialise lazy layers, fill caches and show what the model does.
PLAIN_CALLS = 2
_MOST_SLOW_CALLS = 24
# Dynamo traces a function anew for each change that its guards see, and then gives up. Measuring adds changes.
MOST_TRACES, _MOST_TRACES_WHILE_MEASURING = 8, 24


def _invoke(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    return module(*args, **kwargs)


class _History:
    def __init__(self) -> None:
        self.calls = 0
        self.obstacle: str | None = None


class Tracer:
    def __init__(self, job: Job, active: ActiveRemedies) -> None:
        self._job, self._active = job, active
        self._histories: ByIdentity[_History] = ByIdentity()
        self._compiled: dict[Any, Function] = {}
        self._backends = self._new_backends()
        self._environment: dict[Any, Any] | None = None
        self._restarts = 0
        self._slow_calls = 0
        self._runs: list[tuple[bool, str | None]] = []  # of the graphs in the current call
        self._repeats: Repeats | None = None

    def traced(self, model: Model, module: torch.nn.Module) -> Function | None:
        """None where this call should run as it is."""
        job = self._job
        if job.is_odd_call or not any(remedy.traces for remedy in self._active.remedies):
            return None
        history = self._histories.get(module)
        if history is None:
            history = self._histories[module] = _History()
            history.obstacle = job.tracing_obstacle(module) or dynamo.obstacle()
        history.calls += 1
        if reason := history.obstacle or job.passing_tracing_obstacle(module):
            self._step_aside(reason)
            return None
        if history.calls <= PLAIN_CALLS or job.is_occasional_call:  # it would rarely repay its tracing
            return None
        if self._environment not in (None, dynamo.environment()):
            self._start_anew()
        return partial(self._call, self._compiled_for(module), module)

    def undisturbed(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function that calls one model again and again, and runs none of the script's code."""
        self._repeats = Repeats()
        try:
            return function(*args, **kwargs)
        finally:
            self._repeats = None

    def runner(self, piece: Piece) -> tuple[Function, Runner]:
        job = self._job
        if piece not in job.graph_runners:
            from .tracing.splitting import under_policy

            graph = under_policy(piece.graph, job.precision.policy.compute)
            plain = _finishing(self._active, with_autocast_blocks(self._active.operators.in_graph(graph)))
            runner = Runner(plain, self._active.operators.compilable().in_graph(graph))
            for remedy in self._active.remedies:
                runner = remedy.runner(runner)
            job.graph_runners[piece] = plain, runner
        found: tuple[Function, Runner] = job.graph_runners[piece]
        return found

    def note_run(self, is_fast: bool, refusal: str | None) -> None:
        self._runs.append((is_fast, refusal))

    def note_failed_backward(self, reason: str) -> None:
        self._step_aside(reason)

    def _start_anew(self) -> None:
        """Dynamo does not guard a variable that was unset. It tells its traces apart by their backend's identity."""
        self._backends, self._restarts = self._new_backends(), self._restarts + 1
        self._compiled.clear()
        self._forget_recordings()
        if self._restarts > MOST_TRACES:
            self._step_aside("the script keeps changing its environment variables")

    def _new_backends(self) -> dict[bool, Function]:
        return {joins_loss: partial(self._take_graph, joins_loss) for joins_loss in (False, True)}

    def _compiled_for(self, module: torch.nn.Module) -> Function:
        fixed_shapes = any(remedy.needs_fixed_shapes for remedy in self._active.remedies)
        joins_loss = torch.is_grad_enabled() and any(remedy.joins_loss for remedy in self._active.remedies)
        key = (type(module), module.training, torch.is_grad_enabled(), fixed_shapes, joins_loss)
        if key not in self._compiled:
            # Dynamo counts its traces by code object.
            own = types.FunctionType(_invoke.__code__.replace(), globals())
            self._compiled[key] = dynamo.compile_own(
                own, backend=self._backends[joins_loss], dynamic=False if fixed_shapes else None
            )
        return self._compiled[key]

    def _call(self, compiled: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._runs.clear()
        most_traces = _MOST_TRACES_WHILE_MEASURING if self._job.measuring else MOST_TRACES
        settled = self._repeats and self._repeats.settled(compiled, module, args, kwargs)
        output = (settled or partial(dynamo.call_cautiously, most_traces, compiled))(module, args, kwargs)
        if self._environment != dynamo.environment():
            self._environment = dict(dynamo.environment())
        refusals = [refusal for _, refusal in self._runs if refusal]
        if any(is_fast for is_fast, _ in self._runs):
            self._slow_calls = 0
        else:
            # A graph that is neither fast nor refused is still warming up.
            self._slow_calls += _MOST_SLOW_CALLS // 3 if refusals and len(refusals) == len(self._runs) else 1
        if self._slow_calls >= _MOST_SLOW_CALLS:
            self._slow_calls = 0
            self._step_aside(refusals[0] if refusals else "the model cannot be traced, or what it reads keeps changing")
        return output

    def _take_graph(self, joins_loss: bool, graph: torch.fx.GraphModule, _: Any) -> Function:
        from .tracing.masks import without_needless_masks
        from .tracing.splitting import unknown_operation, with_all_tensors_given

        dynamo.make_code(graph)
        if name := unknown_operation(graph):
            self._step_aside(f"the model uses {name}, which is not known to be safe in a traced graph")
            return graph.forward
        with self._noting_failure():
            whole, held = with_all_tensors_given(graph)
            run = without_needless_masks(whole, partial(self._split, joins_loss), self._forget_recordings)
            return (lambda *inputs: run(*inputs, *held)) if held else run
        return graph.forward

    def _split(self, joins_loss: bool, graph: torch.fx.GraphModule) -> Function:
        from .tracing.joined import Joined, logits_and_loss
        from .tracing.splitting import in_pieces, linked_outputs

        with self._noting_failure():
            places = logits_and_loss(graph, linked_outputs(graph)) if joins_loss else None
            return Joined(self, self._part_loss, graph, *places) if places else in_pieces(graph, partial(Piece, self))
        return graph.forward

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Dynamo would go on to trace the model's parts one by one, in silence
            self._step_aside(f"its graph could not be split ({headline_of(error)})")

    def _forget_recordings(self) -> None:
        self._job.graph_runners.clear()

    def _part_loss(self) -> None:
        for remedy in self._active.remedies:
            if remedy.joins_loss:
                remedy.step_aside("the script uses the gradient of the logits")

    def _step_aside(self, reason: str) -> None:
        for remedy in self._active.remedies:
            if remedy.traces:
                remedy.step_aside(reason)


def _finishing(active: ActiveRemedies, function: Function) -> Function:
    return lambda *inputs: active.finished(function(*inputs))
