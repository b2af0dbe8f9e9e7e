"""Tells the core what a TensorFlow script does, and carries out ampdoctor's orders in it.

An outermost call of a `tf.function` is a model call. In an eager loop, each `GradientTape.gradient` ends a step.
"""

from __future__ import annotations

import contextlib
import math
import sys
import threading
from dataclasses import replace
from itertools import count
from typing import Any

import tensorflow as tf

from .. import wire
from ..core.adapter import Surroundings
from ..core.clocks import now
from ..core.frames import user_site
from ..core.loop import CallPrecision
from ..core.patching import ByIdentity, Function, Patches
from ..queued.adapter import QueuedAdapter
from ..queued.arrays import HALF, dtype_name
from ..queued.recording import COMPILING, Operator, Recording
from ..queued.twin import Variable
from . import devices, graphs, profiling
from .graphs import Traced

_PRECISIONS = ("fp32", "ieee", "tf32", "fp16", "bf16")
_NOT_SWITCHED = "only Keras 3's precision can be switched, and not plain TensorFlow's or Keras 2's"


class TensorflowAdapter(QueuedAdapter):
    packages = ("tensorflow", "tf_keras")

    def __init__(self, measuring: wire.Measuring, surroundings: Surroundings) -> None:
        super().__init__("tensorflow", measuring, surroundings)
        self._traced: ByIdentity[Traced] = ByIdentity()  # by function
        self._numbers: dict[tuple[str, wire.Site | None], int] = {}
        self._models: dict[int, tuple[str, Traced]] = {}
        self._calls: list[float] = []  # while a profile is recorded
        self._is_inside = self._owes_backward = False
        patches = Patches()
        patches.wrap(type(tf.function(lambda: None)), "__call__", self._call)
        patches.wrap(tf.GradientTape, "gradient", self._gradient)
        iterator = sys.modules["tensorflow.python.data.ops.iterator_ops"].OwnedIterator
        for name in ("__next__", "get_next", "get_next_as_optional"):
            patches.wrap(
                iterator, name, lambda fetch, own: self.fetch(fetch, own) if self._is_outermost() else fetch(own)
            )
        if self.twin is not None:
            tf.random.set_seed(0)
        self.start()

    def switch(self, setting: wire.Setting) -> None:
        super().switch(setting)
        self.implementations(setting)

    def unavailable(self) -> dict[str, str]:
        return {} if self.library else dict.fromkeys(_PRECISIONS, _NOT_SWITCHED)

    def synchronize(self) -> None:
        if devices.has_gpu():
            tf.test.experimental.sync_devices()

    def described_device(self) -> wire.Device:
        return devices.describe_default()

    def device_memory(self) -> int | None:
        return tf.config.experimental.get_memory_info("GPU:0")["current"] if devices.has_gpu() else None

    def telling_weights(self) -> list[Any]:
        weights = [weight for _, traced in self._models.values() if traced.learns for weight in traced.weights]
        return sorted(weights, key=lambda weight: math.prod(weight.shape))[:2]

    def script(self) -> wire.Script:
        models = [each for number, each in self._models.items() if self.loop.is_in_step(number) or number < 0]
        return replace(
            super().script(),
            models=[name for name, _ in models],
            parameters=max((traced.parameters for _, traced in models), default=0),
            trains=self.has_learned,
        )

    def profiler(self, recording: Recording) -> contextlib.AbstractContextManager[None]:
        def operators() -> dict[str, Operator]:
            found = (graphs.operators_of(traced.graph) for _, traced in self._models.values() if traced.graph)
            return {name: operator for each in found for name, operator in each.items()}

        self._calls = []
        return profiling.running(recording, self.surroundings.folder, self._calls, operators)

    def _is_outermost(self) -> bool:
        return not self._is_inside and threading.current_thread() is threading.main_thread() and tf.executing_eagerly()

    def _call(self, call: Function, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_outermost():
            return call(function, *args, **kwargs)
        # What a function does is known only once it has been traced, so its first call passes for no part of the step.
        traced, name = self._traced.get(function) or Traced(), str(function._name)
        number = self._numbers.setdefault((name, user_site()), len(self._numbers))
        if traced.learns and self._owes_backward:
            self.closed(self.loop.backward_done())
        self._owes_backward = self._owes_backward or traced.learns
        # An update belongs to the step, though the steps that showed the cycle may only have accumulated.
        is_late_update = traced.applies_gradients and not self.loop.is_in_step(number)
        if not is_late_update:
            self.model_begins(number, (name, 0), traced.learns, traced.learns)
        inputs = [each for each in tf.nest.flatten((args, kwargs)) if hasattr(each, "shape")]
        is_step = not (self.timer.in_foreign_call or is_late_update) and bool(traced.state)
        if is_step:
            self._before_step(traced, inputs)
        traces, began, self._is_inside = function.experimental_get_tracing_count(), now(), True
        try:
            result = call(function, *args, **kwargs)
        finally:
            self._is_inside = False
        if function.experimental_get_tracing_count() > traces or function not in self._traced:
            self._after_tracing(function, began)
            if self.timer.in_foreign_call and (self._traced.get(function) or traced).applies_gradients:
                self.timer.forget_pause()
        if is_step:
            self._models[number] = name, traced
            self._after_step(traced, result)
        self.user_timers.work_queued()
        return result

    def _gradient(self, gradient: Function, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        result = gradient(tape, target, sources, *args, **kwargs)
        if self._is_outermost():
            weights = [
                getattr(each, "value", each) if not isinstance(each, tf.Variable) else each
                for each in tf.nest.flatten(sources)
            ]
            weights = [each for each in weights if isinstance(each, tf.Variable)]
            if weights:
                self._eager_step(Traced(None, True, None, weights, weights), target)
        return result

    def _eager_step(self, traced: Traced, loss: Any) -> None:
        self._models[-1] = "an eager model", traced
        self._after_step(traced, loss)
        self.user_timers.work_queued()
        self.closed(self.loop.backward_done())
        self._before_step(traced, [])

    def _after_tracing(self, function: Any, began: float) -> None:
        if self.recording is not None:
            self.recording.host(COMPILING, began)
        concrete = (
            function._list_all_concrete_functions()
            if function.input_signature is None
            else [function.get_concrete_function()]
        )
        self._traced[function] = graphs.traced_from(concrete[-1].graph) if concrete else Traced()

    def _before_step(self, traced: Traced, inputs: list[Any]) -> None:
        if self.timer.wants_shapes:
            self.timer.note_shapes(tuple(tuple(size or 0 for size in each.shape) for each in inputs))
        if self.twin is not None:
            self.twin.note_inputs(each for each in inputs if isinstance(each, tf.Tensor) and each.dtype.is_numeric)
        if self.twin is not None and traced.learns:
            state: dict[str, Variable] = {}
            for each in traced.state:
                # Each precision lists the variables in its own order, and a name need not be unique.
                name = next(name for number in count() if (name := f"{each.name}#{number}") not in state)
                state[name] = Variable(each, any(each is weight for weight in traced.weights))
            for name, values in self.twin.before_update(state).items():
                state[name].array.assign(values)
        if self.is_weighing and traced.learns:
            self.weigh(traced.weights)
        if self.recording is not None:
            self._calls.append(now())

    def _after_step(self, traced: Traced, result: Any) -> None:
        stored = dtype_name(traced.weights[0].dtype) if traced.weights else "fp32"
        inside = None if stored in HALF else traced.half
        self.loop.note_precision(
            self.as_library_has_it(CallPrecision(stored, None, inside, (devices.uses_tf32(),) * 2))
        )
        if self.twin is None and self.finiteness is None:
            return
        result = result.get("loss", result) if isinstance(result, dict) else result
        outputs = [each for each in tf.nest.flatten(result) if isinstance(each, tf.Tensor) and dtype_name(each.dtype)]
        losses = [each for each in outputs if each.shape.rank == 0][:1] if traced.learns else []
        if self.twin is not None:
            self.twin.note_outputs([] if traced.learns else outputs)
            for loss in losses:
                self.twin.note_loss(loss)
        self.note_results(losses if traced.learns else outputs, lambda: None)
