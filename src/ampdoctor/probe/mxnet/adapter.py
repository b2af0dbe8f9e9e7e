"""Tells the core what a Gluon script does, and carries out ampdoctor's orders in it."""

from __future__ import annotations

import atexit
import contextlib
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mxnet

from .. import wire
from ..core.adapter import Surroundings
from ..core.clocks import now
from ..core.device import describe_cpu, usable_cores
from ..core.loop import CallPrecision
from ..core.patching import ByIdentity, Function, Patches
from ..queued.adapter import QueuedAdapter
from ..queued.arrays import dtype_name, numpy
from ..queued.recording import READ, WAIT, Recording
from ..queued.twin import Variable
from . import profiling
from .precision import Precision, weights_dtype

_NDArray = mxnet.nd.NDArray
_waitall, _wait_to_read = mxnet.nd.waitall, _NDArray.wait_to_read


@dataclass
class _Model:
    number: int
    name: str
    parameters: list[Any]
    dtype: str | None

    @property
    def size(self) -> int:
        return sum(math.prod(each.shape or ()) for each in self.parameters)

    @property
    def weights(self) -> list[Any]:
        """Those that learn, on the first device. A layer makes its own in its first call."""
        return [each.list_data()[0] for each in self.parameters if each.grad_req != "null" and each._data]


class MxnetAdapter(QueuedAdapter):
    packages = ("mxnet", "gluoncv", "gluonnlp")
    restarts = True

    def __init__(self, measuring: wire.Measuring, surroundings: Surroundings) -> None:
        super().__init__("mxnet", measuring, surroundings)
        self._precision = Precision(measuring.setting)
        self._blocks: ByIdentity[_Model | None] = ByIdentity()
        self._models: list[_Model] = []
        self._trainers: ByIdentity[int] = ByIdentity()
        self._optimizers: list[str] = []
        self._context: Any = None
        self._last_written: Any = None  # by the latest work that nothing has waited for
        self._calls: list[float] = []  # while a profile is recorded
        self._is_inside = False
        self._remedies: list[Any] = []
        self._waited_in_step = self._queued_bytes = 0
        patches = Patches()
        patches.wrap(mxnet.gluon.Block, "__call__", self._call)
        patches.wrap(_NDArray, "backward", self._backward)
        patches.wrap(mxnet.autograd, "backward", self._backward)
        patches.wrap(mxnet.gluon.Trainer, "__init__", self._make_trainer)
        patches.wrap(mxnet.gluon.Trainer, "_update", self._update)
        patches.wrap(
            mxnet.gluon.data.DataLoader, "__iter__", lambda get, own: self.batches_of(iter(get(own)), own._num_workers)
        )
        for owner, name, label in (
            (mxnet.nd, "waitall", WAIT),
            (_NDArray, "wait_to_read", WAIT),
            (_NDArray, "asnumpy", READ),
        ):
            patches.wrap(owner, name, partial(self._wait, label))
        if self.twin is not None:
            mxnet.random.seed(0)
        if surroundings.status is not None:
            # Before MXNet's own handler, which drops the queued work that a clock's true figure waits for.
            atexit.register(surroundings.status.write)
        self.start()

    def switch(self, setting: wire.Setting) -> None:
        super().switch(setting)
        self._remedies = self.implementations(setting)

    def unavailable(self) -> dict[str, str]:
        found = dict.fromkeys(("ieee", "tf32"), "MXNet's TF32 cannot be switched")
        return {**found, "bf16": "Gluon cannot cast a model to bfloat16"} if self._precision.casts_at else found

    def synchronize(self) -> None:
        self._queued_bytes, self._last_written = self.device().memory_in_use(), None
        _waitall()

    def pending(self) -> Callable[[], None] | None:
        return None if self._last_written is None else partial(_wait_to_read, self._last_written)

    def described_device(self) -> wire.Device:
        if self._context is None or self._context.device_type != "gpu":
            return describe_cpu(usable_cores())
        return wire.Device("cuda", "GPU", memory_mb=mxnet.context.gpu_memory_info(self._context.device_id)[1] / 2**20)

    def has_gpu(self) -> bool:
        return bool(mxnet.context.num_gpus())

    def device_memory(self) -> int | None:
        if self._context is None or self._context.device_type != "gpu":
            return None
        free, total = mxnet.context.gpu_memory_info(self._context.device_id)
        return int(total - free)

    def telling_weights(self) -> list[Any]:
        return sorted((each for model in self._models for each in model.weights), key=lambda each: each.size)[:2]

    def script(self) -> wire.Script:
        precision, models = self._precision, sorted(self._models, key=lambda model: -model.size)
        return replace(
            super().script(),
            models=[model.name for model in models],
            parameters=sum(model.size for model in models),
            trains=self.has_learned,
            optimizers=[wire.Optimizer(name, False) for name in self._optimizers],
            scaler=precision.has_scaler,
            autocast=[(self.described_device().kind, *precision.amp)] if precision.amp else [],
            casts_at=precision.casts_at,
        )

    def boundary(self) -> None:
        with self._inside():
            for remedy in self._remedies:
                remedy.before_step()
            super().boundary()

    def time_block(self, order: wire.TimeBlock) -> wire.Steps[wire.BlockResult]:
        """The wait at a block's end empties a queue that the job itself would let grow."""
        result = yield from super().time_block(order)
        before, after = result.bytes_in_use
        return replace(result, bytes_in_use=(before, max(after, self._queued_bytes))) if self._runs_ahead else result

    def find_holders(self, order: wire.FindHolders) -> wire.Steps[wire.Holders]:
        return replace((yield from super().find_holders(order)), queue_grows=self._runs_ahead)

    def profiler(self, recording: Recording) -> contextlib.AbstractContextManager[None]:
        self._calls = []
        return profiling.running(recording, self.surroundings.folder, self._calls)

    @property
    def _runs_ahead(self) -> bool:
        return not self._waited_in_step

    @property
    def _is_outermost(self) -> bool:
        return not (self._is_inside or self.timer.in_loader) and threading.current_thread() is threading.main_thread()

    @contextlib.contextmanager
    def _inside(self) -> Any:
        was_inside, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = was_inside

    def _model_of(self, block: Any, call: Callable[[], object]) -> _Model | None:
        """Losses and transforms are blocks too, and have no parameters."""
        if block not in self._blocks:
            parameters = list(block.collect_params().values())
            if parameters:
                with self._inside():
                    self._precision.prepare(block, call)
                self._models.append(_Model(len(self._models), type(block).__name__, parameters, weights_dtype(block)))
            self._blocks[block] = self._models[-1] if parameters else None
        return self._blocks.get(block)

    def _call(self, call: Function, block: Any, *args: Any) -> Any:
        model = self._model_of(block, lambda: call(block, *args)) if self._is_outermost else None
        if model is None:
            return call(block, *args)
        is_recording, arrays = mxnet.autograd.is_recording(), [each for each in args if isinstance(each, _NDArray)]
        self._context = arrays[0].context if arrays else self._context
        self.model_begins(model.number, (model.name, len(model.parameters)), mxnet.autograd.is_training(), is_recording)
        with self._inside():
            if not self.timer.in_foreign_call:
                self._before_step(model, arrays, is_recording)
            result = call(block, *self._precision.inputs(args))
            outputs = [
                each
                for each in (result if isinstance(result, (list, tuple)) else [result])
                if isinstance(each, _NDArray)
            ]
            if not self.timer.in_foreign_call:
                amp = self._precision.amp
                self.loop.note_precision(CallPrecision(model.dtype, amp[0] if amp else None, None, (False, False)))
                self.note_results(outputs, lambda: None)
                if self.twin is not None and not is_recording:
                    self.twin.note_outputs(outputs)
        self._note_work(outputs[0] if outputs else None)
        return result

    def _before_step(self, model: _Model, inputs: list[Any], learns: bool) -> None:
        if self.timer.wants_shapes:
            self.timer.note_shapes(tuple(each.shape for each in inputs))
        if self.twin is not None:
            self.twin.note_inputs(inputs)
        if self.twin is not None and learns:
            state = {f"{model.name}.{model.number}.{at}": Variable(each, True) for at, each in enumerate(model.weights)}
            with mxnet.autograd.pause():
                for name, values in self.twin.before_update(state).items():
                    state[name].array[:] = values
        if self.is_weighing and learns:
            self.weigh([each for each in model.weights if dtype_name(numpy.dtype(each.dtype))])
        if self.recording is not None:
            self._calls.append(now())

    def _backward(self, backward: Function, heads: Any, *args: Any, **kwargs: Any) -> None:
        backward(heads, *args, **kwargs)
        if self._is_outermost:
            with self._inside():
                for loss in (heads if isinstance(heads, (list, tuple)) else [heads]) if self.twin else ():
                    self.twin.note_loss(loss)  # type: ignore[union-attr]
            # The first layer's gradient is the last to be done.
            learning = (each for model in self._models for each in model.parameters if each._grad)
            self._note_work(next((each.list_grad()[0] for each in learning), None))
            self.closed(self.loop.backward_done())

    def _make_trainer(self, construct: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
        construct(trainer, *args, **kwargs)
        self._trainers[trainer] = len(self._optimizers)
        self._optimizers.append(type(trainer._optimizer).__name__)
        self.loop.finder.optimizers = len(self._trainers)

    def _update(self, update: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """Both `step` and `update` end here."""
        with self._inside():
            update(trainer, *args, **kwargs)
        number = self._trainers.get(trainer) or 0
        self._note_work(next((each.list_data()[0] for each in trainer._params if each._grad), None))
        self.closed(self.loop.update_done(number, (self._optimizers[number], len(trainer._params))))

    def _note_work(self, last_written: Any) -> None:
        self._last_written = last_written
        self.user_timers.work_queued()

    def _wait(self, label: str, wait: Function, *args: Any) -> Any:
        if not self._is_outermost:
            return wait(*args)
        self._last_written, self.waits = None, self.waits + 1
        self._waited_in_step += self.loop.step_count > 0
        with self.recorded(label):
            return wait(*args)
