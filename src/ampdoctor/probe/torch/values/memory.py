"""Follows every tensor's storage through a step, and says what holds the memory at its peak."""

from __future__ import annotations

import gc
import math
import weakref
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from ... import memory_rows, wire
from .. import compat
from ..devices import device_of
from ..job import Job
from ..taps import StepContext, Tap, module_paths
from ..tensors import DTYPE_NAMES, HALF, ORDINARY, is_plain, tensors_in, weights_of
from .places import OperatorWatch

_MB = 2**20
_PLACES_KEPT, _POINTS = 12, 200
_ACTIVATIONS = (memory_rows.FP32_ACTIVATIONS, memory_rows.HALF_ACTIVATIONS)


@dataclass
class _Block:
    size: int
    device: str
    dtype: torch.dtype
    row: str
    place: wire.Place
    born: int
    died: float = math.inf
    reference: Any = None


def measure(context: StepContext) -> wire.Steps[wire.Memory]:
    job = context.job
    # Under an operator watch a compiled model runs as it is written, and so with other memory.
    if compat.has_compiled() or not compat.can_follow_storages():
        yield
        return wire.Memory(None)
    ledger, device = Ledger(job), device_of(job.device, job.device_index)
    ledger.take_stock()
    device.reset_peak_memory()
    with ledger:
        yield from context.tapped_step(_AfterBackward(ledger))
    peak = device.peak_memory() if job.device == "cuda" else 0
    ledger.take_stock()
    return wire.Memory(ledger.use(peak - job.precision.recasting.shadowed_bytes()))


class _AfterBackward(Tap):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def after_backward(self, losses: list[torch.Tensor]) -> None:
        self._ledger.label_state()


class Ledger(OperatorWatch):
    def __init__(self, job: Job) -> None:
        super().__init__(module_paths(job))
        self._job = job
        self._blocks: list[_Block] = []
        self._alive: dict[int, _Block] = {}  # by the id of a storage
        self._clock = self._models = 0
        self._failed_at: wire.Place | None = None

    def run(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._job.busy and self._models != (models := len(self._job.registry.models())):
            self._models, self.places.paths = models, module_paths(self._job)
        try:
            result = operator(*args, **kwargs)
        except (RuntimeError, MemoryError):
            self._failed_at = self.places.here(name)
            raise
        if new := [tensor for tensor in _stored(result) if id(tensor.untyped_storage()) not in self._alive]:
            self._clock += 1
            place, given = self.places.here(name), _stored((args, kwargs))
            known = {id(tensor.untyped_storage()) for tensor in given}
            rows = [block.row for each in given if (block := self._alive.get(id(each.untyped_storage())))]
            of_weight = rows[:1] == [memory_rows.WEIGHTS] or isinstance(next(iter(given), None), torch.nn.Parameter)
            is_cast, of_activation = of_weight and name in ("_to_copy", "to"), not set(rows).isdisjoint(_ACTIVATIONS)
            for tensor in new:
                # A view of a tensor that only autograd held is no new memory.
                is_old = id(tensor.untyped_storage()) in known
                row = memory_rows.OTHER_MEMORY if is_old else self._row_of(tensor, is_cast, of_activation)
                self._add(tensor, row, place)
        return result

    def take_stock(self) -> None:
        """Of the tensors that were made before it looked."""
        tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        weights = [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]
        with compat.without_operator_watch():
            for tensor in _stored(tensors):
                if id(tensor.untyped_storage()) not in self._alive and not self._clock:
                    self._add(tensor, memory_rows.OTHER_MEMORY, wire.Place())
            self._label(weights, memory_rows.WEIGHTS)
            self.label_state()

    def label_state(self) -> None:
        modules, optimizers = self._job.registry.modules(), self._job.registry.optimizers()
        weights = [*(weight for module in modules for weight in module.parameters()), *weights_of(*optimizers)]
        self._label([buffer for module in modules for buffer in module.buffers()], memory_rows.WEIGHTS)
        self._label([weight.grad for weight in weights if weight.is_leaf], memory_rows.GRADIENTS)
        self._label([list(optimizer.state.values()) for optimizer in optimizers], memory_rows.OPTIMIZER_STATE)

    def use(self, allocators_peak: int = 0) -> wire.MemoryUse:
        """What the allocator saw beyond the tensors is the workspace of kernels and libraries."""
        device = self._job.device
        if not self._job.registry.models():
            device = "cuda" if any(block.device == "cuda" for block in self._blocks) else "cpu"
        blocks = [block for block in self._blocks if block.device == device]
        changes = [0] * (self._clock + 2)
        for block in blocks:
            changes[block.born] += block.size
            changes[int(min(block.died, self._clock)) + 1] -= block.size
        levels = list(accumulate(changes))[:-1]
        moment = levels.index(max(levels))
        rows: dict[str, float] = defaultdict(float)
        held: dict[tuple[str, str, wire.Place], float] = defaultdict(float)
        for block in (block for block in blocks if block.born <= moment <= block.died):
            rows[block.row] += block.size / _MB
            if block.row in (*_ACTIVATIONS, memory_rows.CAST_COPIES, memory_rows.TEMPORARIES):
                held[block.row, DTYPE_NAMES.get(block.dtype, "other"), replace(block.place, op=None)] += (
                    block.size / _MB
                )
        rows[memory_rows.WORKSPACE] = max(0, allocators_peak - levels[moment]) / _MB
        largest = [wire.Held(*key, mb) for key, mb in sorted(held.items(), key=lambda item: -item[1])[:_PLACES_KEPT]]
        width = -(-len(levels) // _POINTS)
        curve = [max(levels[start : start + width]) / _MB for start in range(0, len(levels), width)]
        return wire.MemoryUse(sum(rows.values()), dict(rows), largest, curve, self._failed_at)

    def _row_of(self, tensor: torch.Tensor, is_weights_cast: bool, of_activation: bool) -> str:
        if self._job.updating:
            return memory_rows.TEMPORARIES
        if is_weights_cast and tensor.dtype in HALF and self._job.busy:
            return memory_rows.CAST_COPIES
        is_in_pass = compat.backward_node() is not None or self._job.busy or of_activation
        if is_in_pass and tensor.is_floating_point():
            return memory_rows.HALF_ACTIVATIONS if tensor.element_size() <= 2 else memory_rows.FP32_ACTIVATIONS
        return memory_rows.OTHER_MEMORY

    def _add(self, tensor: torch.Tensor, row: str, place: wire.Place) -> None:
        storage = tensor.untyped_storage()
        key, block = id(storage), _Block(storage.nbytes(), tensor.device.type, tensor.dtype, row, place, self._clock)

        def freed(_: object) -> None:
            block.died = self._clock
            self._alive.pop(key, None)

        if key not in self._alive:
            block.reference, self._alive[key] = weakref.ref(storage, freed), block
            self._blocks.append(block)

    def _label(self, tensors: Any, row: str) -> None:
        for tensor in _stored(tensors):
            if not self._clock:
                self._add(tensor, row, wire.Place())
            if block := self._alive.get(id(tensor.untyped_storage())):
                block.row = row


def _stored(value: Any) -> list[torch.Tensor]:
    tensors = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors_in(value))
    return [each for each in tensors if type(each) in ORDINARY and is_plain(each) and compat.has_storage(each)]
