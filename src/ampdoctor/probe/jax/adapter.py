"""Tells the core what a JAX script does, and carries out ampdoctor's orders in it.

An outermost call of a jitted function is a model call. One whose jaxpr holds a derivative begins a training step.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax

from .. import wire
from ..core.adapter import Surroundings
from ..core.clocks import now
from ..core.frames import is_called_by_user
from ..core.loop import CallPrecision
from ..core.patching import Function, Patches
from ..queued.adapter import QueuedAdapter
from ..queued.arrays import HALF, dtype_name
from ..queued.recording import COMPILING, READ, WAIT, Recording
from ..queued.twin import Variable
from . import devices, jitting, values
from .devices import is_alive
from .equations import users_line
from .jitting import Call, is_transformed
from .outcome import Outcome, among, real_numbers
from .profiling import Profiler
from .program import Program, program_of
from .signatures import Signatures
from .variants import Variants, plan_for

_MODELS_NAMED = _PROMOTIONS_NAMED = 5


class JaxAdapter(QueuedAdapter):
    packages = ("jax", "jaxlib", "flax", "optax", "equinox")

    def __init__(self, measuring: wire.Measuring, surroundings: Surroundings) -> None:
        super().__init__("jax", measuring, surroundings)
        self._variants, self._profiler, self._signatures = (
            Variants(self.note_problem, self.timer.leave_out),
            Profiler(),
            Signatures(),
        )
        self._variants.label = self._profiler.label
        self._remedies: list[Any] = []
        self._numbers: dict[Hashable, int] = {}  # of functions, by origin
        self._programs: dict[int, tuple[str, Program]] = {}  # of the step's functions
        self._jax_device: Any = None
        self._latest: Any = None  # results, or the arguments that they have become
        self._learned: Outcome | None = None  # of the latest training call
        self._learned_from: tuple[Call, Program] | None = None  # a copy of its arguments, while following values
        self._halved_at: list[wire.Site] | None = None  # known from the first training call on
        self._owes_backward, self._finds_first = False, measuring.follows_values
        self.finiteness = wire.Finiteness(True) if measuring.follows_values else None
        self._inspecting: wire.Inspect | None = None
        self._inspection: wire.Inspection | None = None
        self._substitutes: dict[int, tuple[Any, Any]] = {}  # by the id of the array that a twin run has replaced
        jitting.install(self._handle)
        jax.monitoring.register_event_duration_secs_listener(self._note_duration)
        self.start()

    def switch(self, setting: wire.Setting) -> None:
        super().switch(setting)
        self._remedies = self.implementations(setting)
        self._variants.plan, self._variants.in_recipe = plan_for(setting, self._remedies), setting.in_recipe

    def synchronize(self) -> None:
        jax.block_until_ready(list(filter(is_alive, jax.tree_util.tree_leaves(self._latest))))

    def pending(self) -> Callable[[], None] | None:
        unready = [leaf for leaf in jax.tree_util.tree_leaves(self._latest) if is_alive(leaf) and not leaf.is_ready()]
        # The next call may take the others' buffers over, and seldom the loss's.
        return (
            min(unready, key=lambda leaf: (leaf.size, not dtype_name(leaf.dtype))).block_until_ready
            if unready
            else None
        )

    def described_device(self) -> wire.Device:
        return devices.describe(self._jax_device or jax.devices()[0])

    def has_gpu(self) -> bool:
        return bool(jax.default_backend() == "gpu")

    def device_memory(self) -> int | None:
        return ((self._jax_device and self._jax_device.memory_stats()) or {}).get("bytes_in_use")

    def telling_weights(self) -> list[Any]:
        return self._learned.telling() if self._learned else []

    def is_data(self, array: Any) -> bool:
        """A script may update its weights outside any jitted function."""
        return not any(array.shape in program.state_shapes for _, program in self._programs.values())

    def script(self) -> wire.Script:
        programs = [each for number, each in self._programs.items() if self.loop.is_in_step(number)]
        programs.sort(key=lambda each: -each[1].parameters)
        promotions = sum((program.promotions for _, program in programs), Counter[wire.Site]())
        return replace(
            super().script(),
            models=[name for name, _ in programs[:_MODELS_NAMED]],
            parameters=programs[0][1].parameters if programs else 0,
            trains=any(program.learns for _, program in programs),
            compiled=True,
            casts_at=self._halved_at or [],
            promoted_at=[site for site, _ in promotions.most_common(_PROMOTIONS_NAMED)],
        )

    def profile(self, order: wire.Profile) -> wire.Steps[wire.Trace]:
        self._variants.labels_all = True
        trace = yield from super().profile(replace(order, settle=max(1, order.settle)))
        self._variants.labels_all = False
        return trace

    def profiler(self, recording: Recording) -> contextlib.AbstractContextManager[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._profiler.running(recording, self.surroundings.folder))
            self._watch_reads(stack.enter_context(Patches()))
            return stack.pop_all()  # type: ignore[return-value]

    def check_finite(self, order: wire.CheckFinite) -> wire.Steps[wire.Finiteness]:
        self._finds_first = order.deep
        return super().check_finite(order)

    def time_block(self, order: wire.TimeBlock) -> wire.Steps[wire.BlockResult]:
        self._learned_from = None
        return super().time_block(order)

    def inspect(self, order: wire.Inspect) -> wire.Steps[wire.Inspection]:
        self._inspecting, self._inspection = order, None
        found = yield from super().inspect(order)
        self._inspecting = None
        return replace(self._inspection or found, unmoved=found.unmoved)

    def _handle(self, call: Call) -> Any:
        program = program_of(call)
        number = self._numbers.setdefault(call.function.origin, len(self._numbers))
        if program.learns and self._halved_at is None:
            self._halved_at = _makers_of_half_weights(call, program)
        if program.learns and self._owes_backward:
            # Told only now, so that the calls which apply a gradient belong to its step.
            self.closed(self.loop.backward_done())
        self._owes_backward = self._owes_backward or program.learns
        self._latest = (self._latest, call.args)
        is_late_update = not self.loop.is_in_step(number) and self._applies_gradients(program)
        if not is_late_update:
            self.model_begins(number, (call.function.name, program.parameters), program.learns, program.learns)
        only_watches = self.measuring.cycle is None and not (self.loop.step_count or self.twin or self.finiteness)
        try:
            result = call.run() if self.timer.in_foreign_call or only_watches else self._run(call, program, number)
        except FloatingPointError:  # of jax_debug_nans, which may be about this program's precision
            self.loop.note_precision(self._precision_of(program))
            self._programs[number] = call.function.name, program
            raise
        self._latest = result
        if not (self.timer.in_foreign_call or is_late_update) and (program.multiplications or program.learns):
            if number not in self._programs:
                self._jax_device = devices.device_of(jax.tree_util.tree_leaves(result))
            self._programs[number] = call.function.name, program
            self._learned = Outcome.of(call, program, result) if program.learns else self._learned
            self.loop.note_precision(self._precision_of(program))
        self.user_timers.work_queued()
        return result

    def _applies_gradients(self, program: Program) -> bool:
        """It belongs to the step, though the steps that showed the cycle may have skipped it or only accumulated."""
        shapes = self._learned.program.state_shapes if self._learned and not program.learns else set()
        return bool(shapes & program.state_shapes) or (bool(shapes) and shapes <= program.result_shapes)

    def _precision_of(self, program: Program) -> CallPrecision:
        return self.as_library_has_it(program.precision(devices.uses_tf32(self._jax_device or jax.devices()[0])))

    def _run(self, call: Call, program: Program, number: int) -> Any:
        history = self._signatures.note(number, call, program)
        for remedy in self._remedies:
            call = remedy.steadied(call, program, history) if hasattr(remedy, "steadied") else call
        if self.timer.wants_shapes and program.multiplications:
            self.timer.note_shapes(self._signatures.shapes(call, program))
        given, (call, jitted) = call, self._variants.prepared(call, program)
        if is_transformed():
            return call.run(jitted)
        if self.twin is not None:
            if self.twin.must_skip and call is given:
                # It then overflows too, and the script skips by itself. An update outside `jit` cannot be taken back.
                jitted = call.function.as_written
            call = self._for_twin(call, program, number)
        if self._variants.labels_all:
            self._profiler.before_call(call, jitted)
            if self.recording is not None and history.change:
                self.recording.host(f"ampdoctor::changed {history.change}")
        if (
            self._inspecting
            and self._inspection is None
            and (program.learns or (program.multiplications and not self.has_learned))
        ):
            self._inspection = self._inspect(call, program, self._inspecting.deep)
        if self.is_weighing and program.learns:
            self.weigh([leaf for index, leaf in enumerate(call.leaves) if index in program.weights])
        # The call may take its arguments' buffers over.
        kept = (
            call.with_leaves([each.copy() if is_alive(each) else each for each in call.leaves])
            if self.finiteness and self._finds_first
            else None
        )
        try:
            result = call.run(jitted)
        except FloatingPointError:
            self.note_not_finite(lambda: self._first_cause(kept, program))
            raise
        if (self.twin or self.finiteness) and program.multiplications:
            self._look_at(Outcome.of(call, program, result), kept)
        return result

    def _look_at(self, made: Outcome, kept: Call | None) -> None:
        program, results = made.program, jax.tree_util.tree_leaves(made.result)
        losses = [] if program.loss is None else [results[program.loss]]
        outputs = [] if program.learns else [each for each in results if dtype_name(each.dtype)]
        if self.twin is not None:
            self.twin.note_outputs(outputs)
            for loss in losses:
                self.twin.note_loss(loss)
        self.note_results(losses + outputs or made.telling(), lambda: self._first_cause(kept, program))
        if program.learns:
            self._learned_from = (kept, program) if kept else None

    def _first_cause(self, kept: Call | None, program: Program) -> wire.Overflow | None:
        """Where the call was given such values, the gradients of the one before have spoilt the weights."""
        calls = filter(None, [kept and (kept, program), self._learned_from])
        return next(filter(None, (self._inspect(*each, False).overflow for each in calls)), None)

    def _inspect(self, call: Call, program: Program, deep: bool) -> wire.Inspection:
        with jax.debug_nans(False), jax.debug_infs(False):
            return values.inspect(call, program, self._variants.rewriter(program), self.loop.step_count, deep)

    def _for_twin(self, call: Call, program: Program, number: int) -> Call:
        assert self.twin is not None
        leaves = call.leaves
        if program.multiplications and len(leaves) == len(program.dtypes):
            self.twin.note_inputs(leaves[index] for index in program.batch)
        if program.learns and len(leaves) == len(program.dtypes):
            paths = [path for path, _ in jax.tree_util.tree_leaves_with_path((call.args, call.kwargs))]
            names = {
                f"{call.function.name}.{number}{jax.tree_util.keystr(paths[index][1:])}": index
                for index in program.state
            }
            state = {name: Variable(leaves[index], index in program.weights) for name, index in names.items()}
            self.twin.note_scalars(real_numbers(among(leaves, program.scalars)))
            changes = self.twin.before_update(state)
            self._substitutes = {id(state[name].array): (state[name].array, each) for name, each in changes.items()}
        # A function that applies the gradients is given the same weights again.
        if not any(id(leaf) in self._substitutes for leaf in leaves):
            return call
        return call.with_leaves(
            [
                jax.numpy.array(self._substitutes[id(each)][1]) if id(each) in self._substitutes else each
                for each in leaves
            ]
        )

    def _watch_reads(self, patches: Patches) -> None:
        def recorded(name: str) -> Function:
            def wait(original: Function, array: Any, *args: Any) -> Any:
                if self.recording is None or not is_called_by_user("jax", "numpy"):
                    return original(array, *args)
                self.waits += 1
                with self.recording.span(name):
                    return original(array, *args)

            return wait

        kind = type(jax.numpy.zeros(()))
        value, block = kind._value.fget, kind.block_until_ready
        patches.set(kind, "_value", property(lambda array: recorded(READ)(value, array)))
        patches.set(kind, "block_until_ready", lambda array: recorded(WAIT)(block, array))

    def _note_duration(self, event: str, seconds: float, **_: Any) -> None:
        if self.recording is not None and event.startswith("/jax/core/compile/"):
            self.recording.host(COMPILING, now() - seconds)


def _makers_of_half_weights(call: Call, program: Program) -> list[wire.Site]:
    """An array knows the line that made it, which after the first update is the step's."""
    weights = [leaf for index, leaf in enumerate(call.leaves) if index in program.weights and is_alive(leaf)]
    sites = (users_line(each.traceback) for each in weights if dtype_name(each.dtype) in HALF)
    return list(dict.fromkeys(filter(None, sites)))
